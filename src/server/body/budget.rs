//! Counts the bytes of buffered request bodies against one limit.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use crate::engine::metrics;

/// The bytes that a layer and its clones hold.
#[derive(Clone, Default)]
pub(in crate::server) struct Budget(Arc<AtomicUsize>);

/// One body's part of the budget, which it gives back when it is dropped.
pub(super) struct Charge {
    budget: Budget,
    bytes: usize,
}

impl Charge {
    pub(super) fn new(budget: &Budget) -> Self {
        let budget = budget.clone();
        Self { budget, bytes: 0 }
    }

    /// Raises the charge to `bytes` if there is room under `limit`. Larger bodies are refused
    /// sooner, so that they cannot crowd out small ones.
    pub(super) fn raise_to(&mut self, bytes: usize, limit: usize) -> bool {
        let limit = match bytes {
            ..=4096 => limit,
            4097..=65_536 => limit - limit / 8,
            _ => limit - limit / 4,
        };
        let more = bytes.saturating_sub(self.bytes);
        let add = |used: usize| used.checked_add(more).filter(|used| *used <= limit);
        if more > 0 && self.budget.0.fetch_update(Relaxed, Relaxed, add).is_err() {
            return false;
        }
        self.bytes += more;
        metrics::buffered_bytes_changed(more as f64);
        true
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.budget.0.fetch_sub(self.bytes, Relaxed);
        metrics::buffered_bytes_changed(-(self.bytes as f64));
    }
}
