//! Whether to retry.

use std::sync::Arc;

use bytes::Bytes;
use http::{Request, StatusCode, header::RETRY_AFTER};
use tokio::time::{Instant, Sleep, sleep};
use tower::retry::Policy;

use super::{
    attempt::{Answer, Call},
    backoff::retry_after,
    error::Failure,
};
use crate::protocol::ErrorCode;

#[derive(Clone)]
pub(super) struct RetryPolicy {
    pub(super) call: Arc<Call>,
    pub(super) started: Instant,
}

impl<B> Policy<Request<Bytes>, Answer<B>, Failure> for RetryPolicy {
    type Future = Sleep;

    fn retry(
        &mut self,
        _: &mut Request<Bytes>,
        result: &mut Result<Answer<B>, Failure>,
    ) -> Option<Sleep> {
        let response = match &*result {
            Ok(answer) if is_final(answer) => return None,
            Ok(answer) => Some(&answer.response),
            Err(_) => None,
        };
        let (options, attempts) = (&self.call.options, self.call.attempts());
        let asked_for = response.and_then(|response| retry_after(response.headers()));
        let pause = options.backoff.pause(attempts, asked_for);
        let time_left = options.total_timeout.saturating_sub(self.started.elapsed());
        if attempts >= options.max_attempts || pause >= time_left {
            return None;
        }
        // The error's text stays out of the log, since it may quote a URL with credentials.
        tracing::debug!(
            attempts,
            ?pause,
            status = response.map(|response| response.status().as_u16()),
            error = (result.as_ref().err()).map(|failure| tracing::field::debug(failure.kind)),
            "retrying the request"
        );
        Some(sleep(pause))
    }

    fn clone_request(&mut self, request: &Request<Bytes>) -> Option<Request<Bytes>> {
        Some(request.clone())
    }
}

/// Whether asking again with the same key is pointless.
pub(super) fn is_final<B>(answer: &Answer<B>) -> bool {
    use ErrorCode::{
        HandlerFailed, OutcomeUnknown, Overloaded, RequestInProgress, ResponseErased,
        ResponseNotStored, StoreUnavailable,
    };

    let response = &answer.response;
    match (answer.error_code, response.status()) {
        _ if answer.is_replay => true,
        (Some(OutcomeUnknown | HandlerFailed | ResponseNotStored | ResponseErased), _) => true,
        _ if answer.should_retry.is_some() => answer.should_retry == Some(false),
        (Some(RequestInProgress | StoreUnavailable | Overloaded), _) => false,
        // `on_rejection` may have given it any status, even 409.
        (Some(code), _) => !code.status().is_server_error(),
        (_, StatusCode::TOO_MANY_REQUESTS) => false,
        // Under a key it may mean "still running". If it is the application's own conflict, the
        // next attempt gets it as a replay.
        (_, StatusCode::CONFLICT) => {
            !(answer.has_key || response.headers().contains_key(RETRY_AFTER))
        }
        (_, status) => !status.is_server_error(),
    }
}
