//! Lets work outlive its client without a task for every request.

use std::{future::poll_fn, pin::Pin, task::Poll};

use futures_util::FutureExt;
use tokio::{runtime::Handle, sync::oneshot};
use tracing::{Instrument, Span};

/// Polls `work` in the caller's task until it ends or sends its answer `early`. If it is unfinished
/// then, or when this future is dropped, it moves to a task of its own if it `outlives_client`.
///
/// The work gives `None` only after an early answer, or once `early` is closed.
pub(super) fn detached<T>(
    work: impl Future<Output = Option<T>> + Send + 'static,
    mut early: oneshot::Receiver<T>,
    outlives_client: bool,
) -> impl Future<Output = T> {
    let mut unfinished = Unfinished {
        work: Some(Box::pin(work)),
        home: None,
    };
    poll_fn(move |cx| {
        // Taken out while it runs, so that work that panicked is not spawned by the unwinding.
        if let Some(mut work) = unfinished.work.take() {
            match work.poll_unpin(cx) {
                Poll::Ready(Some(answer)) => return Poll::Ready(answer),
                Poll::Ready(None) => {}
                Poll::Pending => unfinished.work = Some(work),
            }
            if outlives_client {
                (unfinished.home).get_or_insert_with(|| (Handle::current(), Span::current()));
            }
        }
        // The work sends only while it is polled, just above, so there is no waker to register.
        early.try_recv().map_or(Poll::Pending, Poll::Ready)
    })
}

struct Unfinished<F: Future + Send + 'static> {
    work: Option<Pin<Box<F>>>,
    /// Noted while polling, because the drop may come from outside the runtime and the span.
    home: Option<(Handle, Span)>,
}

impl<F: Future + Send + 'static> Drop for Unfinished<F> {
    fn drop(&mut self) {
        if let (Some(work), Some((runtime, span))) = (self.work.take(), self.home.take()) {
            runtime.spawn(work.map(drop).instrument(span));
        }
    }
}
