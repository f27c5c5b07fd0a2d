//! A process's end of the network: store calls as messages.

use std::{
    future::pending,
    sync::{Arc, mpsc},
};

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tower_idempotency::store::{
    Bytes, Claim, ClaimOutcome, Ownership, Record, StepEntry, Store, StoreError, async_trait,
};

use crate::{
    checkout::shop::Order,
    history::{Life, Log},
};

#[derive(Clone)]
pub(crate) enum Operation {
    Claim,
    Renew,
    Complete(Bytes),
    Release,
    Stage(Bytes),
    /// With the run whose writes it commits.
    Commit(Bytes, usize),
    Abandon,
    RecordStep(StepEntry),
    Suspend,
    /// A step's transaction, with the order that it writes.
    CommitStep(StepEntry, Order),
    ReadStep(Bytes),
}

#[derive(Debug)]
pub(crate) enum Outcome {
    Claimed(ClaimOutcome),
    Written(Ownership),
    Released,
    Abandoned(Option<Record>),
    Suspended(Option<Record>),
    StepRead(Option<StepEntry>),
    Failed,
}

#[derive(Clone)]
pub(crate) struct Message {
    pub(crate) life: Life,
    pub(crate) claim: Claim,
    pub(crate) operation: Operation,
}

pub(crate) type Caller = oneshot::Sender<Outcome>;

/// What a process uses as its store.
#[derive(Clone)]
pub(crate) struct Link {
    pub(crate) log: Log,
    pub(crate) life: Life,
    pub(crate) outbox: mpsc::Sender<(Message, Caller)>,
    /// What each parameter of a step's statement stands for.
    pub(crate) statements: Arc<Mutex<Vec<(Claim, StepEntry)>>>,
}

impl Link {
    pub(crate) async fn send(
        &self,
        claim: &Claim,
        operation: Operation,
    ) -> Result<Outcome, StoreError> {
        let (caller, reply) = oneshot::channel();
        let (life, claim) = (self.life, claim.clone());
        self.outbox
            .send((
                Message {
                    life,
                    claim,
                    operation,
                },
                caller,
            ))
            .unwrap();
        match reply.await {
            Ok(Outcome::Failed) => Err(StoreError::unavailable("a simulated fault")),
            Ok(outcome) => Ok(outcome),
            Err(_lost) => pending().await,
        }
    }

    pub(crate) async fn write(
        &self,
        claim: &Claim,
        operation: Operation,
    ) -> Result<Ownership, StoreError> {
        match self.send(claim, operation).await? {
            Outcome::Written(ownership) => Ok(ownership),
            other => unreachable!("{other:?}"),
        }
    }
}

#[async_trait]
impl Store for Link {
    async fn claim(&self, claim: &Claim) -> Result<ClaimOutcome, StoreError> {
        let owner = claim.owner();
        *self.log.lock().unrefused_claims.entry(owner).or_default() += 1;
        match self.send(claim, Operation::Claim).await? {
            Outcome::Claimed(outcome) => {
                let mut history = self.log.lock();
                match outcome {
                    ClaimOutcome::Acquired { .. } => history.latest_owner = Some(owner),
                    ClaimOutcome::Held(_) => {
                        *history.unrefused_claims.get_mut(&owner).unwrap() -= 1
                    }
                    _ => {}
                }
                Ok(outcome)
            }
            other => unreachable!("{other:?}"),
        }
    }

    async fn renew(&self, claim: &Claim) -> Result<Ownership, StoreError> {
        self.write(claim, Operation::Renew).await
    }

    async fn complete(&self, claim: &Claim, response: Bytes) -> Result<Ownership, StoreError> {
        self.write(claim, Operation::Complete(response)).await
    }

    async fn release(&self, claim: &Claim) -> Result<(), StoreError> {
        self.log.lock().releases_sent.insert(claim.owner());
        self.send(claim, Operation::Release).await.map(drop)
    }

    fn keeps_steps(&self) -> bool {
        true
    }

    async fn record_step(&self, claim: &Claim, step: StepEntry) -> Result<Ownership, StoreError> {
        self.write(claim, Operation::RecordStep(step)).await
    }

    async fn suspend(&self, claim: &Claim) -> Result<Option<Record>, StoreError> {
        match self.send(claim, Operation::Suspend).await? {
            Outcome::Suspended(record) => Ok(record),
            other => unreachable!("{other:?}"),
        }
    }

    #[cfg(all(feature = "postgres", feature = "testkit"))]
    fn transactions(&self) -> Option<tower_idempotency::store::Transactions> {
        use tower_idempotency::store::transaction::{made_by, with_steps};
        let link = self.clone();
        let prepare = move |options| crate::transaction::Transaction::new(link.clone(), options);
        Some(with_steps(made_by(prepare), Arc::new(self.clone())))
    }
}
