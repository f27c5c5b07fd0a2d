use std::{
    mem,
    sync::Arc,
    task::{Context, Poll},
};

use http::{Request, Response};
use http_body::Body;
use tower::{BoxError, Service};

use super::{
    body::{RequestBody, ResponseBody},
    future::ResponseFuture,
    identify::{Disposition, disposition},
    nesting::{has_outer_target, outer, untouched_body},
    serve::serve,
    table::Table,
    target::labels,
};
use crate::engine::Report;

/// The service that [`IdempotencyLayer`](super::IdempotencyLayer) makes. It needs a Tokio runtime
/// with timers.
#[derive(Clone, Debug)]
pub struct IdempotencyService<S> {
    inner: S,
    table: Arc<Table>,
}

impl<S> IdempotencyService<S> {
    pub(super) fn new(inner: S, table: Arc<Table>) -> Self {
        Self { inner, table }
    }

    /// The inner service.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }

    /// The inner service, to change it.
    pub fn get_mut(&mut self) -> &mut S {
        &mut self.inner
    }

    /// Gives up this service for the inner one.
    pub fn into_inner(self) -> S {
        self.inner
    }
}

impl<S, ReqBody, ResBody> Service<Request<ReqBody>> for IdempotencyService<S>
where
    S: Service<Request<RequestBody<ReqBody>>, Response = Response<ResBody>>,
    S: Clone + Send + 'static,
    S::Future: Send,
    S::Error: Send,
    ReqBody: Body<Data: Send, Error: Into<BoxError>> + Send + 'static,
    ResBody: Body<Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<ResponseBody<ResBody>>;
    type Error = S::Error;
    type Future = ResponseFuture<S::Future, ResBody, S::Error>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<ReqBody>) -> Self::Future {
        let (mut head, body) = request.into_parts();
        let (options, disposition) = match self.table.options_for(&head) {
            Ok(options) => (options, disposition(options, &mut head)),
            Err(rejection) => (&self.table.base, Disposition::Refused(rejection)),
        };
        if let Disposition::PassThrough = disposition {
            let forwarded = untouched_body(&head).filter(|_| has_outer_target(&head));
            // Under a clone of the layer that holds its key, a request has its transaction already.
            let needs_nothing = match outer(&head) {
                Some(_) => forwarded.is_some(),
                None => options.is_exempt || options.engine.settings.transaction.is_none(),
            };
            if needs_nothing {
                let request = Request::from_parts(head, RequestBody::untouched(body));
                return ResponseFuture::pass_through(self.inner.call(request), forwarded);
            }
        }
        // Readiness belongs to the service that was polled, so that one goes with the request.
        let clone = self.inner.clone();
        let ready = mem::replace(&mut self.inner, clone);
        let report = Report::new(labels(options, &head));
        let span = report.span.clone();
        let future = serve(
            options.clone(),
            report,
            ready,
            Box::new(head),
            body,
            disposition,
        );
        ResponseFuture::guarded(Box::pin(future), span)
    }
}

#[cfg(feature = "grpc")]
impl<S: tonic::server::NamedService> tonic::server::NamedService for IdempotencyService<S> {
    const NAME: &'static str = S::NAME;
}
