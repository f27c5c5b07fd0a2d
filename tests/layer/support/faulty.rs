use std::{collections::HashMap, sync::Arc, time::Duration};

use bytes::Bytes;
use parking_lot::Mutex;
use tower_idempotency::{
    IdempotencyLayer, MemoryStore, Scope, Store,
    store::{
        Abilities, Cursor, Row, Rows, Scan, StorageKey, StoreError, Version, Write, Written,
        async_trait,
    },
};

use super::Operation;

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
    /// Is sent twice, and gives the second answer. The fault ends with that.
    Resend,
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

/// One process's link to a memory store. A read counts as a claim, which alone needs one here.
#[derive(Clone, Debug, Default)]
pub(crate) struct FaultyStore {
    pub(crate) memory: MemoryStore,
    max_row_bytes: Option<usize>,
    faults: Arc<Mutex<HashMap<Operation, Fault>>>,
    calls: Arc<Mutex<Vec<Operation>>>,
    last_claim: Arc<Mutex<Option<Sent>>>,
    connection: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Clone, Debug)]
struct Sent(StorageKey, Option<Version>, Write);

impl Sent {
    async fn deliver(self, store: MemoryStore) -> Result<Written, StoreError> {
        store.write(&self.0, self.1, &self.2).await
    }
}

impl FaultyStore {
    /// It only says so, and takes a row of any size.
    pub(crate) fn with_max_row_bytes(mut self, bytes: usize) -> Self {
        self.max_row_bytes = Some(bytes);
        self
    }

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

    pub(crate) fn set_for_all(&self, fault: Fault) {
        use Operation::*;
        for operation in [Claim, Renew, Complete, Release, Step, Suspend] {
            self.set(operation, fault);
        }
    }

    pub(crate) fn cut_off(&self) {
        self.set_for_all(Fault::Fail);
    }

    pub(crate) fn heal(&self) {
        self.faults.lock().clear();
    }

    pub(crate) fn calls(&self) -> Vec<Operation> {
        self.calls.lock().clone()
    }

    pub(crate) fn count(&self, operation: Operation) -> usize {
        let calls = self.calls.lock();
        calls.iter().filter(|call| **call == operation).count()
    }

    /// Delivers a copy of the latest claim, as a driver that resent it would.
    pub(crate) async fn deliver_claim_again(&self) {
        let claim = self.last_claim.lock().clone().unwrap();
        claim.deliver(self.memory.clone()).await.unwrap();
    }

    /// `key` is the client's.
    async fn call<T: Send + 'static, F>(
        &self,
        operation: Operation,
        key: &str,
        send: impl Fn(MemoryStore) -> F,
    ) -> Result<T, StoreError>
    where
        F: Future<Output = Result<T, StoreError>> + Send + 'static,
    {
        self.calls.lock().push(operation);
        let call = send(self.memory.clone());
        let fault = self.faults.lock().get(&operation).copied();
        match fault {
            None => return call.await,
            Some(Fault::Fail) => {}
            Some(Fault::StallFor(shard)) if !key.starts_with(shard) => return call.await,
            Some(Fault::Stall | Fault::StallFor(_)) => std::future::pending().await,
            Some(Fault::LoseReply) => drop(call.await),
            Some(Fault::Resend) => {
                self.faults.lock().remove(&operation);
                drop(call.await);
                return send(self.memory.clone()).await;
            }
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
    async fn read(&self, key: &StorageKey) -> Result<Option<(Row, Vec<Bytes>)>, StoreError> {
        let key = *key;
        let read = |store: MemoryStore| async move { store.read(&key).await };
        self.call(Operation::Claim, "", read).await
    }

    async fn write(
        &self,
        key: &StorageKey,
        expected: Option<Version>,
        write: &Write,
    ) -> Result<Written, StoreError> {
        let (operation, sent) = (Operation::of(write), Sent(*key, expected, write.clone()));
        if operation == Operation::Claim {
            *self.last_claim.lock() = Some(sent.clone());
        }
        let key = write.caller.as_ref().map_or("", |caller| caller.key());
        (self.call(operation, key, |store| sent.clone().deliver(store))).await
    }

    async fn scan(
        &self,
        scan: Scan,
        after: Option<&Cursor>,
        limit: usize,
    ) -> Result<Rows, StoreError> {
        self.memory.scan(scan, after, limit).await
    }

    fn abilities(&self) -> Abilities<'_> {
        let mut abilities = self.memory.abilities();
        abilities.max_row_bytes = self.max_row_bytes;
        abilities
    }
}
