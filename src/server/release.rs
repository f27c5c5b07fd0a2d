//! Which responses say that nothing ran, and what keeps them from saying so to a layer further out,
//! whose handler may return them after work of its own.

use http::{HeaderMap, Response, StatusCode, response};

use super::{release_key::ReleaseKey, signals::Signals};
use crate::protocol::{ErrorCode, IDEMPOTENCY_ERROR};

/// A response extension: this status was given under a layer further in.
#[derive(Clone, Copy)]
struct FromInnerLayer;

/// The default rule for releasing a key.
///
/// With a `request`, a gRPC status counts only before its message was read. Later it may be that of
/// another service, which `?` has passed on.
#[cfg_attr(not(feature = "grpc"), allow(unused_variables))]
pub(super) fn says_nothing_ran(head: &response::Parts, request: Option<&Signals>) -> bool {
    let status = matches!(
        head.status,
        StatusCode::UNAUTHORIZED | StatusCode::METHOD_NOT_ALLOWED | StatusCode::TOO_MANY_REQUESTS
    );
    #[cfg(feature = "grpc")]
    let status = status
        || super::grpc::says_nothing_ran(&head.headers)
            && !request.is_some_and(Signals::was_body_read);
    status && head.extensions.get::<FromInnerLayer>().is_none()
}

/// Whether the response has a [`ReleaseKey`], which it then loses.
pub(super) fn take_release(head: &mut response::Parts) -> bool {
    #[cfg(feature = "grpc")]
    super::grpc::lift_release(&mut head.extensions);
    head.extensions.remove::<ReleaseKey>().is_some()
}

/// Call it on every response that leaves a layer: "nothing ran" is no longer true further out.
pub(super) fn mark_if_misleading(head: &mut response::Parts) {
    if says_nothing_ran(head, None) {
        head.extensions.insert(FromInnerLayer);
    }
}

/// For a response that the layer only passes on, to a request that may be a handler's own.
pub(super) fn freeing_no_key<B>(response: Response<B>) -> Response<B> {
    let (mut head, body) = response.into_parts();
    take_release(&mut head);
    mark_if_misleading(&mut head);
    Response::from_parts(head, body)
}

/// Whether it is another layer's "retry with the same key", which would be a lie as a replay.
pub(super) fn asks_for_retry(headers: &HeaderMap) -> bool {
    let code = headers
        .get(IDEMPOTENCY_ERROR)
        .and_then(|code| code.to_str().ok());
    code.and_then(ErrorCode::parse)
        .is_some_and(ErrorCode::is_temporary)
}
