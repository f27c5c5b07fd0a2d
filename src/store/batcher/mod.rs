//! Lets calls that arrive together share a statement or a commit.
//!
//! A call that finds no batch running starts one at once. Others gather until a batch ends, until
//! they fill one, or for [`GATHERING`], so a slow or distant server gets several batches at a time.
//! Those are kept even, or calls that once shared a batch would stay together, and leave connections idle.

use std::{collections::VecDeque, pin::pin, sync::Arc, time::Duration};

use futures_util::{
    FutureExt, StreamExt,
    future::{BoxFuture, Either, select},
    stream::FuturesUnordered,
};
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    sync::{Notify, oneshot},
    time::{Instant, sleep, timeout_at},
};

use super::StoreError;

/// The most bytes in a batch of several calls, so that small ones do not wait long for large ones.
pub(super) const BATCH_BYTES: usize = 1 << 20;

/// The longest that a call waits for others while there is room for another batch.
const GATHERING: Duration = Duration::from_millis(2);

/// Beside a batch this slow, the cost of one more is small.
const SLOW: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub(super) batches_at_once: usize,
    pub(super) calls_per_batch: usize,
    /// Whether to drop a batch whose callers have all left. One that has no deadline of its own
    /// could otherwise wait for a silent server for ever.
    pub(super) drops_unwanted: bool,
}

/// Each call's result in order, or the failure of them all.
pub(super) type Results<T> = Result<Vec<Result<T, StoreError>>, StoreError>;

type Reply<T> = oneshot::Sender<Result<T, StoreError>>;

pub(super) struct Batcher<Call, T> {
    shared: Arc<Shared<Call, T>>,
    /// Where its task runs, if not with the caller that finds it idle.
    runtime: Option<Handle>,
}

struct Shared<Call, T> {
    limits: Limits,
    run: Box<dyn Fn(Vec<Call>) -> BoxFuture<'static, Results<T>> + Send + Sync>,
    queue: Mutex<Queue<Call, T>>,
    /// The queue has its first call, or a whole batch.
    changed: Notify,
}

struct Queue<Call, T> {
    waiting: VecDeque<Waiting<Call, T>>,
    bytes: usize,
    /// The task lives only while there is work, so the batcher can outlive a runtime.
    has_task: bool,
}

struct Waiting<Call, T> {
    call: Call,
    bytes: usize,
    since: Instant,
    reply: Reply<T>,
}

/// The batches that are with the server.
#[derive(Default)]
struct Load {
    batches: usize,
    calls: usize,
    /// Whether the last that ended was [`SLOW`].
    is_slow: bool,
}

enum Next<Call, T> {
    Start(Vec<Call>, Vec<Reply<T>>),
    /// For a batch to end or the queue to change, and at most until this time.
    Wait(Option<Instant>),
    Stop,
}

impl<Call: Send + 'static, T: Send + 'static> Batcher<Call, T> {
    pub(super) fn new<F>(
        limits: Limits,
        run: impl Fn(Vec<Call>) -> F + Send + Sync + 'static,
    ) -> Self
    where
        F: Future<Output = Results<T>> + Send + 'static,
    {
        let shared = Arc::new(Shared {
            limits,
            run: Box::new(move |calls| run(calls).boxed()),
            queue: Mutex::new(Queue {
                waiting: VecDeque::new(),
                bytes: 0,
                has_task: false,
            }),
            changed: Notify::new(),
        });
        let runtime = None;
        Self { shared, runtime }
    }

    /// For calls that need `runtime` anyway. They then need no other caller's, which could be idle.
    #[cfg(feature = "redis")]
    pub(super) fn on(self, runtime: Handle) -> Self {
        let runtime = Some(runtime);
        Self { runtime, ..self }
    }

    /// `bytes` is about how much the call sends.
    pub(super) async fn submit(&self, call: Call, bytes: usize) -> Result<T, StoreError> {
        let (reply, result) = oneshot::channel();
        self.enqueue(Waiting {
            call,
            bytes,
            since: Instant::now(),
            reply,
        });
        let stopped = |_| StoreError::unavailable("the runtime that had the call has stopped");
        result.await.map_err(stopped)?
    }

    fn enqueue(&self, waiting: Waiting<Call, T>) {
        let mut queue = self.shared.queue.lock();
        queue.push(waiting);
        let is_news = queue.waiting.len() == 1 || queue.is_full(self.shared.limits);
        let had_task = std::mem::replace(&mut queue.has_task, true);
        drop(queue);
        if !had_task {
            let runtime = self.runtime.clone().unwrap_or_else(Handle::current);
            runtime.spawn(Task(Some(Arc::clone(&self.shared))).work());
        } else if is_news {
            self.shared.changed.notify_one();
        }
    }
}

