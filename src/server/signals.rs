//! What a layer and the handler of one keyed request tell each other while it runs.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::SeqCst},
};

use tokio::sync::Notify;

#[derive(Clone, Default)]
pub(super) struct Signals(Arc<Flags>);

#[derive(Default)]
struct Flags {
    was_body_read: AtomicBool,
    is_body_gone: AtomicBool,
    is_released: AtomicBool,
    has_client_left: AtomicBool,
    client_left: Notify,
}

/// The request's body keeps this until it is first read or is dropped.
pub(super) struct Unread(pub(super) Signals);

impl Signals {
    #[cfg_attr(not(feature = "grpc"), allow(dead_code))]
    pub(super) fn was_body_read(&self) -> bool {
        self.0.was_body_read.load(SeqCst)
    }

    /// Whether it has been read or dropped.
    pub(super) fn is_body_gone(&self) -> bool {
        self.0.is_body_gone.load(SeqCst)
    }

    pub(super) fn release(&self) {
        self.0.is_released.store(true, SeqCst);
    }

    pub(super) fn is_released(&self) -> bool {
        self.0.is_released.load(SeqCst)
    }

    pub(super) fn note_that_client_left(&self) {
        if !self.0.has_client_left.swap(true, SeqCst) {
            self.0.client_left.notify_waiters();
        }
    }

    pub(super) fn has_client_left(&self) -> bool {
        self.0.has_client_left.load(SeqCst)
    }

    pub(super) async fn client_left(self) {
        let left = self.0.client_left.notified();
        if !self.has_client_left() {
            left.await;
        }
    }
}

impl Unread {
    pub(super) fn read(self) {
        self.0.0.was_body_read.store(true, SeqCst);
    }
}

impl Drop for Unread {
    fn drop(&mut self) {
        self.0.0.is_body_gone.store(true, SeqCst);
    }
}
