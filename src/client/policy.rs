//! Whether to retry, and what an answer says about the key.

use std::{mem, sync::Arc};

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
    /// Whether the attempt before this one had a refusal that is being asked about again.
    pub(super) is_confirming: bool,
}

impl<B> Policy<Request<Bytes>, Answer<B>, Failure> for RetryPolicy {
    type Future = Sleep;

    fn retry(
        &mut self,
        _: &mut Request<Bytes>,
        result: &mut Result<Answer<B>, Failure>,
    ) -> Option<Sleep> {
        let was_confirming = mem::take(&mut self.is_confirming);
        match &*result {
            // A proxy's 404 looks like the handler's own. Asked once more, only that one is a replay.
            Ok(answer) if is_final(answer) => {
                let is_unclear = answer.error_code.is_none() && hides_outcome(&self.call, answer);
                if was_confirming || !is_unclear {
                    return None;
                }
                self.is_confirming = true;
            }
            Ok(answer) if started_nothing(answer) => {}
            _ => self.call.add_doubt(),
        }
        let response = result.as_ref().ok().map(|answer| &answer.response);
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
    use ErrorCode::{Overloaded, RequestInProgress, RequestUnreadable, StoreUnavailable};

    let response = &answer.response;
    match (answer.error_code, response.status()) {
        _ if is_from_record(answer) => true,
        _ if answer.should_retry.is_some() => answer.should_retry == Some(false),
        (Some(RequestInProgress | RequestUnreadable | StoreUnavailable | Overloaded), _) => false,
        // `on_rejection` may have given it any status, even 409.
        (Some(code), _) => !code.status().is_server_error(),
        (_, StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS) => false,
        // Under a key it may mean "still running". If it is the application's own conflict, the
        // next attempt gets it as a replay.
        (_, StatusCode::CONFLICT) => {
            !(answer.has_key || response.headers().contains_key(RETRY_AFTER))
        }
        (_, status) => !status.is_server_error(),
    }
}

/// Whether the answer would pass for "nothing happened", although an attempt may have done the work.
/// A 5xx does not say that, and nor does a key that is in use.
pub(super) fn hides_outcome<B>(call: &Call, answer: &Answer<B>) -> bool {
    let status = answer.response.status();
    let is_refusal = match answer.error_code {
        Some(ErrorCode::RequestInProgress) => false,
        Some(_) => !status.is_server_error(),
        None if status == StatusCode::CONFLICT => is_final(answer),
        None => status.is_redirection() || status.is_client_error(),
    };
    call.is_in_doubt() && is_refusal && !is_from_record(answer)
}

/// Whether it tells how the key's work ended, whichever attempt started that.
fn is_from_record<B>(answer: &Answer<B>) -> bool {
    use ErrorCode::{HandlerFailed, OutcomeUnknown, ResponseErased, ResponseNotStored};

    answer.is_replay
        || matches!(
            answer.error_code,
            Some(OutcomeUnknown | HandlerFailed | ResponseNotStored | ResponseErased)
        )
}

/// A 408 is not one of these: a timeout in front of the server leaves its handler running.
fn started_nothing<B>(answer: &Answer<B>) -> bool {
    match answer.error_code {
        Some(code) => matches!(code, ErrorCode::Overloaded | ErrorCode::RequestUnreadable),
        None => answer.response.status() == StatusCode::TOO_MANY_REQUESTS,
    }
}
