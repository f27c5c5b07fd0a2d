//! Every metric, in one place. Without the `metrics` feature these calls compile to nothing.
#![cfg_attr(not(feature = "metrics"), allow(dead_code, unused_variables))]

use super::labels::Labels;
use crate::{
    protocol::ErrorCode,
    store::{StoreError, StoreErrorKind},
};

const REQUESTS: &str = "idempotency_requests_total";
const STORE_DURATION: &str = "idempotency_store_duration_seconds";
const STORE_ERRORS: &str = "idempotency_store_errors_total";
const QUEUED_CALLS: &str = "idempotency_queued_store_calls";
const BUFFERED_BYTES: &str = "idempotency_buffered_request_bytes";
const RECORDED_BYTES: &str = "idempotency_recorded_response_bytes";
const CLAIMS_IN_PROGRESS: &str = "idempotency_claims_in_progress";
const ABANDONED_CLAIMS: &str = "idempotency_abandoned_claims_total";
const LEASES_LOST: &str = "idempotency_leases_lost_total";
const RECORDS_LOST: &str = "idempotency_records_lost_total";
const UNFINISHED: &str = "idempotency_unfinished_records";
const OLDEST_UNFINISHED: &str = "idempotency_oldest_unfinished_seconds";

const OPERATIONS: [&str; 5] = ["claim", "renew", "complete", "step", "release"];
const ERROR_KINDS: [&str; 4] = ["unavailable", "full", "refused", "unreadable"];

/// The outcomes that are not error codes.
const OUTCOMES: [&str; 7] = [
    "executed",
    "replayed",
    "released",
    "suspended",
    "unprotected",
    "cancelled",
    "unkeyed",
];

/// Describes the metrics, and starts them at zero so that alerts see a first rise.
pub(super) fn describe() {
    #[cfg(feature = "metrics")]
    {
        use metrics::{Unit, counter, describe_counter, describe_gauge, describe_histogram, gauge};

        describe_counter!(REQUESTS, "Keyed requests, by outcome.");
        describe_counter!(ABANDONED_CLAIMS, "Requests that met an abandoned claim.");
        describe_counter!(LEASES_LOST, "Attempts that lost their key.");
        describe_counter!(RECORDS_LOST, "Attempts that found their record gone.");
        describe_gauge!(CLAIMS_IN_PROGRESS, "Claims whose handler is running.");
        start_at_zero(&Labels::default());

        describe_counter!(STORE_ERRORS, "Failed store calls, by operation and kind.");
        describe_gauge!(
            QUEUED_CALLS,
            "Store calls that wait for their turn, by operation."
        );
        describe_histogram!(STORE_DURATION, Unit::Seconds, "Store calls, by operation.");
        for operation in OPERATIONS {
            gauge!(QUEUED_CALLS, "operation" => operation).increment(0);
            for kind in ERROR_KINDS {
                counter!(STORE_ERRORS, "operation" => operation, "kind" => kind).increment(0);
            }
        }
        for (name, description) in [
            (
                Gauge::PENDING_COMPLETIONS,
                "Completions that are queued or being retried.",
            ),
            (
                Gauge::PENDING_RELEASES,
                "Releases that are queued or being retried.",
            ),
            (UNFINISHED, "Records that began a step, and were left."),
            (OLDEST_UNFINISHED, "The age of the oldest of those."),
            (BUFFERED_BYTES, "Request bodies in memory."),
            (
                RECORDED_BYTES,
                "Responses in memory while they are recorded.",
            ),
        ] {
            describe_gauge!(name, description);
            gauge!(name).increment(0);
        }
    }
}

/// The metrics that take a request's labels.
pub(super) fn start_at_zero(labels: &Labels) {
    #[cfg(feature = "metrics")]
    {
        for outcome in OUTCOMES
            .into_iter()
            .chain(ErrorCode::ALL.map(ErrorCode::as_str))
        {
            requests(outcome, labels).increment(0);
        }
        for name in [ABANDONED_CLAIMS, LEASES_LOST, RECORDS_LOST] {
            metrics::counter!(name, labels.to_vec()).increment(0);
        }
        metrics::gauge!(CLAIMS_IN_PROGRESS, labels.to_vec()).increment(0);
    }
}

