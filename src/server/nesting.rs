//! What keeps one layer's decisions from reaching another's key, when a handler calls an inner
//! service that has a layer too and returns its response.

use std::sync::{Arc, Weak};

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

/// A response extension: a layer has taken this response to mean that nothing ran under it. That
/// says nothing about the work of a handler further out.
#[derive(Clone, Copy)]
pub(super) struct FromInnerLayer;
