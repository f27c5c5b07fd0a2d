use std::sync::Arc;

use parking_lot::Mutex;

use super::{
    activity::{Activity, Admission, InFlight, PerCaller},
    keys::{Keys, Schedule},
    labels::{LabelSets, Labels},
    metrics,
    queue::Queue,
    settings::Settings,
};
use crate::store::{ScopedKey, Store, Transactions, contract::NEEDS_STEPS, keyring::Keyring};

/// One route's settings, and the state that it shares with the layer's other clones.
#[derive(Clone)]
pub(crate) struct Engine {
    pub(crate) settings: Settings,
    pub(crate) keyring: Option<Keyring>,
    pub(super) in_flight: Arc<InFlight>,
    per_caller: Option<Arc<PerCaller>>,
    pub(super) shared: Arc<Shared>,
}

pub(super) struct Shared {
    pub(super) store: Box<dyn Store>,
    pub(super) transactions: Option<Transactions>,
    pub(super) activity: Activity,
    pub(super) keys: Keys,
    /// The schedules that a task is renewing leases on.
    pub(super) renewers: Mutex<Vec<Schedule>>,
    pub(super) queue: Queue,
    label_sets: LabelSets,
}

impl Engine {
    pub(crate) fn new(store: impl Store) -> Self {
        metrics::describe();
        Self {
            settings: Settings::default(),
            keyring: None,
            in_flight: Arc::new(InFlight::new(10_000)),
            per_caller: None,
            shared: Arc::new(Shared {
                transactions: store.transactions(),
                store: Box::new(store),
                activity: Activity::default(),
                keys: Keys::default(),
                renewers: Mutex::default(),
                queue: Queue::new(),
                label_sets: LabelSets::default(),
            }),
        }
    }

    /// Starts a count of its own, so that other routes' requests do not use up this one's limit.
    pub(crate) fn limit_in_flight(&mut self, max: usize) {
        self.in_flight = Arc::new(InFlight::new(max));
    }

    pub(crate) fn limit_in_flight_per_caller(&mut self, max: usize) {
        self.per_caller = Some(Arc::new(PerCaller::new(max)));
    }

    #[cfg_attr(not(feature = "postgres-base"), allow(dead_code))]
    pub(crate) fn has_transactions(&self) -> bool {
        self.shared.transactions.is_some()
    }

    /// # Panics
    ///
    /// If the store keeps no steps.
    #[track_caller]
    pub(crate) fn make_resumable(&mut self) {
        assert!(self.shared.store.keeps_steps(), "{NEEDS_STEPS}");
        self.settings.is_resumable = true;
    }

    /// `route` is the pattern that the request matched.
    pub(crate) fn labels(&self, namespace: &str, route: Option<&str>) -> Labels {
        let (labels, are_new) =
            (self.shared.label_sets).get(self.settings.labelling, namespace, route);
        if are_new {
            metrics::start_at_zero(&labels);
        }
        labels
    }

    /// Starts a namespace's metrics before its first request. Only a request can tell its route.
    pub(crate) fn announce(&self, namespace: &str) {
        if !self.settings.labelling.by_route {
            self.labels(namespace, None);
        }
    }

    /// `None` at the caller's share, at `max_in_flight`, and once the engine is draining.
    pub(super) fn admit(&self, key: &ScopedKey) -> Option<Admission<'_>> {
        let share = match &self.per_caller {
            Some(per_caller) => Some(per_caller.admit(key)?),
            None => None,
        };
        self.shared.activity.admit(&self.in_flight, share)
    }
}
