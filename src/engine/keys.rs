//! What this process knows about the keys that its requests are working on.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use hashbrown::{HashMap, hash_map::Entry};
use parking_lot::Mutex;
use tokio::{runtime, sync::Notify, time::Instant};

use super::labels::Labels;
use crate::{
    protocol::ErrorCode,
    record::{Claim, Fingerprint, Record},
    store::{Holder, StorageKey},
};

/// What a key holds, or why the store did not say.
pub(super) type Found = Result<Arc<Record>, ErrorCode>;

/// A key has a slot for as long as it has users.
#[derive(Default)]
pub(super) struct Keys(Mutex<HashMap<StorageKey, Arc<KeySlot>>>);

/// What the requests for one key share.
pub(super) struct KeySlot {
    pub(super) state: Mutex<SlotState>,
    /// Wakes the key's other requests when a claim is answered or a lease ends.
    pub(super) changed: Notify,
    /// Changed only under the table's lock.
    users: AtomicUsize,
}

pub(super) struct SlotState {
    pub(super) leases: Vec<Lease>,
    /// Whether a claim is queued or with the store.
    pub(super) is_claim_under_way: bool,
    /// How many claims have been sent, or refused unsent.
    pub(super) claims: u64,
    pub(super) last: Option<LastAnswer>,
}

pub(super) struct LastAnswer {
    /// The claim's place among the key's `claims`.
    pub(super) number: u64,
    pub(super) found: Found,
    /// If the claim asked to take over: its fingerprint, and whether it was resumable.
    pub(super) refused_takeover: Option<(Fingerprint, bool)>,
    pub(super) next_claim: Option<Instant>,
}

/// A claim of this process's that has yet to be settled.
pub(super) struct Lease {
    pub(super) claim: Claim,
    pub(super) stage: Stage,
    /// `None` for a claim that may have landed unseen, and is being released.
    pub(super) renewal: Option<Schedule>,
    /// Since when a renewal has waited for its turn.
    pub(super) renewal_queued: Option<Instant>,
    pub(super) did_renewal_fail: bool,
    /// When the latest claim or renewal that the store confirmed was sent.
    pub(super) confirmed: Instant,
    /// False once the store may know better: the key was lost, or a write may have landed.
    pub(super) is_running: bool,
    /// A request that nobody polls, or a write that never lands, must not hold its key for ever.
    pub(super) until: Instant,
    /// The gravest that has been reported.
    pub(super) loss: Option<Loss>,
    pub(super) labels: Labels,
}

/// How an attempt lost its key.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Loss {
    Taken,
    Gone,
}

/// What an unsettled claim is waiting for.
#[derive(Clone, Copy)]
pub(super) enum Stage {
    Working,
    Completing,
    Releasing,
}

/// Leases with the same schedule are renewed together.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Schedule {
    /// A lease must not depend on another runtime, which could stop first.
    pub(super) runtime: runtime::Id,
    pub(super) lease: Duration,
    pub(super) store_timeout: Duration,
}

impl Keys {
    /// The key's slot, and whether it is new. A new one starts with the caller's claim under way, as
    /// number 1. Each call must be followed by one of [`leave`](Self::leave).
    pub(super) fn enter(&self, key: StorageKey) -> (Arc<KeySlot>, bool) {
        let mut keys = self.0.lock();
        let slot = keys.entry(key).or_insert_with(|| {
            let state = Mutex::new(SlotState {
                leases: Vec::new(),
                is_claim_under_way: true,
                claims: 1,
                last: None,
            });
            let (changed, users) = (Notify::new(), AtomicUsize::new(0));
            Arc::new(KeySlot {
                state,
                changed,
                users,
            })
        });
        (Arc::clone(slot), slot.users.fetch_add(1, SeqCst) == 0)
    }

    pub(super) fn leave(&self, key: StorageKey) {
        if let Entry::Occupied(entry) = self.0.lock().entry(key)
            && entry.get().users.fetch_sub(1, SeqCst) == 1
        {
            entry.remove();
        }
    }

    pub(super) fn all(&self) -> Vec<Arc<KeySlot>> {
        self.0.lock().values().cloned().collect()
    }
}

impl KeySlot {
    /// The requests and writes that are working on the key, and any pause after a claim.
    pub(super) fn users(&self) -> usize {
        self.users.load(SeqCst)
    }

    /// Call it after changing the state: a request that comes later sees the change for itself.
    pub(super) fn wake_others(&self) {
        if self.users() > 1 {
            self.changed.notify_waiters();
        }
    }
}

impl Lease {
    /// The earliest time at which the store could call it lapsed.
    pub(super) fn lapses(&self) -> Instant {
        self.confirmed + self.claim.lease()
    }
}

impl SlotState {
    pub(super) fn lease(&mut self, owner: Holder) -> Option<&mut Lease> {
        (self.leases.iter_mut()).find(|lease| lease.claim.owner() == owner)
    }

    /// Whether this process has yet to settle a claim on the key.
    pub(super) fn is_unsettled(&self) -> bool {
        self.leases.iter().any(|lease| Instant::now() < lease.until)
    }

    /// An attempt of this process's whose work is running, or has a response yet to store.
    pub(super) fn started_here(&self) -> Option<&Claim> {
        let has_started = |lease: &&Lease| {
            !matches!(lease.stage, Stage::Releasing) && Instant::now() < lease.until
        };
        Some(&self.leases.iter().find(has_started)?.claim)
    }

    /// The key's owner, if that runs here under a lease that cannot have lapsed.
    pub(super) fn running_here(&self) -> Option<&Claim> {
        let ends = |lease: &Lease| lease.until.min(lease.lapses());
        let is_certain = |lease: &&Lease| lease.is_running && Instant::now() < ends(lease);
        Some(&self.leases.iter().find(is_certain)?.claim)
    }

    /// Whether anything has happened to the key since a request saw the answer numbered `seen`.
    pub(super) fn has_news(&self, seen: u64) -> bool {
        self.running_here().is_none() && self.last.as_ref().is_none_or(|last| last.number > seen)
    }
}
