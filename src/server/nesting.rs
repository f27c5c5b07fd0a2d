//! A request that has the extensions of one whose key a layer further out holds. It is either that
//! very request on its way to its handler, or a *sub-request* that the handler made.

use http::request;

use super::{extension::Idempotency, signals::Signals};
use crate::engine::Steps;

/// In a sub-request, in place of the [`Idempotency`] that was copied into it.
#[derive(Clone)]
struct Covering(Idempotency);

/// What the layer further out has added.
pub(super) fn outer(head: &request::Parts) -> Option<&Idempotency> {
    let covering = || head.extensions.get().map(|Covering(outer)| outer);
    head.extensions.get().or_else(covering)
}

/// The signals of the outer request, if this may be that request and nobody has touched the body. It is
/// that request if the body then goes with it.
pub(super) fn untouched_body(head: &request::Parts) -> Option<Signals> {
    let outer = outer(head)?;
    (outer.is_original.0 && !outer.signals.is_body_gone()).then(|| outer.signals.clone())
}

/// Whether the request is still on its way to where the outer one was going.
pub(super) fn has_outer_target(head: &request::Parts) -> bool {
    #[cfg(feature = "axum")]
    if let Some(is_nested) = super::axum::is_original_uri_nested(head) {
        return is_nested;
    }
    outer(head).is_some_and(|outer| outer.uri == head.uri)
}

/// Takes a copy of the outer request's keys away from a sub-request. Two that shared them would get
/// each other's answer from a provider, or each other's steps.
pub(super) fn cover(head: &mut request::Parts) {
    let Some(mut outer) = head.extensions.remove::<Idempotency>() else {
        return;
    };
    if outer.is_original.0 {
        // Only one request can have this, and a middleware may have rewritten it. It just cannot release.
        outer.signals = Signals::default();
        outer.is_original.0 = false;
        head.extensions.insert(outer);
    } else {
        head.extensions.insert(Covering(outer));
        head.extensions.remove::<Steps>();
    }
}
