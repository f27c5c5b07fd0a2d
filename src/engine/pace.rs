//! Keeps a resumer to a small part of the work in progress, while there are live requests.
//!
//! Whatever is scarce, be it the store, the processor or a handler's own database, requests share it
//! by the time that they spend in progress. So the resumer rests in proportion to each try's time.

use std::{sync::atomic::Ordering::Relaxed, time::Duration};

use tokio::time::Instant;

use super::{activity::Activity, state::Engine};

/// The resumer's part of the requests in progress. It takes up to three times that from a SQL store, where
/// live requests share their statements and a takeover goes alone.
const SHARE: f64 = 0.05;
/// It counts at least so many in progress, so that a quiet service gets through its backlog too.
const LEAST_REQUESTS: usize = 4;
/// A try that takes long is mostly waiting, and keeps little from anyone.
const LONGEST_REST: Duration = Duration::from_secs(1);
/// A key that another instance took first costs one read, and a try about ten calls.
const LONGEST_REST_AFTER_MISS: Duration = Duration::from_millis(100);

/// Watches the live requests beside one try.
pub(crate) struct Pace<'a> {
    activity: &'a Activity,
    began: Instant,
    arrivals: usize,
}

impl Engine {
    pub(crate) fn pace(&self) -> Pace<'_> {
        let activity = &self.shared.activity;
        Pace {
            activity,
            began: Instant::now(),
            arrivals: activity.arrivals.load(Relaxed),
        }
    }
}

impl Pace<'_> {
    /// Ends the try, which had one of so many `places`, and says how long that should stay empty.
    pub(crate) fn rests_until(self, places: usize, was_due: bool) -> Option<Instant> {
        let allowed = self.activity.requests().max(LEAST_REQUESTS) as f64 * SHARE;
        let rest = self.began.elapsed().as_secs_f64() * (places as f64 / allowed - 1.0);
        let has_company = self.activity.arrivals.load(Relaxed) != self.arrivals;
        let longest = if was_due {
            LONGEST_REST
        } else {
            LONGEST_REST_AFTER_MISS
        };
        (has_company && rest > 0.0)
            .then(|| Instant::now() + Duration::from_secs_f64(rest.min(longest.as_secs_f64())))
    }
}
