//! A process's end of the network: store calls as messages.

use std::{
    fmt,
    future::pending,
    sync::{Arc, mpsc},
    time::SystemTime,
};

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tower_idempotency::store::{
    Abilities, Bytes, Cursor, EntryId, FencedEntry, Holder, Row, Rows, Scan, StorageKey, Store,
    StoreError, Version, Write, Written, async_trait,
};

use crate::{
    checkout::shop::Order,
    history::{Life, Log},
};

#[derive(Clone)]
pub(crate) enum Call {
    Read,
    Write(Option<Version>, Write),
    /// The fence's statement, in the transaction of the entry's holder.
    Stage(FencedEntry),
    Commit(FencedEntry, Effect),
    RollBack(Holder),
    ReadEntry(EntryId),
}

/// What a transaction writes beside its entry.
#[derive(Clone, Copy)]
pub(crate) enum Effect {
    /// The writes of the run that holds the key.
    OfRun,
    Order(Order),
}

#[derive(Debug)]
pub(crate) enum Outcome {
    Read(Option<(Row, Vec<Bytes>)>),
    Written(Written),
    /// A claim was written. This is its place among the history's acquisitions.
    Acquired(usize),
    Staged,
    FencedOut,
    Committed,
    RolledBack,
    Entry(Option<Bytes>),
    /// It certainly did nothing.
    Refused,
    Failed,
}

#[derive(Clone)]
pub(crate) struct Message {
    pub(crate) life: Life,
    pub(crate) sent_at: SystemTime,
    pub(crate) key: StorageKey,
    pub(crate) call: Call,
}

pub(crate) type Caller = oneshot::Sender<Outcome>;

/// What a process uses as its store.
#[derive(Clone)]
pub(crate) struct Link {
    pub(crate) log: Log,
    pub(crate) life: Life,
    pub(crate) outbox: mpsc::Sender<(Message, Caller)>,
    /// What each parameter of the fence's statement stands for.
    pub(crate) statements: Arc<Mutex<Vec<FencedEntry>>>,
}

impl Link {
    pub(crate) fn post(&self, key: StorageKey, call: Call) -> oneshot::Receiver<Outcome> {
        let (caller, reply) = oneshot::channel();
        let message = Message {
            life: self.life,
            sent_at: self.log.lock().clock(),
            key,
            call,
        };
        // A panic drops the network before the transactions that then roll back.
        let _ = self.outbox.send((message, caller));
        reply
    }

    pub(crate) async fn send(&self, key: StorageKey, call: Call) -> Result<Outcome, StoreError> {
        match self.post(key, call).await {
            Ok(Outcome::Failed) => Err(StoreError::unavailable("a simulated fault")),
            Ok(Outcome::Refused) => Err(StoreError::refused("a simulated refusal")),
            Ok(outcome) => Ok(outcome),
            Err(_lost) => pending().await,
        }
    }
}

#[async_trait]
impl Store for Link {
    async fn read(&self, key: &StorageKey) -> Result<Option<(Row, Vec<Bytes>)>, StoreError> {
        match self.send(*key, Call::Read).await? {
            Outcome::Read(found) => Ok(found),
            other => unreachable!("{other:?}"),
        }
    }

    async fn write(
        &self,
        key: &StorageKey,
        expected: Option<Version>,
        write: &Write,
    ) -> Result<Written, StoreError> {
        match self
            .send(*key, Call::Write(expected, write.clone()))
            .await?
        {
            Outcome::Written(written) => Ok(written),
            Outcome::Acquired(acquisition) => {
                let key = write.caller.clone().expect("an owner names its key");
                self.log.lock().heard.push((key, acquisition));
                Ok(Written::Yes)
            }
            other => unreachable!("{other:?}"),
        }
    }

    async fn scan(&self, _: Scan, _: Option<&Cursor>, _: usize) -> Result<Rows, StoreError> {
        unreachable!("no history lists keys")
    }

    fn abilities(&self) -> Abilities<'_> {
        let mut abilities = Abilities::default();
        abilities.fence = Some(self);
        abilities.transactions = Some(self);
        abilities
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Link({})", self.life)
    }
}
