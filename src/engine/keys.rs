//! What this process knows about the keys that its requests are working on.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{runtime, sync::Notify, time::Instant};

use crate::store::{Claim, StorageKey};

/// Each key with its count of users.
#[derive(Default)]
pub(super) struct Keys(Mutex<BTreeMap<StorageKey, (usize, Arc<Key>)>>);

#[derive(Default)]
pub(super) struct Key {
    pub(super) leases: Mutex<Vec<Lease>>,
    /// Wakes the key's waiters when one of its leases ends.
    pub(super) changed: Notify,
}

/// A claim of this process's that has yet to be settled.
pub(super) struct Lease {
    pub(super) claim: Claim,
    /// `None` for a claim that may have landed unseen, and is being released.
    pub(super) renewal: Option<Schedule>,
    /// A request that nobody polls, or a write that never lands, must not hold its key for ever.
    pub(super) until: Instant,
}

/// Leases with the same schedule are renewed by one task.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Schedule {
    /// A lease must not depend on another runtime, which could stop first.
    pub(super) runtime: runtime::Id,
    pub(super) lease: Duration,
    pub(super) store_timeout: Duration,
}

impl Keys {
    /// Each call must be followed by one of [`leave`](Self::leave).
    pub(super) fn enter(&self, key: StorageKey) -> Arc<Key> {
        let mut keys = self.0.lock();
        let (users, key) = keys.entry(key).or_default();
        *users += 1;
        Arc::clone(key)
    }

    pub(super) fn leave(&self, key: StorageKey) {
        if let Entry::Occupied(mut entry) = self.0.lock().entry(key) {
            entry.get_mut().0 -= 1;
            if entry.get().0 == 0 {
                entry.remove();
            }
        }
    }

    pub(super) fn all(&self) -> Vec<Arc<Key>> {
        let keys = self.0.lock();
        keys.values().map(|(_, key)| Arc::clone(key)).collect()
    }
}

impl Key {
    /// Whether this process has yet to settle a claim on the key.
    pub(super) fn is_unsettled(&self) -> bool {
        let now = Instant::now();
        self.leases.lock().iter().any(|lease| now < lease.until)
    }
}
