use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;

use super::{
    activity::{Activity, Admission, InFlight},
    keys::{Keys, Schedule},
    metrics,
    queue::Queue,
};
use crate::store::{OnAbandoned, Store, Transactions, transaction::Isolation};

/// One route's settings, and the state that it shares with the layer's other clones.
#[derive(Clone)]
pub(crate) struct Engine {
    pub(crate) settings: Settings,
    pub(super) in_flight: Arc<InFlight>,
    pub(super) shared: Arc<Shared>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub(crate) ttl: Duration,
    pub(crate) lock_timeout: Duration,
    pub(crate) wait_for: Duration,
    pub(crate) max_run_time: Duration,
    pub(crate) store_timeout: Duration,
    pub(crate) on_abandoned: OnAbandoned,
    pub(crate) run_unprotected: bool,
    /// Whether the work has steps. It overrides the two settings above.
    pub(crate) is_resumable: bool,
    /// The limit for a response's body, and for the results of all steps together.
    pub(crate) max_stored_bytes: usize,
    /// Whether each piece of work gets a transaction, and at which level.
    pub(crate) transaction: Option<Isolation>,
}

impl Settings {
    pub(super) fn runs_unprotected(&self) -> bool {
        self.run_unprotected && !self.is_resumable
    }
}

pub(super) struct Shared {
    pub(super) store: Box<dyn Store>,
    pub(super) transactions: Option<Transactions>,
    pub(super) activity: Activity,
    pub(super) keys: Keys,
    /// The schedules that a task is renewing leases on.
    pub(super) renewers: Mutex<Vec<Schedule>>,
    pub(super) queue: Queue,
}

impl Engine {
    pub(crate) fn new(store: impl Store) -> Self {
        metrics::describe();
        Self {
            settings: Settings {
                ttl: Duration::from_hours(24),
                lock_timeout: Duration::from_secs(30),
                wait_for: Duration::ZERO,
                max_run_time: Duration::from_mins(15),
                store_timeout: Duration::from_secs(5),
                on_abandoned: OnAbandoned::Refuse,
                run_unprotected: false,
                is_resumable: false,
                max_stored_bytes: 1 << 20,
                transaction: None,
            },
            in_flight: Arc::new(InFlight::new(10_000)),
            shared: Arc::new(Shared {
                transactions: store.transactions(),
                store: Box::new(store),
                activity: Activity::default(),
                keys: Keys::default(),
                renewers: Mutex::default(),
                queue: Queue::new(),
            }),
        }
    }

    /// Starts a count of its own, so that other routes' requests do not use up this one's limit.
    pub(crate) fn limit_in_flight(&mut self, max: usize) {
        self.in_flight = Arc::new(InFlight::new(max));
    }

    #[cfg_attr(not(feature = "postgres"), allow(dead_code))]
    pub(crate) fn has_transactions(&self) -> bool {
        self.shared.transactions.is_some()
    }

    pub(crate) fn has_steps(&self) -> bool {
        self.shared.store.keeps_steps()
    }

    /// `None` at `max_in_flight`, and once the engine is draining.
    pub(super) fn admit(&self) -> Option<Admission<'_>> {
        self.shared.activity.admit(&self.in_flight)
    }

    pub(crate) async fn drain(&self) {
        self.shared.activity.drain().await;
    }
}
