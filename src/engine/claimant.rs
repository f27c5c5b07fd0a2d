use std::sync::Arc;

use tokio::{runtime::Handle, time::Instant};

use super::{
    keys::{Key, Lease, Schedule},
    metrics::{Operation, store_call},
    renewal::ensure_renewer,
    state::{Engine, Settings, Shared},
};
use crate::store::{Claim, Fingerprint, ScopedKey, StoreError};

/// One request's dealings with the store, from before its claim until its last write has landed. It
/// keeps one owner token however often it asks.
pub(super) struct Claimant {
    pub(super) claim: Claim,
    pub(super) key: Arc<Key>,
    pub(super) settings: Settings,
    pub(super) shared: Arc<Shared>,
}

impl Claimant {
    pub(super) fn new(engine: &Engine, key: ScopedKey, fingerprint: Fingerprint) -> Self {
        let settings = engine.settings;
        let claim = Claim::new(key, fingerprint, settings.lock_timeout, settings.ttl)
            .with_on_abandoned(settings.on_abandoned);
        Self {
            key: engine.shared.keys.enter(*claim.storage_key()),
            claim,
            settings,
            shared: Arc::clone(&engine.shared),
        }
    }

    pub(super) async fn call<T>(
        &self,
        operation: Operation,
        call: impl Future<Output = Result<T, StoreError>>,
    ) -> Result<T, StoreError> {
        store_call(operation, self.settings.store_timeout, call).await
    }

    /// Has the lease renewed until it is ended, but not long past `max_run_time`.
    pub(super) fn hold_lease(&self, now: Instant) {
        let schedule = Schedule {
            runtime: Handle::current().id(),
            lease: self.claim.lease(),
            store_timeout: self.settings.store_timeout,
        };
        self.list_lease(Some(schedule), now);
        ensure_renewer(&self.shared, schedule);
    }

    /// While a claim is listed, this process does not take it for a run that died.
    pub(super) fn list_lease(&self, renewal: Option<Schedule>, now: Instant) {
        self.key.leases.lock().push(Lease {
            claim: self.claim.clone(),
            renewal,
            until: now + self.settings.max_run_time + self.settings.store_timeout,
        });
    }

    /// Returns whether there was one.
    pub(super) fn end_lease(&self) -> bool {
        let mut leases = self.key.leases.lock();
        let own = leases
            .iter()
            .position(|it| it.claim.owner() == self.claim.owner());
        own.map(|index| leases.remove(index)).is_some()
    }
}

impl Drop for Claimant {
    fn drop(&mut self) {
        if self.end_lease() {
            self.key.changed.notify_waiters();
        }
        self.shared.keys.leave(*self.claim.storage_key());
    }
}
