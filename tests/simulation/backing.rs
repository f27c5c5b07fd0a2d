//! The one store behind the network, and the transactions that its database would run.

use tower_idempotency::{
    MemoryStore,
    store::{
        Claim, ClaimOutcome, Ownership, Record, StepEntry, Store, StoreAdmin, StoreError,
        async_trait,
    },
};

use crate::{flawed::FlawedStore, plan::ms};

#[async_trait]
pub(crate) trait Backing: Store {
    /// The steps that the claim's key has.
    async fn steps_of(&self, claim: &Claim) -> Vec<StepEntry>;

    async fn step(&self, claim: &Claim, name: &[u8]) -> Option<StepEntry> {
        let mut steps = self.steps_of(claim).await.into_iter();
        steps.find(|step| step.name == name)
    }

    /// Unlike `record_step`, it refuses a name that the record has.
    async fn commit_step(&self, claim: &Claim, step: StepEntry) -> Result<Ownership, StoreError> {
        match self.step(claim, &step.name).await {
            Some(_) => Ok(Ownership::Lost),
            None => self.record_step(claim, step).await,
        }
    }

    /// Makes the claim's lease lapse, or else finds the record that has replaced it.
    async fn abandon(&self, claim: &Claim) -> Result<Option<Record>, StoreError> {
        if self.renew(&claim.clone().with_lease(ms(0))).await? == Ownership::Held {
            return Ok(None);
        }
        let look = Claim::new(claim.key().clone(), *claim.fingerprint(), ms(0), ms(0));
        Ok(match self.claim(&look).await? {
            ClaimOutcome::Held(record) => Some(record),
            _ => None,
        })
    }
}

#[async_trait]
impl Backing for MemoryStore {
    async fn steps_of(&self, claim: &Claim) -> Vec<StepEntry> {
        let entry = self.get(claim.storage_key()).await.unwrap();
        entry.and_then(|entry| entry.steps).unwrap_or_default()
    }
}

#[async_trait]
impl Backing for FlawedStore {
    async fn steps_of(&self, claim: &Claim) -> Vec<StepEntry> {
        self.steps(claim)
    }
}
