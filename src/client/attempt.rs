//! One attempt: send the request, and read enough of the response to judge it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering},
    },
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use http::{HeaderMap, HeaderName, Request, Response, header::CONTENT_TYPE};
use http_body::Body;
use mime::Mime;
use tokio::time::timeout;
use tower::{BoxError, Service};

use super::{ErrorKind, ResponseBody, error::Failure, options::Options};
use crate::protocol::{ErrorCode, IDEMPOTENCY_ERROR};

/// A problem document is read up to this size even when responses are not buffered.
const MAX_PROBLEM: usize = 64 << 10;

/// Media types whose reader wants each event or line as it comes.
const STREAMS: [&str; 8] = [
    "text/event-stream",
    "application/x-ndjson",
    "application/ndjson",
    "application/jsonl",
    "application/jsonlines",
    "application/x-jsonlines",
    "application/json-seq",
    "application/stream+json",
];

const STRIPE_REPLAYED: HeaderName = HeaderName::from_static("idempotent-replayed");
const STRIPE_SHOULD_RETRY: HeaderName = HeaderName::from_static("stripe-should-retry");

/// What the attempts of one call share.
pub(super) struct Call {
    pub(super) options: Arc<Options>,
    has_key: bool,
    attempts: AtomicU32,
    may_have_started: AtomicBool,
}

impl Call {
    pub(super) fn new(options: Arc<Options>, has_key: bool) -> Self {
        Self {
            options,
            has_key,
            attempts: AtomicU32::new(0),
            may_have_started: AtomicBool::new(false),
        }
    }

    /// How many attempts have started.
    pub(super) fn attempts(&self) -> u32 {
        self.attempts.load(Ordering::Relaxed)
    }

    /// Whether an attempt with no final answer may have started the work under the call's key.
    pub(super) fn is_in_doubt(&self) -> bool {
        self.has_key && self.may_have_started.load(Ordering::Relaxed)
    }

    pub(super) fn add_doubt(&self) {
        self.may_have_started.store(true, Ordering::Relaxed);
    }

    async fn read<B>(&self, response: Response<B>) -> Result<Answer<B>, Failure>
    where
        B: Body<Data = Bytes, Error: Into<BoxError>>,
    {
        let (head, body) = response.into_parts();
        let media_type = media_type(&head.headers);
        let media_type = media_type.as_ref().map(Mime::essence_str);
        let is_problem = media_type == Some("application/problem+json");
        // A GET of unknown length may be a feed that never ends.
        let may_never_end = media_type.is_some_and(|it| STREAMS.contains(&it))
            || (!self.has_key && body.size_hint().exact().is_none());
        let limit = match self.options.max_response_body {
            limit if is_problem => limit.max(MAX_PROBLEM),
            _ if may_never_end => 0,
            limit => limit,
        };

        let body = ResponseBody::read_ahead(body, limit).await;
        let body = body.map_err(Failure::transport)?;
        let problem = body.whole().filter(|_| is_problem);
        let code = (head.headers.get(IDEMPOTENCY_ERROR))
            .and_then(|code| ErrorCode::parse(code.to_str().ok()?.trim()));
        let is_set = |name| flag(&head.headers, name) == Some(true);
        Ok(Answer {
            has_key: self.has_key,
            is_replay: is_set(&self.options.replayed_header) || is_set(&STRIPE_REPLAYED),
            should_retry: flag(&head.headers, &STRIPE_SHOULD_RETRY),
            // A proxy may pass the body on and not the header.
            error_code: code.or_else(|| problem.and_then(error_code)),
            response: Response::from_parts(head, body),
        })
    }
}

/// A response, and what it says about the key.
pub(super) struct Answer<B> {
    pub(super) response: Response<ResponseBody<B>>,
    pub(super) has_key: bool,
    pub(super) is_replay: bool,
    /// The server's own advice, if it gives any.
    pub(super) should_retry: Option<bool>,
    pub(super) error_code: Option<ErrorCode>,
}

/// The service that `tower::retry` calls for each attempt.
#[derive(Clone)]
pub(super) struct Attempt<S> {
    pub(super) inner: S,
    pub(super) call: Arc<Call>,
}

impl<S, B, R> Service<Request<B>> for Attempt<S>
where
    S: Service<Request<B>, Response = Response<R>, Error: Into<BoxError>, Future: Send + 'static>,
    R: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Answer<R>;
    type Error = Failure;
    type Future = BoxFuture<'static, Result<Answer<R>, Failure>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        self.inner.poll_ready(cx).map_err(Failure::transport)
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        let call = self.call.clone();
        call.attempts.fetch_add(1, Ordering::Relaxed);
        let response = self.inner.call(request);
        let limit = call.options.attempt_timeout;
        Box::pin(within(limit, "attempt_timeout", async move {
            let response = response.await.map_err(Failure::transport)?;
            call.read(response).await
        }))
    }
}

/// Fails `work` once `limit` has passed, naming the `option` that set it.
pub(super) async fn within<T>(
    limit: Duration,
    option: &'static str,
    work: impl Future<Output = Result<T, Failure>>,
) -> Result<T, Failure> {
    timeout(limit, work).await.unwrap_or_else(|_| {
        let cause = format!("the {option} of {limit:?} passed");
        Err(Failure::new(ErrorKind::TimedOut, cause))
    })
}

fn media_type(headers: &HeaderMap) -> Option<Mime> {
    headers.get(CONTENT_TYPE)?.to_str().ok()?.parse().ok()
}

fn flag(headers: &HeaderMap, name: &HeaderName) -> Option<bool> {
    let text = headers.get(name)?.to_str().ok()?;
    text.trim().to_ascii_lowercase().parse().ok()
}

fn error_code(problem: &[u8]) -> Option<ErrorCode> {
    #[derive(serde::Deserialize)]
    struct Problem {
        code: ErrorCode,
    }

    let Problem { code } = serde_json::from_slice(problem).ok()?;
    Some(code)
}
