use tracing::{Span, Value, field::Empty};

use super::{labels::Labels, metrics};
use crate::store::ScopedKey;

/// The span of a request or a job. It reports one outcome, which is `cancelled` if it is dropped without one.
pub(crate) struct Report {
    pub(crate) span: Span,
    pub(crate) labels: Labels,
    outcome: &'static str,
}

impl Report {
    pub(crate) fn new(labels: Labels) -> Self {
        Self {
            span: tracing::info_span!("idempotency", key = Empty, attempt = Empty, outcome = Empty),
            labels,
            outcome: "cancelled",
        }
    }

    pub(crate) fn record_key(&self, key: &ScopedKey) {
        self.record("key", || key.key());
    }

    pub(crate) fn record_attempt(&self, number: u32) {
        self.record("attempt", || number);
    }

    /// Even a disabled span looks its field up.
    fn record<V: Value>(&self, field: &str, value: impl FnOnce() -> V) {
        if !self.span.is_disabled() {
            self.span.record(field, value());
        }
    }

    pub(crate) fn finish(mut self, outcome: &'static str) {
        self.outcome = outcome;
    }
}

impl Drop for Report {
    fn drop(&mut self) {
        self.record("outcome", || self.outcome);
        tracing::debug!(parent: &self.span, "answered");
        metrics::request_ended(self.outcome, &self.labels);
    }
}
