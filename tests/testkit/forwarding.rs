//! A wrapper that also forwards steps and resolves, correctly but for one chosen flaw.

use std::{collections::HashMap, sync::Mutex, time::Duration};

use tokio::task::yield_now;
use tower_idempotency::store::{
    Bytes, Claim, ClaimOutcome, Cursor, Entry, Filter, Forget, KeyState, Ownership, Page, Record,
    StepEntry, StorageKey, Store, StoreAdmin, StoreError, async_trait,
};

use crate::wrappers::Wrapped;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum OperatorFlaw {
    GetLeavesOutSteps,
    ListLeavesOutSteps,
    EveryEntryIsResumable,
    ForgetKeepsSteps,
    ResolveDoesNothing,
    ResolveIgnoresState,
    ResolveIgnoresFingerprint,
    ResolveIgnoresAttempt,
    ResolveIgnoresClaimTime,
    ResolveIgnoresSteps,
    ResolveCreatesRecord,
    ResolveLeavesOwner,
    ResolveNotAtomic,
    ResolveDropsSteps,
    ResolveHasItsOwnTtl,
}

#[derive(Default)]
pub(crate) struct Forwarding {
    inner: Wrapped,
    flaw: Option<OperatorFlaw>,
    /// The steps of forgotten records, under [`OperatorFlaw::ForgetKeepsSteps`].
    leftovers: Mutex<HashMap<StorageKey, Vec<StepEntry>>>,
}

impl Forwarding {
    pub(crate) fn flawed(flaw: OperatorFlaw) -> Self {
        let flaw = Some(flaw);
        Self {
            flaw,
            ..Self::default()
        }
    }

    pub(crate) fn stalling(seed: u64) -> Self {
        let inner = Wrapped::stalling(seed);
        Self {
            inner,
            ..Self::default()
        }
    }

    fn has(&self, flaw: OperatorFlaw) -> bool {
        self.flaw == Some(flaw)
    }

    /// Puts a new completed record, which lasts an hour, in place of whatever the key holds.
    async fn overwrite(&self, seen: &Entry, response: Bytes) -> Result<bool, StoreError> {
        let (store, hour) = (&self.inner.store, Duration::from_hours(1));
        let claim = Claim::new(seen.key.clone(), *seen.record.fingerprint(), hour, hour);
        store.forget(claim.storage_key(), Forget::Always).await?;
        Ok(store.complete(&claim, response).await? == Ownership::Held)
    }
}

#[async_trait]
impl Store for Forwarding {
    async fn claim(&self, claim: &Claim) -> Result<ClaimOutcome, StoreError> {
        let mut outcome = self.inner.claim(claim).await?;
        if let ClaimOutcome::Acquired {
            steps: Some(steps), ..
        } = &mut outcome
        {
            let leftovers = self.leftovers.lock().unwrap().remove(claim.storage_key());
            steps.extend(leftovers.unwrap_or_default());
        }
        Ok(outcome)
    }

    async fn renew(&self, claim: &Claim) -> Result<Ownership, StoreError> {
        self.inner.renew(claim).await
    }

    async fn complete(&self, claim: &Claim, response: Bytes) -> Result<Ownership, StoreError> {
        let ownership = self.inner.complete(claim, response).await?;
        Ok(match self.flaw {
            Some(OperatorFlaw::ResolveLeavesOwner) => Ownership::Held,
            _ => ownership,
        })
    }

    async fn release(&self, claim: &Claim) -> Result<(), StoreError> {
        self.inner.release(claim).await
    }

    fn keeps_steps(&self) -> bool {
        self.inner.store.keeps_steps()
    }

    async fn record_step(&self, claim: &Claim, step: StepEntry) -> Result<Ownership, StoreError> {
        let record = self.inner.store.record_step(claim, step);
        self.inner.round_trip(record).await
    }

    async fn suspend(&self, claim: &Claim) -> Result<Option<Record>, StoreError> {
        self.inner.round_trip(self.inner.store.suspend(claim)).await
    }
}

#[async_trait]
impl StoreAdmin for Forwarding {
    async fn list(&self, filter: &Filter, cursor: Option<&Cursor>) -> Result<Page, StoreError> {
        let mut page = self.inner.list(filter, cursor).await?;
        if self.has(OperatorFlaw::ListLeavesOutSteps) {
            let steps = page.entries.iter_mut().flat_map(|entry| &mut entry.steps);
            steps.for_each(Vec::clear);
        }
        Ok(page)
    }

    async fn get(&self, key: &StorageKey) -> Result<Option<Entry>, StoreError> {
        let mut found = self.inner.get(key).await?;
        match (&mut found, self.flaw) {
            (Some(entry), Some(OperatorFlaw::GetLeavesOutSteps)) => entry.steps = None,
            (Some(entry), Some(OperatorFlaw::EveryEntryIsResumable)) => {
                entry.steps.get_or_insert_default();
            }
            _ => {}
        }
        Ok(found)
    }

    async fn forget(&self, key: &StorageKey, when: Forget) -> Result<bool, StoreError> {
        if self.has(OperatorFlaw::ForgetKeepsSteps)
            && let Some(steps) = self.get(key).await?.and_then(|entry| entry.steps)
        {
            self.leftovers.lock().unwrap().insert(*key, steps);
        }
        self.inner.forget(key, when).await
    }

    async fn complete_abandoned(&self, seen: &Entry, response: Bytes) -> Result<bool, StoreError> {
        use OperatorFlaw::*;
        let (store, mut seen) = (&self.inner.store, seen.clone());
        let found = store.get(&seen.key.storage_key()).await?;
        let is_abandoned = |now: &Entry| now.record.state() == KeyState::Abandoned;
        match (self.flaw, found) {
            (Some(ResolveDoesNothing), _) => return Ok(true),
            (Some(ResolveIgnoresState), Some(_)) | (Some(ResolveCreatesRecord), None) => {
                return self.overwrite(&seen, response).await;
            }
            (Some(ResolveDropsSteps | ResolveHasItsOwnTtl), Some(now)) if is_abandoned(&now) => {
                return self.overwrite(&seen, response).await;
            }
            (Some(ResolveNotAtomic), Some(now)) if is_abandoned(&now) => {
                yield_now().await;
                return self.overwrite(&seen, response).await;
            }
            (Some(ResolveIgnoresFingerprint), Some(now)) => {
                seen.record = Record::abandoned(*now.record.fingerprint(), seen.record.attempt());
            }
            (Some(ResolveIgnoresAttempt), Some(now)) => {
                seen.record = Record::abandoned(*seen.record.fingerprint(), now.record.attempt());
            }
            (Some(ResolveIgnoresClaimTime), Some(now)) => seen.claimed_at = now.claimed_at,
            (Some(ResolveIgnoresSteps), Some(now)) => seen.steps = now.steps,
            _ => {}
        }
        let resolve = store.complete_abandoned(&seen, response);
        self.inner.round_trip(resolve).await
    }
}
