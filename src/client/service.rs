use std::{
    fmt, mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{Request, Response};
use http_body::Body;
use tokio::time::Instant;
use tower::{BoxError, Service, retry::Retry, util::MapRequest};

use super::{
    Delivery, Error, ErrorKind, Key, ParseKeyError, ResponseBody,
    attempt::{Answer, Attempt, Call, within},
    body::buffer_request,
    error::Failure,
    options::Options,
    policy::{RetryPolicy, hides_outcome, is_final},
};

/// The service that [`IdempotentRetryLayer`](super::IdempotentRetryLayer) makes.
#[derive(Clone, Debug)]
pub struct IdempotentRetryService<S> {
    inner: S,
    options: Arc<Options>,
}

impl<S> IdempotentRetryService<S> {
    pub(super) fn new(inner: S, options: Arc<Options>) -> Self {
        Self { inner, options }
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

    /// The caller's key, or a new one if the method needs it.
    fn ensure_key<B>(&self, request: &mut Request<B>) -> Result<Option<Key>, ParseKeyError> {
        let header = &self.options.header;
        let key = match Key::from_headers(request.headers(), header)? {
            Some(key) if self.options.quotes_keys => key.quoted(),
            Some(key) => return Ok(Some(key)),
            None if !self.options.methods.contains(request.method()) => return Ok(None),
            None if self.options.quotes_keys => Key::generate().quoted(),
            None => Key::generate(),
        };
        request.headers_mut().insert(header, (&key).into());
        Ok(Some(key))
    }
}

impl<S, B, R> Service<Request<B>> for IdempotentRetryService<S>
where
    S: Service<Request<B>, Response = Response<R>> + Clone + Send + 'static,
    S::Error: Into<BoxError>,
    S::Future: Send + 'static,
    B: Body<Error: Into<BoxError>> + From<Bytes> + Send + 'static,
    R: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<ResponseBody<R>>;
    type Error = Error;
    type Future = ResponseFuture<R>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let ready = self.inner.poll_ready(cx);
        ready.map_err(|error| Failure::transport(error).into_error(None, 0))
    }

    fn call(&mut self, mut request: Request<B>) -> ResponseFuture<R> {
        // Readiness belongs to the service that was polled, not to its clone.
        let clone = self.inner.clone();
        let inner = mem::replace(&mut self.inner, clone);

        let checked_key = self.ensure_key(&mut request);
        let key = checked_key.clone().unwrap_or_default();
        let call = Arc::new(Call::new(self.options.clone(), key.is_some()));
        let mut attempt = Attempt {
            inner,
            call: call.clone(),
        };
        let answer = within(self.options.total_timeout, "total_timeout", async move {
            let key = checked_key.map_err(|error| Failure::new(ErrorKind::InvalidKey, error))?;
            if key.is_none() && !request.method().is_idempotent() {
                return attempt.call(request).await;
            }
            let policy = RetryPolicy {
                call: attempt.call.clone(),
                started: Instant::now(),
                is_confirming: false,
            };
            let (head, body) = request.into_parts();
            let body = buffer_request(body, policy.call.options.max_request_body).await?;
            let attempt = MapRequest::new(attempt, |request: Request<Bytes>| request.map(B::from));
            Retry::new(policy, attempt)
                .call(Request::from_parts(head, body))
                .await
        });
        ResponseFuture {
            key,
            call,
            answer: Box::pin(answer),
        }
    }
}

/// The future of one call to [`IdempotentRetryService`]. Dropping it ends the retries, though the server
/// may still do the work.
#[must_use = "nothing is sent until the future is polled"]
pub struct ResponseFuture<B> {
    key: Option<Key>,
    call: Arc<Call>,
    answer: BoxFuture<'static, Result<Answer<B>, Failure>>,
}

impl<B> ResponseFuture<B> {
    /// The call's key, known before anything is sent. Keep it if the call may be cancelled.
    #[must_use]
    pub fn key(&self) -> Option<&Key> {
        self.key.as_ref()
    }
}

impl<B> Future for ResponseFuture<B> {
    type Output = Result<Response<ResponseBody<B>>, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.answer.as_mut().poll(cx).map(|result| {
            let (key, attempts) = (self.key.clone(), self.call.attempts());
            let result = result.and_then(|answer| {
                if hides_outcome(&self.call, &answer) {
                    return Err(Failure::refusal(
                        answer.response.status(),
                        answer.error_code,
                    ));
                }
                Ok(answer)
            });
            let mut answer = result.map_err(|failure| failure.into_error(key.clone(), attempts))?;
            let delivery = Delivery {
                key,
                attempts,
                is_replay: answer.is_replay,
                error_code: answer.error_code,
                gave_up: !is_final(&answer),
            };
            answer.response.extensions_mut().insert(delivery);
            Ok(answer.response)
        })
    }
}

impl<B> fmt::Debug for ResponseFuture<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture")
            .field("key", &self.key)
            .field("attempts", &self.call.attempts())
            .finish_non_exhaustive()
    }
}