#[cfg(feature = "metrics")]
fn requests(outcome: &'static str, labels: &Labels) -> metrics::Counter {
    let mut labels = labels.to_vec();
    labels.push(metrics::Label::from_static_parts("outcome", outcome));
    metrics::counter!(REQUESTS, labels)
}

pub(super) fn request_ended(outcome: &'static str, labels: &Labels) {
    debug_assert!(OUTCOMES.contains(&outcome) || ErrorCode::parse(outcome).is_some());
    #[cfg(feature = "metrics")]
    requests(outcome, labels).increment(1);
}

pub(super) fn abandoned_claim_seen(labels: &Labels) {
    #[cfg(feature = "metrics")]
    metrics::counter!(ABANDONED_CLAIMS, labels.to_vec()).increment(1);
}

pub(super) fn lease_lost(labels: &Labels) {
    #[cfg(feature = "metrics")]
    metrics::counter!(LEASES_LOST, labels.to_vec()).increment(1);
}

pub(super) fn record_lost(labels: &Labels) {
    #[cfg(feature = "metrics")]
    metrics::counter!(RECORDS_LOST, labels.to_vec()).increment(1);
}

pub(super) fn unfinished_counted(records: u32, oldest: std::time::Duration) {
    #[cfg(feature = "metrics")]
    {
        metrics::gauge!(UNFINISHED).set(records);
        metrics::gauge!(OLDEST_UNFINISHED).set(oldest);
    }
}

pub(crate) fn recorded_bytes_changed(by: f64) {
    #[cfg(feature = "metrics")]
    metrics::gauge!(RECORDED_BYTES).increment(by);
}

pub(crate) fn buffered_bytes_changed(by: f64) {
    #[cfg(feature = "metrics")]
    metrics::gauge!(BUFFERED_BYTES).increment(by);
}

/// Keeps a gauge one higher for as long as it lives.
pub(super) struct Gauge(#[cfg(feature = "metrics")] metrics::Gauge);

impl Gauge {
    pub(super) const PENDING_COMPLETIONS: &str = "idempotency_pending_completions";
    pub(super) const PENDING_RELEASES: &str = "idempotency_pending_releases";

    pub(super) fn raise(name: &'static str) -> Self {
        Self(
            #[cfg(feature = "metrics")]
            raised(metrics::gauge!(name)),
        )
    }

    pub(super) fn in_progress(labels: &Labels) -> Self {
        Self(
            #[cfg(feature = "metrics")]
            raised(metrics::gauge!(CLAIMS_IN_PROGRESS, labels.to_vec())),
        )
    }

    pub(super) fn queued(operation: &'static str) -> Self {
        Self(
            #[cfg(feature = "metrics")]
            raised(metrics::gauge!(QUEUED_CALLS, "operation" => operation)),
        )
    }
}

#[cfg(feature = "metrics")]
fn raised(gauge: metrics::Gauge) -> metrics::Gauge {
    gauge.increment(1);
    gauge
}

#[cfg(feature = "metrics")]
impl Drop for Gauge {
    fn drop(&mut self) {
        self.0.decrement(1);
    }
}

/// Times one store call.
pub(super) struct Timer(#[cfg(feature = "metrics")] std::time::Instant);

impl Timer {
    pub(super) fn start() -> Self {
        Self(
            #[cfg(feature = "metrics")]
            std::time::Instant::now(),
        )
    }

    pub(super) fn stop(self, operation: &'static str, error: Option<&StoreError>) {
        let kind = error.map(|error| match error.kind() {
            StoreErrorKind::Unavailable => "unavailable",
            StoreErrorKind::Full => "full",
            StoreErrorKind::Refused => "refused",
            StoreErrorKind::Unreadable => "unreadable",
        });
        #[cfg(feature = "metrics")]
        {
            metrics::histogram!(STORE_DURATION, "operation" => operation).record(self.0.elapsed());
            if let Some(kind) = kind {
                metrics::counter!(STORE_ERRORS, "operation" => operation, "kind" => kind)
                    .increment(1);
            }
        }
    }
}
