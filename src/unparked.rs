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

use futures_util::future::{MaybeDone, maybe_done, poll_immediate};
use parking_lot::Mutex;
use tokio::task::{JoinError, JoinHandle};
use tracing::Instrument;

/// A future that has to wait goes on in a task. Dropping this drops it, or its output, at once.
pub(crate) async fn unparked<T: Send + 'static>(
    future: impl Future<Output = T> + Send + 'static,
) -> T {
    let mut future = Box::pin(future);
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

type Shared<F> = Mutex<Option<MaybeDone<Pin<Box<F>>>>>;

fn poll<F: Future>(shared: &Shared<F>, cx: &mut Context<'_>) -> Poll<()> {
    (shared.lock().as_mut()).map_or(Poll::Ready(()), |future| Pin::new(future).poll(cx))
}

struct Running<F: Future> {
    shared: Arc<Shared<F>>,
    task: JoinHandle<()>,
}

impl<F: Future> Drop for Running<F> {
    fn drop(&mut self) {
        self.task.abort();
        let _future = self.shared.lock().take();
    }
}
