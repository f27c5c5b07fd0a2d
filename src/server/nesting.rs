//! What keeps one layer's decisions from reaching another's key, when a handler calls an inner
//! service that has a layer too and returns its response.

use std::sync::{Arc, Weak};

use http::{StatusCode, response};

/// Tells the request that a layer passed on from one that its handler made with the same
/// extensions: only the first has this very value, and a body that nobody has read.
#[derive(Default)]
pub(super) struct Original(Weak<()>);

impl Original {
    /// The body must drop the second value when it is first read.
    pub(super) fn new() -> (Self, Arc<()>) {
        let unread = Arc::new(());
        (Self(Arc::downgrade(&unread)), unread)
    }

    pub(super) fn is_intact(&self) -> bool {
        self.0.strong_count() > 0
    }
}

impl Clone for Original {
    fn clone(&self) -> Self {
        Self::default()
    }
}

/// A response extension: this status was given under a layer further in.
#[derive(Clone, Copy)]
struct FromInnerLayer;

/// The default rule for releasing a key.
pub(super) fn says_nothing_ran(head: &response::Parts) -> bool {
    let status = matches!(
        head.status,
        StatusCode::UNAUTHORIZED | StatusCode::TOO_MANY_REQUESTS
    );
    #[cfg(feature = "grpc")]
    let status = status || super::grpc::says_nothing_ran(&head.headers);
    status && head.extensions.get::<FromInnerLayer>().is_none()
}

/// Call it on every response that leaves a layer: "nothing ran" is no longer true further out.
pub(super) fn mark_if_misleading(head: &mut response::Parts) {
    if says_nothing_ran(head) {
        head.extensions.insert(FromInnerLayer);
    }
}
