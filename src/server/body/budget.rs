//! Counts the bytes of buffered request bodies against one limit.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use crate::engine::metrics;

/// The bytes that a layer and its clones hold.
#[derive(Clone, Default)]
pub(in crate::server) struct Budget(Arc<AtomicUsize>);

/// A body up to this size is not counted, and so never refused. Its connection's buffers are larger.
const FREE: usize = 4 << 10;

/// A body over this size may fill only three quarters of the budget.
const LARGE: usize = 64 << 10;

/// One body's part of the budget, which it gives back when it is dropped.
pub(in crate::server) struct Charge {
    budget: Budget,
    bytes: usize,
}

impl Budget {
    /// Raises a body's charge to `bytes`, and returns whether there was room under `limit`.
    pub(super) fn charge(&self, charge: &mut Option<Charge>, bytes: usize, limit: usize) -> bool {
        if bytes <= FREE {
            return true;
        }
        let charge = charge.get_or_insert_with(|| Charge {
            budget: self.clone(),
            bytes: 0,
        });
        let limit = if bytes > LARGE {
            limit - limit / 4
        } else {
            limit
        };
        let more = bytes.saturating_sub(charge.bytes);
        let add = |used: usize| used.checked_add(more).filter(|used| *used <= limit);
        if more > 0 && self.0.fetch_update(Relaxed, Relaxed, add).is_err() {
            return false;
        }
        charge.bytes += more;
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
