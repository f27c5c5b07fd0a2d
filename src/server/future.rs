use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use futures_util::future::BoxFuture;
use http::Response;
use pin_project_lite::pin_project;
use tracing::{Instrument, Span, instrument::Instrumented};

use super::{body::ResponseBody, release::freeing_no_key, signals::Signals};

type Guarded<B, E> = BoxFuture<'static, Result<Response<ResponseBody<B>>, E>>;

pin_project! {
    /// The response future of [`IdempotencyService`](super::IdempotencyService).
    ///
    /// Dropping it does not stop a request whose claim was sent: the work moves to a task of its
    /// own. It keeps its tracing span there, but not the task-locals set outside the layer.
    #[must_use = "futures do nothing unless polled"]
    pub struct ResponseFuture<F, B, E> {
        #[pin]
        kind: Kind<F, B, E>,
    }
}

pin_project! {
    #[project = KindProjection]
    enum Kind<F, B, E> {
        PassThrough { #[pin] future: F, forwarded: Option<Signals> },
        Guarded { #[pin] future: Instrumented<Guarded<B, E>> },
    }
}

impl<F, B, E> ResponseFuture<F, B, E> {
    /// `forwarded` is for the request whose key a clone of the layer holds, if this may be it.
    pub(super) fn pass_through(future: F, forwarded: Option<Signals>) -> Self {
        let kind = Kind::PassThrough { future, forwarded };
        Self { kind }
    }

    pub(super) fn guarded(future: Guarded<B, E>, span: Span) -> Self {
        let future = future.instrument(span);
        let kind = Kind::Guarded { future };
        Self { kind }
    }
}

impl<F: Future<Output = Result<Response<B>, E>>, B, E> Future for ResponseFuture<F, B, E> {
    type Output = Result<Response<ResponseBody<B>>, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match self.project().kind.project() {
            KindProjection::PassThrough { future, forwarded } => {
                future.poll(cx).map_ok(|mut response| {
                    if !forwarded.as_ref().is_some_and(Signals::is_body_gone) {
                        response = freeing_no_key(response);
                    }
                    response.map(ResponseBody::untouched)
                })
            }
            KindProjection::Guarded { future } => future.poll(cx),
        }
    }
}

impl<F, B, E> fmt::Debug for ResponseFuture<F, B, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
