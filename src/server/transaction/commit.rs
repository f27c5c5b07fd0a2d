//! Decides from the handler's response whether its transaction commits.

use std::sync::Arc;

use http::{HeaderMap, Response, response};
use http_body::Body;
use tower::BoxError;

use super::handle::CommitOnError;
use crate::{
    engine::{Attempt, Ending, Settlement},
    server::{
        body::{End, NoRoom, ResponseBody},
        recording::Recording,
        rejection::Rejection,
        reply::Reply,
        signals::Signals,
    },
};

/// A response's wish to commit a transaction that is used, or still may be.
pub(in crate::server) struct Commit<'a> {
    attempt: &'a Attempt,
    even_on_error: bool,
}

impl<'a> Commit<'a> {
    /// Removes `CommitOnError`, so that it cannot commit the transaction of a handler further out.
    pub(in crate::server) fn asked_by(
        attempt: &'a Attempt,
        head: &mut response::Parts,
    ) -> Option<Self> {
        let even_on_error = head.extensions.remove::<CommitOnError>().is_some();
        let succeeded = || head.status.as_u16() < 400 && !is_grpc_error(&head.headers);
        // In this order, so that a handle that is used and dropped meanwhile cannot slip through.
        let is_in_use = has_handles(attempt) || is_used(attempt);
        (is_in_use && (even_on_error || succeeded())).then_some(Self {
            attempt,
            even_on_error,
        })
    }

    /// Reads the whole response, which the client gets only after the commit. The error says why the
    /// transaction must not commit.
    pub(in crate::server) async fn buffer<B: Body<Error: Into<BoxError>>, E>(
        self,
        is_stored: bool,
        head: response::Parts,
        mut recording: Recording<'_, B>,
        signals: &Signals,
    ) -> Result<(Reply<B, E>, Ending), &'static str> {
        let attempt = self.attempt;
        // Committing would let a retry write again, and after a rollback the response would be a lie.
        if attempt.is_recorded() && !is_stored {
            let rejection = Rejection::misconfigured(format_args!(
                "a {} response would commit its transaction, but the route does not store it, so it \
             was rolled back: let `store_if` accept it, or add `ReleaseKey` to roll back on purpose",
                head.status.as_u16()
            ));
            return Ok((
                Reply::Rejection(rejection),
                Ending::Settle(Settlement::Release),
            ));
        }
        if !recording.keeping.needs_body() {
            recording.recorder.lift_limit();
        }
        let end = attempt.in_time(Box::pin(recording.read_all())).await;
        let end = match end.ok_or("the response's body took longer than `max_run_time`")? {
            Ok(end) => end,
            Err(NoRoom::TooLarge) => return Err("the response is over `max_response_body`"),
            Err(NoRoom::OverBudget) => {
                return Err("`max_recorded_bytes` has no room for the response");
            }
        };
        let End::Whole(trailers) = &end else {
            return Err("the response's body broke off");
        };
        let failed_late = trailers.as_deref().is_some_and(is_grpc_error);
        // This drops the body, and with it any handle that the body was reading from.
        let (payload, body) = recording.finish(end).split();
        if has_handles(attempt) {
            return Err("its handle outlived the response");
        }
        let ending = if signals.is_released() {
            Ending::Settle(Settlement::Release)
        } else if (self.even_on_error || !failed_late) && is_used(attempt) {
            Ending::Commit(payload)
        } else {
            Ending::Settle(Settlement::Store(payload))
        };
        let response = Response::from_parts(head, ResponseBody::recorded(body));
        Ok((Reply::Response(response), ending))
    }
}

fn has_handles(attempt: &Attempt) -> bool {
    (attempt.transaction.as_ref()).is_some_and(|it| Arc::strong_count(it) > 1)
}

fn is_used(attempt: &Attempt) -> bool {
    attempt.transaction.as_ref().is_some_and(|it| it.is_used())
}

/// gRPC reports its errors under HTTP 200.
fn is_grpc_error(fields: &HeaderMap) -> bool {
    (fields.get("grpc-status")).is_some_and(|status| status != "0")
}
