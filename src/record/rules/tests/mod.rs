//! The rules, run against a memory store whose writes can be delayed, repeated or raced.

mod conditional_writes;
mod life;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;

use crate::{
    MemoryStore,
    record::{
        Action, Claim, Fingerprint, Fingerprints, KeyState, Kind, OnAbandoned, Origin, Outcome,
        Record, StepEntry, Terms, apply_as_owner, layout,
    },
    store::{
        Abilities, Caller, Cursor, Entry, Expiry, Lease, Purpose, Row, Rows, Scan, ScopedKey,
        StorageKey, Store, StoreAdmin, StoreError, Version, Write, Written,
    },
};

const LEASE: Duration = Duration::from_secs(30);
const TTL: Duration = Duration::from_hours(1);
const KEEP: Duration = Duration::from_hours(9);
const RESPONSE: Bytes = Bytes::from_static(b"response");

fn key() -> ScopedKey {
    ScopedKey::new("shop", Caller::User("ann"), "order-7")
}

fn claim_of(request: u8, kind: Kind, on_abandoned: OnAbandoned) -> Claim {
    let terms = Terms {
        lease: LEASE,
        ttl: TTL,
        keep_unfinished: KEEP,
        on_abandoned,
        kind,
    };
    Claim::new(
        key(),
        Fingerprints::of([request; 32]),
        None,
        Origin::Client,
        None,
        terms,
    )
}

/// A claim that takes over.
fn claim(kind: Kind) -> Claim {
    claim_of(1, kind, OnAbandoned::Rerun)
}

fn step(name: &'static str) -> StepEntry {
    StepEntry::new(name.into(), "value".into())
}

async fn pass(time: Duration) {
    tokio::time::advance(time).await;
}

/// What happens to the next write that could apply, or for `CopyLate` to the very next.
enum Fault {
    /// It fails, and lands only when it is delivered.
    Delay,
    /// It lands, and a copy is kept for later.
    CopyLate,
    /// It lands, and its caller gets the answer to a second copy.
    Resend,
    /// It lands, and its caller gets an error.
    LoseReply,
    /// A transaction commits this entry first.
    Commit(StepEntry),
}

#[derive(Clone, Default)]
struct Link {
    store: MemoryStore,
    state: Arc<Mutex<LinkState>>,
}

#[derive(Default)]
struct LinkState {
    fault: Option<Fault>,
    late: Option<(Option<Version>, Write)>,
    acknowledged: usize,
    calls: usize,
}

impl Link {
    fn inject(&self, fault: Fault) {
        self.state.lock().fault = Some(fault);
    }

    async fn try_to(&self, claim: &Claim, action: Action) -> Result<Outcome, StoreError> {
        apply_as_owner(self, claim, &action).await
    }

    async fn applies(&self, claim: &Claim, action: Action) -> bool {
        self.try_to(claim, action).await.unwrap().is_applied()
    }

    /// The attempt's number and steps, if the claim gets the key.
    async fn acquire(&self, claim: &Claim) -> Option<(u32, Vec<StepEntry>)> {
        match self.try_to(claim, Action::Claim).await.unwrap() {
            Outcome::Acquired(attempt, inherited) => Some((attempt, inherited.steps)),
            _ => None,
        }
    }

    async fn started(&self, kind: Kind) -> Claim {
        let claim = claim(kind);
        assert!(self.acquire(&claim).await.is_some());
        claim
    }

    async fn abandoned(&self, kind: Kind) -> Claim {
        let claim = self.started(kind).await;
        pass(LEASE).await;
        claim
    }

    async fn entry(&self) -> Option<Entry> {
        self.store.get(&key().storage_key()).await.unwrap()
    }

    async fn state(&self) -> Option<(KeyState, u32)> {
        let record = self.entry().await?.record;
        Some((record.state(), record.attempt()))
    }

    async fn row(&self) -> Option<(Row, Vec<Bytes>)> {
        self.store.read(&key().storage_key()).await.unwrap()
    }

    /// Whether the write that was kept back takes effect now.
    async fn deliver(&self) -> bool {
        let (expected, write) = self.state.lock().late.take().unwrap();
        let written = self
            .store
            .write(&key().storage_key(), expected, &write)
            .await;
        written.unwrap() == Written::Yes
    }

    /// Changes the row behind the rules' back, under the same version.
    async fn tamper(&self, change: impl FnOnce(&mut Write)) {
        let (row, _) = self.row().await.unwrap();
        let mut write = Write::new(Purpose::Other, row.head, Expiry::Keep);
        (write.version, write.lease) = (row.version, Lease::Keep);
        change(&mut write);
        let key = key().storage_key();
        let written = self.store.write(&key, Some(row.version), &write).await;
        assert_eq!(written.unwrap(), Written::Yes);
    }

    async fn edit(&self, change: impl FnOnce(&mut Record)) {
        self.tamper(|write| {
            let mut record = layout::decode(write.head.clone()).unwrap();
            change(&mut record);
            write.head = layout::encode(&record);
        })
        .await;
    }

    /// What a transaction does through the fence.
    async fn commit(&self, entry: StepEntry) {
        self.tamper(|it| it.appends.push(entry.encode())).await;
    }
}

#[async_trait]
impl Store for Link {
    async fn read(&self, key: &StorageKey) -> Result<Option<(Row, Vec<Bytes>)>, StoreError> {
        self.state.lock().calls += 1;
        self.store.read(key).await
    }

    async fn write(
        &self,
        key: &StorageKey,
        expected: Option<Version>,
        write: &Write,
    ) -> Result<Written, StoreError> {
        self.state.lock().calls += 1;
        // A claim first expects an absent key. Most faults are for the write that could apply.
        let could_apply = self.row().await.map(|(row, _)| row.version) == expected;
        let is_due = |fault: &mut Fault| could_apply || matches!(fault, Fault::CopyLate);
        let fault = self.state.lock().fault.take_if(is_due);
        if let Some(Fault::Delay | Fault::CopyLate) = fault {
            self.state.lock().late = Some((expected, write.clone()));
        }
        match &fault {
            Some(Fault::Delay) => return Err(StoreError::unavailable("no answer")),
            Some(Fault::Commit(entry)) => self.commit(entry.clone()).await,
            Some(Fault::Resend) => drop(self.store.write(key, expected, write).await),
            _ => {}
        }
        let written = self.store.write(key, expected, write).await?;
        if let Some(Fault::LoseReply) = fault {
            return Err(StoreError::unavailable("no answer"));
        }
        self.state.lock().acknowledged += usize::from(written == Written::Yes);
        Ok(written)
    }

    async fn scan(&self, _: Scan, _: Option<&Cursor>, _: usize) -> Result<Rows, StoreError> {
        unreachable!("no rule scans")
    }

    fn abilities(&self) -> Abilities<'_> {
        Abilities::default()
    }
}

impl std::fmt::Debug for Link {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.store.fmt(f)
    }
}
