//! Lets a layer see what became of the request body that it passed on.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

#[derive(Clone, Default)]
pub(in crate::server) struct BodyWatch(Arc<Flags>);

#[derive(Default)]
struct Flags {
    was_read: AtomicBool,
    is_gone: AtomicBool,
}

/// The body keeps this until it is first read or is dropped.
pub(super) struct Unread(pub(super) BodyWatch);

impl BodyWatch {
    #[cfg_attr(not(feature = "grpc"), allow(dead_code))]
    pub(in crate::server) fn was_read(&self) -> bool {
        self.0.was_read.load(SeqCst)
    }

    /// Whether it has been read or dropped.
    pub(in crate::server) fn is_gone(&self) -> bool {
        self.0.is_gone.load(SeqCst)
    }
}

impl Unread {
    pub(super) fn read(self) {
        self.0.0.was_read.store(true, SeqCst);
    }
}

impl Drop for Unread {
    fn drop(&mut self) {
        self.0.0.is_gone.store(true, SeqCst);
    }
}
