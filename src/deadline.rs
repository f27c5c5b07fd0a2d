use std::{future::poll_fn, pin::Pin, task::Poll};

use tokio::time::{Instant, sleep_until};

/// The future's output, or `None` at the deadline.
///
/// Unlike `tokio::time::timeout` it asks for the deadline, and makes a timer, only once the future
/// has had to wait. Most of a request's waits end at once.
pub(crate) fn until<F: Future + Unpin>(
    mut deadline: impl FnMut() -> Instant,
    mut future: F,
) -> impl Future<Output = Option<F::Output>> {
    let mut timer = None;
    poll_fn(move |cx| {
        if let Poll::Ready(output) = Pin::new(&mut future).poll(cx) {
            return Poll::Ready(Some(output));
        }
        // Unconstrained, or a future that always uses up the task's budget would never time out.
        let start = || Box::pin(tokio::task::unconstrained(sleep_until(deadline())));
        let timer = timer.get_or_insert_with(start);
        timer.as_mut().poll(cx).map(|()| None)
    })
}
