use tracing::{Span, field::Empty};

use crate::engine::metrics;

/// A request's span. It reports one outcome, which is `cancelled` if it is dropped without one.
pub(super) struct Report {
    pub(super) span: Span,
    outcome: &'static str,
}

impl Report {
    pub(super) fn new() -> Self {
        Self {
            span: tracing::info_span!("idempotency", key = Empty, attempt = Empty, outcome = Empty),
            outcome: "cancelled",
        }
    }

    pub(super) fn finish(mut self, outcome: &'static str) {
        self.outcome = outcome;
    }
}

impl Drop for Report {
    fn drop(&mut self) {
        self.span.record("outcome", self.outcome);
        tracing::debug!(parent: &self.span, "answered");
        metrics::request_ended(self.outcome);
    }
}