impl<Call, T> Queue<Call, T> {
    fn push(&mut self, waiting: Waiting<Call, T>) {
        self.forget_leavers();
        self.bytes += waiting.bytes;
        self.waiting.push_back(waiting);
    }

    fn pop(&mut self) -> Option<Waiting<Call, T>> {
        let first = self.waiting.pop_front()?;
        self.bytes -= first.bytes;
        Some(first)
    }

    /// A caller that gave up cannot tell whether its call ran, so it need not.
    fn forget_leavers(&mut self) {
        while (self.waiting.front()).is_some_and(|first| first.reply.is_closed()) {
            self.pop();
        }
    }

    fn is_full(&self, limits: Limits) -> bool {
        self.waiting.len() >= limits.calls_per_batch || self.bytes >= BATCH_BYTES
    }

    fn next(&mut self, load: &Load, mut limits: Limits) -> Next<Call, T> {
        self.forget_leavers();
        let running = load.batches;
        if load.is_slow {
            let share = (self.waiting.len() + load.calls).div_ceil(limits.batches_at_once);
            limits.calls_per_batch = limits.calls_per_batch.min(share);
        }
        match self.waiting.front().map(|first| first.since + GATHERING) {
            None if running == 0 => {
                self.has_task = false;
                Next::Stop
            }
            Some(due) if running < limits.batches_at_once => {
                if running == 0 || self.is_full(limits) || due <= Instant::now() {
                    self.take_batch(limits)
                } else {
                    Next::Wait(Some(due))
                }
            }
            _ => Next::Wait(None),
        }
    }

    fn take_batch(&mut self, limits: Limits) -> Next<Call, T> {
        let most = self.waiting.len().min(limits.calls_per_batch);
        let (mut calls, mut replies) = (Vec::with_capacity(most), Vec::with_capacity(most));
        let mut bytes = 0;
        while calls.len() < most
            && let Some(first) = self.waiting.front()
            && (calls.is_empty() || bytes + first.bytes <= BATCH_BYTES)
            && let Some(first) = self.pop()
        {
            bytes += first.bytes;
            calls.push(first.call);
            replies.push(first.reply);
            self.forget_leavers();
        }
        Next::Start(calls, replies)
    }
}

/// Runs the batches. If its runtime stops first, it fails the calls that wait.
struct Task<Call, T>(Option<Arc<Shared<Call, T>>>);

impl<Call, T> Task<Call, T> {
    async fn work(mut self) {
        if let Some(shared) = &self.0 {
            shared.run_until_idle().await;
        }
        self.0 = None;
    }
}

impl<Call, T> Drop for Task<Call, T> {
    fn drop(&mut self) {
        if let Some(shared) = &self.0 {
            let mut queue = shared.queue.lock();
            queue.waiting.clear();
            (queue.bytes, queue.has_task) = (0, false);
        }
    }
}

impl<Call, T> Shared<Call, T> {
    async fn run_until_idle(&self) {
        let (mut running, mut load) = (FuturesUnordered::new(), Load::default());
        loop {
            let next = self.queue.lock().next(&load, self.limits);
            match next {
                Next::Start(calls, replies) => {
                    let (count, start) = (calls.len(), Instant::now());
                    (load.batches, load.calls) = (load.batches + 1, load.calls + count);
                    running.push(self.run_batch(calls, replies).map(move |()| (count, start)));
                }
                Next::Wait(until) => {
                    let changed = pin!(self.changed.notified());
                    let event = select(running.next(), changed);
                    let event = match until {
                        Some(until) => timeout_at(until, event).await.ok(),
                        None => Some(event.await),
                    };
                    if let Some(Either::Left((Some((count, start)), _))) = event {
                        (load.batches, load.calls) = (load.batches - 1, load.calls - count);
                        load.is_slow = start.elapsed() >= SLOW;
                    }
                }
                Next::Stop => return,
            }
        }
    }

    async fn run_batch(&self, calls: Vec<Call>, replies: Vec<Reply<T>>) {
        let batch = (self.run)(calls);
        let results = if self.limits.drops_unwanted {
            match select(batch, pin!(all_closed(&replies))).await {
                Either::Left((results, _)) => results,
                Either::Right(_) => return,
            }
        } else {
            batch.await
        };
        let replies = replies.into_iter();
        match results {
            Ok(results) => replies.zip(results).for_each(|(to, it)| drop(to.send(it))),
            Err(error) => replies.for_each(|to| drop(to.send(Err(error.duplicate())))),
        }
    }
}

/// It goes by the clock. A task that a leaver woke would wait for that one's worker, which may block next.
async fn all_closed<T>(replies: &[Reply<T>]) {
    while !replies.iter().all(Reply::is_closed) {
        sleep(SLOW).await;
    }
}

#[cfg(test)]
mod tests;
