//! A record in a memory store of its own, for an application's unit tests.

use std::{
    fmt,
    future::pending,
    sync::{Arc, OnceLock},
};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{handle::Steps, journal::Journal, stored};
use crate::{
    engine::{
        claimant::{Claimant, Identity},
        labels::Labels,
        state::Engine,
    },
    record::{
        Action, CENTURY, Claim, Fingerprints, Outcome, StepEntry, apply_as_owner,
        envelope::Envelopes,
    },
    store::{
        Abilities, Caller, Cursor, EntryId, Fence, FencedEntry, Row, Rows, Scan, ScopedKey,
        StorageKey, Store, StoreError, Version, Write, Written, memory::MemoryStore,
    },
};

/// The steps of one request, through its attempts.
pub(crate) struct Rehearsal {
    key: ScopedKey,
    store: MemoryStore,
    latest: Mutex<Option<Claim>>,
}

/// Where an attempt stops for good.
#[cfg_attr(not(feature = "testkit"), allow(dead_code))]
pub(crate) struct Crash {
    pub(crate) step: String,
    pub(crate) keeps_result: bool,
    pub(crate) reached: oneshot::Sender<()>,
}

/// What one attempt has for a store.
struct Stage {
    store: MemoryStore,
    claim: OnceLock<Claim>,
    crash: Mutex<Option<Crash>>,
    /// The results that `transaction` steps have made, and are taken to commit.
    staged: Mutex<Vec<FencedEntry>>,
}

impl Rehearsal {
    /// Each has a key of its own, so that two tests never share a step's key.
    pub(crate) fn new() -> Self {
        Self {
            key: ScopedKey::new("", Caller::Global, &rand::random::<u128>().to_string()),
            store: MemoryStore::new(),
            latest: Mutex::default(),
        }
    }

    /// Starts the next attempt, and so ends the last.
    pub(crate) fn attempt(&self, crash: Option<Crash>) -> Steps {
        let stage = Arc::new(Stage {
            store: self.store.clone(),
            claim: OnceLock::new(),
            crash: Mutex::new(crash),
            staged: Mutex::default(),
        });
        let mut engine = Engine::new(Arc::clone(&stage));
        (engine.settings.is_resumable, engine.settings.ttl) = (true, CENTURY);
        let identity = Identity {
            key: self.key.clone(),
            fingerprints: Fingerprints::of([0; 32]),
            route: None,
        };
        let claimant = Claimant::new(&Arc::new(engine), identity, Labels::default());
        let claim = stage.claim.get_or_init(|| claimant.claim.clone());

        let apply = |claim, action| apply_as_owner(&self.store, claim, action).now_or_never();
        let mut latest = self.latest.lock();
        let last = latest.replace(claim.clone());
        last.as_ref().and_then(|last| apply(last, &Action::Suspend));
        let Some(Ok(Outcome::Acquired(number, steps))) = apply(claim, &Action::Claim) else {
            unreachable!("a memory store answers at once, and nobody holds the key");
        };
        let recorded = stored::open_all(&Envelopes::of_claim(claim), &steps);
        let recorded = recorded.expect("only this code has written them");
        let journal = Journal::new(&claimant, number, recorded);
        claimant.leave_lease_running();
        Steps(Some(Arc::new(journal)))
    }
}

impl Steps {
    /// The steps of a first attempt, for a unit test that calls a handler without the layer.
    ///
    /// They follow the same rules as under the layer, and keep their results in memory. A `transaction`
    /// step gets a statement that does nothing, and counts as committed if its closure returns `Ok`.
    /// The `testkit` feature adds `testkit::Attempts`, which crashes and resumes a handler.
    ///
    /// ```
    /// use tower_idempotency::{StepError, Steps};
    ///
    /// async fn checkout(steps: Steps) -> Result<u32, StepError> {
    ///     steps.run("order", async |_| Ok(7)).await
    /// }
    ///
    /// # #[tokio::main]
    /// # async fn main() {
    /// assert_eq!(checkout(Steps::for_test()).await.unwrap(), 7);
    /// # }
    /// ```
    #[must_use]
    pub fn for_test() -> Self {
        Rehearsal::new().attempt(None)
    }
}

impl Stage {
    /// The crash, if it is due where this entry is recorded.
    fn crash_at(&self, entry: &Bytes) -> Option<Crash> {
        let name = StepEntry::decode(entry.clone())?.name;
        (self.crash.lock()).take_if(|crash| stored::result_name(&crash.step) == name)
    }
}

impl Crash {
    async fn happen<T>(self) -> T {
        let _ = self.reached.send(());
        pending().await
    }
}

#[async_trait]
impl Store for Stage {
    async fn read(&self, key: &StorageKey) -> Result<Option<(Row, Vec<Bytes>)>, StoreError> {
        self.store.read(key).await
    }

    async fn write(
        &self,
        key: &StorageKey,
        expected: Option<Version>,
        write: &Write,
    ) -> Result<Written, StoreError> {
        let written = self.store.write(key, expected, write);
        let Some(crash) = write.appends.first().and_then(|it| self.crash_at(it)) else {
            return written.await;
        };
        if crash.keeps_result {
            written.await?;
        }
        crash.happen().await
    }

    async fn scan(
        &self,
        scan: Scan,
        after: Option<&Cursor>,
        limit: usize,
    ) -> Result<Rows, StoreError> {
        self.store.scan(scan, after, limit).await
    }

    fn abilities(&self) -> Abilities<'_> {
        Abilities {
            fence: Some(self),
            ..Abilities::default()
        }
    }
}

#[async_trait]
impl Fence for Stage {
    fn sql(&self) -> &str {
        "SELECT CAST($1 AS text)"
    }

    fn parameter(&self, entry: &FencedEntry) -> String {
        self.staged.lock().push(entry.clone());
        String::new()
    }

    async fn committed(&self, _: &StorageKey, id: EntryId) -> Result<Option<Bytes>, StoreError> {
        let staged = self.staged.lock().iter().rfind(|it| it.id == id).cloned();
        let step = staged.and_then(|staged| StepEntry::decode(staged.bytes));
        let Some((step, claim)) = step.zip(self.claim.get()) else {
            return Ok(None);
        };
        let entry = step.encode();
        let outcome = apply_as_owner(&self.store, claim, &Action::RecordStep(step)).await?;
        match self.crash_at(&entry) {
            Some(crash) => crash.happen().await,
            None => Ok(outcome.is_applied().then_some(entry)),
        }
    }
}

impl fmt::Debug for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stage").finish_non_exhaustive()
    }
}
