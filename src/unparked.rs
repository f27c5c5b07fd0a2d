//! Keeps a call to the store going when nobody polls the future that made it.
//!
//! A consumer's `buffer_unordered` polls nothing while its loop body awaits. A call that stood still
//! with it would keep its turn in the queue, or its connection, from every other key.

use std::{
    future::poll_fn,
    panic::resume_unwind,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::future::{BoxFuture, MaybeDone, maybe_done, poll_immediate};
use parking_lot::Mutex;
use tokio::task::{JoinError, JoinHandle};
use tracing::Instrument;

/// A future that has to wait goes on in a task. Dropping this drops it, or its output, at once.
pub(crate) fn unparked<T: Send + 'static>(
    future: impl Future<Output = T> + Send + 'static,
) -> impl Future<Output = T> {
    // Boxed here, so that the caller's own future stays small.
    run(Box::pin(future))
}

async fn run<T: Send + 'static>(mut future: BoxFuture<'static, T>) -> T {
    if let Some(output) = poll_immediate(&mut future).await {
        return output;
    }
    let shared = Arc::new(Mutex::new(Some(maybe_done(future))));
    let polled = Arc::clone(&shared);
    let task = tokio::spawn(poll_fn(move |cx| poll(&polled, cx)).in_current_span());
    let mut running = Running { shared, task };
    if let Err(Ok(panic)) = (&mut running.task).await.map_err(JoinError::try_into_panic) {
        resume_unwind(panic);
    }
    // It is done by now, unless the task's runtime has stopped.
    poll_fn(|cx| poll(&running.shared, cx)).await;
    let done = running.shared.lock().take();
    (done.and_then(|mut done| Pin::new(&mut done).take_output())).expect("it has just ended")
}

type Shared<T> = Mutex<Option<MaybeDone<BoxFuture<'static, T>>>>;

fn poll<T>(shared: &Shared<T>, cx: &mut Context<'_>) -> Poll<()> {
    (shared.lock().as_mut()).map_or(Poll::Ready(()), |future| Pin::new(future).poll(cx))
}

struct Running<T> {
    shared: Arc<Shared<T>>,
    task: JoinHandle<()>,
}

impl<T> Drop for Running<T> {
    fn drop(&mut self) {
        self.task.abort();
        let _future = self.shared.lock().take();
    }
}
