//! An attempt's calls to the store for its steps.
//!
//! It has one write under way at a time, which takes every entry that is queued. That write belongs to
//! no step, so it goes on when a step is dropped or is not polled.

use std::{
    sync::Arc,
    task::{Context, Waker},
};

use bytes::Bytes;
use tokio::runtime::Handle;
use tracing::Instrument;

use super::{
    entry::{End, Kind, Name, Note, Start},
    error::Cause,
    journal::{Journal, Queued, State},
};
use crate::{
    engine::{
        backoff::retried,
        call::Call,
        confirm::{Unconfirmed, confirm, is_fresh},
        loss::{is_working, note_refusal},
        workers::{share_last_task, unparked},
    },
    record::{Action, Outcome, StepEntry, envelope::Envelopes},
    store::StoreError,
};

/// The right to write. If it is dropped with entries left, as when its runtime stops, they may never land.
struct Writing {
    journal: Arc<Journal>,
    has_finished: bool,
}

impl Journal {
    /// Queues an entry, and gives the number to [`write`](Self::write) up to. With neither a start nor
    /// an end it is a withdrawal.
    pub(super) fn queue(&self, step: usize, start: Option<Start>, end: Option<End>) -> usize {
        let mut state = self.state.lock();
        // Entries land in order. If each repeated the last, concurrent steps could overflow a row.
        let told = state.queue.back().map_or(0, |last| last.passed);
        let queued = Queued {
            passed: state.order.passed(),
            ends: end.is_some().then_some(step),
            entry: self.entry(&state.order, told, step, start, end),
        };
        state.entry_bytes += queued.entry.name.len() + queued.entry.value.len();
        state.queue.push_back(queued);
        state.written + state.queue.len()
    }

    /// Returns when the store has acknowledged so many entries.
    pub(super) async fn write(self: &Arc<Self>, count: usize) -> Result<(), Cause> {
        if let Some(writing) = self.writing() {
            let mut write = Box::pin(writing.run().in_current_span());
            // A store that answers at once needs no task.
            if (write.as_mut().poll(&mut Context::from_waker(Waker::noop()))).is_pending() {
                tokio::spawn(write);
                share_last_task();
            }
        }
        let outcome = |state: &mut State| match state.unless_cut_off() {
            _ if state.written >= count => Some(Ok(())),
            cut_off => cut_off.err().map(Err),
        };
        self.until(outcome).await
    }

    /// Writes what is queued, unless the attempt's last write takes it first.
    pub(super) fn write_soon(self: &Arc<Self>) {
        if let Ok(runtime) = Handle::try_current()
            && let Some(writing) = self.writing()
        {
            runtime.spawn(writing.run().in_current_span());
        }
    }

    /// Waits for the write that is under way, and gives the entries that may not have landed.
    pub(in crate::engine) async fn unwritten(&self) -> Vec<StepEntry> {
        self.state.lock().writer.is_closed = true;
        (self.until(|state| (!state.writer.is_running).then(|| state.entries()))).await
    }

    fn writing(self: &Arc<Self>) -> Option<Writing> {
        let State { writer, queue, .. } = &mut *self.state.lock();
        if writer.is_running || writer.is_closed || queue.is_empty() {
            return None;
        }
        writer.is_running = true;
        Some(Writing {
            journal: Arc::clone(self),
            has_finished: false,
        })
    }

    async fn until<T>(&self, look: impl Fn(&mut State) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = look(&mut self.state.lock()) {
                return found;
            }
            changed.await;
        }
    }

    /// Call it just before a step starts. It costs nothing while the lease is being renewed.
    pub(super) async fn confirm_lease(&self) -> Result<(), Cause> {
        self.state.lock().unless_stopped()?;
        if is_fresh(&self.slot, &self.claim) {
            return Ok(());
        }
        match confirm(&self.engine, &self.slot, &self.claim).await {
            Ok(()) => self.state.lock().unless_stopped(),
            Err(Unconfirmed::Lost(_)) => Err(Cause::Interrupted),
            Err(Unconfirmed::Failed(error)) => Err(unreachable_store(&error)),
        }
    }

    /// The result that the step's transaction has committed.
    pub(super) async fn committed(self: &Arc<Self>, name: &Name) -> Result<Bytes, Cause> {
        let (journal, id) = (Arc::clone(self), StepEntry::id(&name.of_entry(Kind::End)));
        let read = async move {
            let (fence, key) = (journal.fence()?, journal.claim.storage_key());
            journal.call(|| fence.committed(key, id)).await
        };
        let Some(entry) = unparked(read).await? else {
            // A later attempt's completion can write the entries again, and they then have no id. The
            // key must fail even if the step is dropped while it looks into that.
            self.fail(Some(name), Cause::MaybeNotCommitted);
            let still_held = confirm(&self.engine, &self.slot, &self.claim).await;
            return Err(still_held.map_or(Cause::MaybeNotCommitted, |()| Cause::NotCommitted));
        };
        // What does not decode has no envelope either.
        let entry = StepEntry::decode(entry).unwrap_or(StepEntry::new(Bytes::new(), Bytes::new()));
        let opened = Note::open(&Envelopes::of_claim(&self.claim), &entry);
        match opened.map_err(|error| unreachable_store(&error))? {
            (
                found,
                _,
                Note {
                    end: Some(End::Result(result)),
                    ..
                },
            ) if found == *name => Ok(result),
            _ => Err(Cause::NotCommitted),
        }
    }

    async fn call<T, F>(&self, call: impl Fn() -> F) -> Result<T, Cause>
    where
        F: Future<Output = Result<T, StoreError>> + Unpin,
    {
        let answer = retried(&self.engine, &self.claim, Call::Step, call).await;
        answer.map_err(|error| unreachable_store(&error))
    }
}

impl State {
    fn entries(&self) -> Vec<StepEntry> {
        self.queue.iter().map(|it| it.entry.clone()).collect()
    }

    /// Takes note of so many acknowledged entries, and gives the next. If there are none the writer ends.
    fn next_batch(&mut self, acknowledged: usize) -> Option<Vec<StepEntry>> {
        for queued in self.queue.drain(..acknowledged) {
            self.order.save(queued.passed);
            if let Some(step) = queued.ends {
                self.order.has_ended(step);
            }
        }
        self.written += acknowledged;
        self.writer.is_running = !self.queue.is_empty() && !self.writer.is_closed;
        self.writer.is_running.then(|| self.entries())
    }
}

impl Writing {
    async fn run(mut self) {
        let (journal, mut acknowledged) = (&*self.journal, 0);
        while let Some(entries) = journal.change(|state| state.next_batch(acknowledged)) {
            acknowledged = entries.len();
            let (claim, action) = (&journal.claim, Action::RecordSteps(entries));
            let write = || journal.engine.shared.apply(claim, &action);
            match journal.call(write).await {
                Ok(Outcome::Refused(found)) => {
                    return note_refusal(&journal.slot, claim, found.as_deref(), is_working);
                }
                Ok(_) => {}
                Err(_) => return,
            }
        }
        self.has_finished = true;
    }
}

impl Drop for Writing {
    fn drop(&mut self) {
        let journal = &self.journal;
        if !self.has_finished {
            journal.fail(None, Cause::Interrupted);
            journal.change(|it| (it.writer.is_running, it.writer.is_closed) = (false, true));
        }
    }
}

fn unreachable_store(error: &StoreError) -> Cause {
    tracing::warn!(%error, "could not reach the store for a step");
    Cause::Interrupted
}
