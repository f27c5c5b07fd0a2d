//! Every metric, in one place. Without the `metrics` feature these calls compile to nothing.
#![cfg_attr(not(feature = "metrics"), allow(dead_code, unused_variables))]

use std::time::Duration;

use crate::store::{StoreError, error::within};

const REQUESTS: &str = "idempotency_requests_total";
const STORE_DURATION: &str = "idempotency_store_duration_seconds";
const STORE_ERRORS: &str = "idempotency_store_errors_total";
const ABANDONED_CLAIMS: &str = "idempotency_abandoned_claims_total";
const LEASES_LOST: &str = "idempotency_leases_lost_total";

/// Describes the metrics, and starts those without labels at zero so that alerts see a first rise.
pub(super) fn describe() {
    #[cfg(feature = "metrics")]
    {
        use metrics::{Unit, counter, describe_counter, describe_gauge, describe_histogram, gauge};

        describe_counter!(REQUESTS, "Keyed requests, by outcome.");
        describe_counter!(STORE_ERRORS, "Failed store calls, by operation and kind.");
        describe_histogram!(STORE_DURATION, Unit::Seconds, "Store calls, by operation.");
        for (name, description) in [
            (ABANDONED_CLAIMS, "Requests that met an abandoned claim."),
            (
                LEASES_LOST,
                "Attempts that finished after losing their key.",
            ),
        ] {
            describe_counter!(name, description);
            counter!(name).increment(0);
        }
        for (name, description) in [
            (
                Gauge::CLAIMS_IN_PROGRESS,
                "Claims whose handler is running.",
            ),
            (
                Gauge::PENDING_COMPLETIONS,
                "Completions waiting for a retry.",
            ),
            (Gauge::PENDING_RELEASES, "Releases waiting for a retry."),
        ] {
            describe_gauge!(name, description);
            gauge!(name).increment(0);
        }
    }
}

pub(crate) fn request_ended(outcome: &'static str) {
    #[cfg(feature = "metrics")]
    metrics::counter!(REQUESTS, "outcome" => outcome).increment(1);
}

pub(super) fn abandoned_claim_seen() {
    #[cfg(feature = "metrics")]
    metrics::counter!(ABANDONED_CLAIMS).increment(1);
}

pub(super) fn lease_lost() {
    #[cfg(feature = "metrics")]
    metrics::counter!(LEASES_LOST).increment(1);
}

/// Keeps a gauge one higher for as long as it lives.
pub(super) struct Gauge {
    #[cfg(feature = "metrics")]
    handle: metrics::Gauge,
}

impl Gauge {
    pub(super) const CLAIMS_IN_PROGRESS: &str = "idempotency_claims_in_progress";
    pub(super) const PENDING_COMPLETIONS: &str = "idempotency_pending_completions";
    pub(super) const PENDING_RELEASES: &str = "idempotency_pending_releases";

    pub(super) fn raise(name: &'static str) -> Self {
        let gauge = Self {
            #[cfg(feature = "metrics")]
            handle: metrics::gauge!(name),
        };
        #[cfg(feature = "metrics")]
        gauge.handle.increment(1);
        gauge
    }
}

#[cfg(feature = "metrics")]
impl Drop for Gauge {
    fn drop(&mut self) {
        self.handle.decrement(1);
    }
}

#[derive(Clone, Copy)]
pub(super) enum Operation {
    Claim,
    Renew,
    Complete,
    Release,
}

impl Operation {
    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Claim => "claim",
            Self::Renew => "renew",
            Self::Complete => "complete",
            Self::Release => "release",
        }
    }
}

/// Makes one store call, timed and bounded.
pub(super) async fn store_call<T>(
    operation: Operation,
    timeout: Duration,
    call: impl Future<Output = Result<T, StoreError>>,
) -> Result<T, StoreError> {
    #[cfg(feature = "metrics")]
    let started = std::time::Instant::now();
    let result = within(timeout, call).await;
    #[cfg(feature = "metrics")]
    {
        use crate::store::StoreErrorKind::{Full, Unavailable, Unreadable};

        let operation = operation.as_str();
        metrics::histogram!(STORE_DURATION, "operation" => operation).record(started.elapsed());
        if let Err(error) = &result {
            let kind = match error.kind() {
                Unavailable => "unavailable",
                Full => "full",
                Unreadable => "unreadable",
            };
            metrics::counter!(STORE_ERRORS, "operation" => operation, "kind" => kind).increment(1);
        }
    }
    result
}
