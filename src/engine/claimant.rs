use std::{pin::pin, sync::Arc};

use tokio::{runtime::Handle, time::Instant};

use super::{
    call::Call,
    keys::{KeySlot, Lease, Schedule, Stage},
    labels::Labels,
    loss::note_refusal,
    queue::Turn,
    renewal::ensure_renewer,
    state::Engine,
};
use crate::{
    record::{Action, Claim, Fingerprints, Origin, Outcome, Route, apply_as_owner},
    store::{ScopedKey, StoreError, error::within},
};

/// Which request a piece of work is for.
pub(crate) struct Identity {
    pub(crate) key: ScopedKey,
    pub(crate) fingerprints: Fingerprints,
    pub(crate) route: Option<Route>,
    pub(crate) origin: Origin,
}

/// One request's dealings with the store, from before its claim until its last write has landed. It
/// keeps one owner token however often it asks.
pub(super) struct Claimant {
    pub(super) claim: Claim,
    pub(super) slot: Arc<KeySlot>,
    pub(super) engine: Arc<Engine>,
    /// Whether no other request in this process was working on the key when this one came.
    pub(super) is_first: bool,
    pub(super) labels: Labels,
}

impl Claimant {
    pub(super) fn new(engine: &Arc<Engine>, identity: Identity, labels: Labels) -> Self {
        let Identity {
            key,
            fingerprints,
            route,
            origin,
        } = identity;
        let (keyring, terms) = (engine.keyring.as_ref(), engine.settings.terms());
        let claim = Claim::new(key, fingerprints, route, origin, keyring, terms);
        let (slot, is_first) = engine.shared.keys.enter(*claim.storage_key());
        Self {
            slot,
            is_first,
            claim,
            labels,
            engine: Arc::clone(engine),
        }
    }

    pub(super) fn send<'a>(
        &'a self,
        turn: Turn<'a>,
        action: &'a Action,
    ) -> impl Future<Output = Result<Outcome, StoreError>> {
        self.send_as(&self.claim, turn, action)
    }

    /// `claim` is its own, on other terms.
    pub(super) async fn send_as(
        &self,
        claim: &Claim,
        turn: Turn<'_>,
        action: &Action,
    ) -> Result<Outcome, StoreError> {
        let (settings, store) = (&self.engine.settings, &*self.engine.shared.store);
        let call = pin!(apply_as_owner(store, claim, action));
        (turn.send(settings.store_timeout, settings.lock_timeout, call)).await
    }

    /// Stops renewing the lease, and tries once to make it lapse now.
    pub(super) async fn end_lease(&self) -> Result<Outcome, StoreError> {
        if let Some(lease) = self.slot.state.lock().lease(self.claim.owner()) {
            (lease.renewal, lease.is_running) = (None, false);
        }
        let suspend = Action::Suspend(Vec::new());
        let outcome = self.try_once(Call::Renew, &suspend).await?;
        if let Outcome::Refused(found) = &outcome {
            note_refusal(&self.slot, &self.claim, found.as_deref(), |_| true);
        }
        Ok(outcome)
    }

    /// Call it before the last write is sent, since that may be why a renewal is refused.
    pub(super) fn end_work(&self, next: Stage) {
        if let Some(lease) = self.slot.state.lock().lease(self.claim.owner()) {
            lease.stage = next;
        }
    }

    /// Waits for a turn for `store_timeout` at most.
    pub(super) async fn try_once(
        &self,
        call: Call,
        action: &Action,
    ) -> Result<Outcome, StoreError> {
        let turn = async { Ok(self.engine.shared.queue.turn(call).await) };
        let turn = within(self.engine.settings.store_timeout, turn).await?;
        self.send(turn, action).await
    }

    /// Has the lease renewed until this is dropped, but not long past `max_run_time`.
    pub(super) fn hold_lease(&self, claim_sent: Instant) {
        let schedule = Schedule {
            runtime: Handle::current().id(),
            lease: self.claim.lease(),
            store_timeout: self.engine.settings.store_timeout,
        };
        self.list_lease(Stage::Working, Some(schedule), claim_sent);
        ensure_renewer(&self.engine.shared, schedule);
    }

    /// For work whose deadline has moved.
    pub(super) fn hold_lease_until(&self, deadline: Instant) {
        if let Some(lease) = self.slot.state.lock().lease(self.claim.owner()) {
            lease.until = deadline + self.engine.settings.store_timeout;
        }
    }

    /// Leaves its lease listed as running, with nobody to renew or settle it. It is for a unit test's
    /// steps.
    pub(super) fn leave_lease_running(self) {
        self.list_lease(Stage::Working, None, Instant::now());
        let slot = Arc::clone(&self.slot);
        let lease = slot.state.lock().leases.pop();
        drop(self);
        let running = |lease| Lease {
            is_running: true,
            ..lease
        };
        slot.state.lock().leases.extend(lease.map(running));
    }

    /// While a claim is listed, this process does not take it for a run that died.
    fn list_lease(&self, stage: Stage, renewal: Option<Schedule>, claim_sent: Instant) {
        let leases = &mut self.slot.state.lock().leases;
        // A key seldom has two, and `push` alone would make room for four.
        leases.reserve_exact(1);
        leases.push(Lease {
            claim: self.claim.clone(),
            stage,
            renewal,
            renewal_queued: None,
            did_renewal_fail: false,
            confirmed: claim_sent,
            is_running: renewal.is_some(),
            until: claim_sent
                + self.engine.settings.max_run_time
                + self.engine.settings.store_timeout,
            loss: None,
            labels: self.labels.clone(),
        });
    }

    /// From now on duplicates ask the store, where a write may have landed unseen. So may a claim
    /// that went unanswered, which is listed until it is released.
    pub(super) fn stop_running(&self, stage: Stage) {
        let was_listed = (self.slot.state.lock().lease(self.claim.owner()))
            .map(|lease| (lease.is_running, lease.stage) = (false, stage));
        if was_listed.is_none() {
            self.list_lease(stage, None, Instant::now());
        }
        self.slot.wake_others();
    }

    /// The claim is settled, so its lease is no longer listed or renewed.
    pub(super) fn drop_lease(&self) {
        let mut state = self.slot.state.lock();
        let is_own = |lease: &mut Lease| lease.claim.owner() == self.claim.owner();
        let had_lease = state.leases.extract_if(.., is_own).count() > 0;
        // The key has changed, so its waiters may ask at once. After a failed claim they may not.
        state.last.take_if(|last| had_lease && last.found.is_ok());
        drop(state);
        if had_lease {
            self.slot.wake_others();
        }
    }
}

impl Drop for Claimant {
    fn drop(&mut self) {
        self.drop_lease();
        self.engine.shared.keys.leave(*self.claim.storage_key());
    }
}
