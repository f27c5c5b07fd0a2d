use std::{collections::HashMap, sync::Arc, time::Duration};

use bytes::Bytes;
use parking_lot::Mutex;
use tower_idempotency::{
    IdempotencyLayer, MemoryStore, Scope, Store,
    store::{Claim, ClaimOutcome, Ownership, Record, StepEntry, StoreError, async_trait},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Operation {
    Claim,
    Renew,
    Complete,
    Release,
    Step,
    Suspend,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Fault {
    /// Fails with no effect.
    Fail,
    /// Never answers, and has no effect.
    Stall,
    /// The same, for the keys that start with this, as when one shard hangs.
    StallFor(&'static str),
    /// Takes effect, then fails.
    LoseReply,
    /// Takes effect after this long, whether or not the caller still waits.
    Delay(Duration),
    /// Takes effect at once, and answers after this long.
    SlowReply(Duration),
    /// Waits for the one connection, and takes effect only if its caller lets it run this long.
    Queue(Duration),
}

impl Fault {
    pub(crate) const ALL: [Self; 3] = [Self::Fail, Self::Stall, Self::LoseReply];
}

/// One process's link to a memory store.
#[derive(Clone, Default)]
pub(crate) struct FaultyStore {
    pub(crate) memory: MemoryStore,
    faults: Arc<Mutex<HashMap<Operation, Fault>>>,
    calls: Arc<Mutex<Vec<Operation>>>,
    last_claim: Arc<Mutex<Option<Claim>>>,
    connection: Arc<tokio::sync::Mutex<()>>,
}

impl FaultyStore {
    pub(crate) fn layer(&self) -> IdempotencyLayer {
        IdempotencyLayer::new(self.clone(), Scope::global())
    }

    /// A layer in another process, whose link to the store is sound.
    pub(crate) fn other_process(&self) -> IdempotencyLayer {
        IdempotencyLayer::new(self.memory.clone(), Scope::global())
    }

    /// The same store, with faults and calls of its own.
    pub(crate) fn another_link(&self) -> Self {
        let memory = self.memory.clone();
        Self {
            memory,
            ..Self::default()
        }
    }

    pub(crate) fn set(&self, operation: Operation, fault: Fault) {
        self.faults.lock().insert(operation, fault);
    }

    pub(crate) fn cut_off(&self) {
        use Operation::*;
        for operation in [Claim, Renew, Complete, Release, Step, Suspend] {
            self.set(operation, Fault::Fail);
        }
    }

    pub(crate) fn heal(&self) {
        self.faults.lock().clear();
    }

    pub(crate) fn calls(&self) -> Vec<Operation> {
        self.calls.lock().clone()
    }

    /// Delivers a copy of the latest claim, as a driver that resent it would.
    pub(crate) async fn deliver_claim_again(&self) {
        let claim = self.last_claim.lock().clone().unwrap();
        self.memory.claim(&claim).await.unwrap();
    }

    async fn call<T: Send + 'static, F>(
        &self,
        operation: Operation,
        claim: &Claim,
        call: impl FnOnce(MemoryStore, Claim) -> F,
    ) -> Result<T, StoreError>
    where
        F: Future<Output = Result<T, StoreError>> + Send + 'static,
    {
        self.calls.lock().push(operation);
        let call = call(self.memory.clone(), claim.clone());
        let fault = self.faults.lock().get(&operation).copied();
        match fault {
            None => return call.await,
            Some(Fault::Fail) => {}
            Some(Fault::StallFor(shard)) if !claim.key().key().starts_with(shard) => {
                return call.await;
            }
            Some(Fault::Stall | Fault::StallFor(_)) => std::future::pending().await,
            Some(Fault::LoseReply) => drop(call.await),
            Some(Fault::SlowReply(delay)) => {
                let reply = call.await;
                tokio::time::sleep(delay).await;
                return reply;
            }
            Some(Fault::Queue(work)) => {
                let _connection = self.connection.lock().await;
                tokio::time::sleep(work).await;
                return call.await;
            }
            Some(Fault::Delay(delay)) => {
                let late = tokio::spawn(async move {
                    tokio::time::sleep(delay).await;
                    call.await
                });
                return late.await.unwrap();
            }
        }
        Err(StoreError::unavailable("secret-host is down"))
    }
}

#[async_trait]
impl Store for FaultyStore {
    async fn claim(&self, claim: &Claim) -> Result<ClaimOutcome, StoreError> {
        *self.last_claim.lock() = Some(claim.clone());
        let call = async |store: MemoryStore, claim| store.claim(&claim).await;
        self.call(Operation::Claim, claim, call).await
    }

    async fn renew(&self, claim: &Claim) -> Result<Ownership, StoreError> {
        let call = async |store: MemoryStore, claim| store.renew(&claim).await;
        self.call(Operation::Renew, claim, call).await
    }

    async fn complete(&self, claim: &Claim, response: Bytes) -> Result<Ownership, StoreError> {
        let call = async move |store: MemoryStore, claim| store.complete(&claim, response).await;
        self.call(Operation::Complete, claim, call).await
    }

    async fn release(&self, claim: &Claim) -> Result<(), StoreError> {
        let call = async |store: MemoryStore, claim| store.release(&claim).await;
        self.call(Operation::Release, claim, call).await
    }

    fn keeps_steps(&self) -> bool {
        self.memory.keeps_steps()
    }

    async fn record_step(&self, claim: &Claim, step: StepEntry) -> Result<Ownership, StoreError> {
        let call = async move |store: MemoryStore, claim| store.record_step(&claim, step).await;
        self.call(Operation::Step, claim, call).await
    }

    async fn suspend(&self, claim: &Claim) -> Result<Option<Record>, StoreError> {
        let call = async |store: MemoryStore, claim| store.suspend(&claim).await;
        self.call(Operation::Suspend, claim, call).await
    }
}
