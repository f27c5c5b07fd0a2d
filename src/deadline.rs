use std::{future::poll_fn, pin::pin, task::Poll};

use tokio::{
    task::unconstrained,
    time::{Instant, sleep_until},
};

/// The future's output, or `None` at the deadline.
///
/// Unlike `tokio::time::timeout` it asks for the deadline, and makes a timer, only once the future
/// has had to wait. Most of a request's waits end at once.
pub(crate) async fn until<F: Future + Unpin>(
    mut deadline: impl FnMut() -> Instant,
    mut future: F,
) -> Option<F::Output> {
    let mut timer = pin!(None);
    poll_fn(|cx| {
        if let Poll::Ready(output) = pin!(&mut future).poll(cx) {
            return Poll::Ready(Some(output));
        }
        if timer.is_none() {
            // Unconstrained, or a future that always uses up the task's budget would never time out.
            timer.set(Some(unconstrained(sleep_until(deadline()))));
        }
        (timer.as_mut().as_pin_mut()).map_or(Poll::Pending, |timer| timer.poll(cx).map(|()| None))
    })
    .await
}
