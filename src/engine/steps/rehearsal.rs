//! A record in a memory store of its own, for an application's unit tests.
#![cfg_attr(not(feature = "testkit"), allow(dead_code))]

use std::{
    fmt,
    future::{pending, poll_fn},
    pin::pin,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::FutureExt;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{
    entry::{Kind, Name},
    error::StepError,
    handle::Steps,
    history::Past,
    journal::Journal,
};
use crate::{
    engine::{
        claimant::{Claimant, Identity},
        labels::Labels,
        state::Engine,
        work::Settlement,
    },
    record::{Action, CENTURY, Claim, Fingerprints, Origin, Outcome, StepEntry, apply_as_owner},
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
pub(crate) struct Crash {
    pub(crate) step: String,
    pub(crate) moment: Moment,
    pub(crate) reached: oneshot::Sender<()>,
}

/// A moment in a step.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Moment {
    /// Its start is recorded, and its closure has not begun.
    Started,
    /// Its closure has returned, and its result is not recorded.
    Ran,
    /// Its result is recorded, and the handler has not got it.
    Ended,
}

/// What one attempt has for a store.
struct Stage {
    store: MemoryStore,
    claim: OnceLock<Claim>,
    crash: Mutex<Option<Crash>>,
    has_crashed: AtomicBool,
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
    pub(crate) fn attempt(&self, crash: Option<Crash>, is_overdue: bool) -> Steps {
        let stage = Arc::new(Stage {
            store: self.store.clone(),
            claim: OnceLock::new(),
            crash: Mutex::new(crash),
            has_crashed: AtomicBool::new(false),
            staged: Mutex::default(),
        });
        let mut engine = Engine::new(Arc::clone(&stage));
        let settings = &mut engine.settings;
        (settings.is_resumable, settings.ttl) = (true, CENTURY);
        settings.resume_within = Some(CENTURY);
        // A test waits this long to learn that its handler has left the journal's path.
        settings.lock_timeout = Duration::from_secs(5);
        let identity = Identity {
            key: self.key.clone(),
            fingerprints: Fingerprints::of([0; 32]),
            route: None,
            origin: Origin::Client,
        };
        let claimant = Claimant::new(&Arc::new(engine), identity, Labels::default());
        let claim = stage.claim.get_or_init(|| claimant.claim.clone());

        let apply = |claim, action| apply_as_owner(&self.store, claim, action).now_or_never();
        let mut latest = self.latest.lock();
        let last = latest.replace(claim.clone());
        let suspend = Action::Suspend(Vec::new());
        last.as_ref().and_then(|last| apply(last, &suspend));
        let Some(Ok(Outcome::Acquired(number, inherited))) = apply(claim, &Action::Claim) else {
            unreachable!("a memory store answers at once, and nobody holds the key");
        };
        let mut past = Past::open(claim, &inherited).expect("only this code has written them");
        if is_overdue {
            past.history.mark = past.history.mark.or(Some(past.history.met.len()));
        }
        let journal = Journal::new(&claimant, number, past);
        claimant.leave_lease_running();
        Steps::new(Some(journal))
    }
}

/// What a test may do with the steps of an attempt.
impl Steps {
    /// Polls `work` as the engine would.
    pub(crate) async fn around<F: Future>(&self, work: F) -> F::Output {
        let mut work = pin!(work);
        poll_fn(|cx| match &self.journal {
            Some(journal) => journal.enter(|| work.as_mut().poll(cx)),
            None => work.as_mut().poll(cx),
        })
        .await
    }

    /// Ends the attempt. The error is what the layer would answer in place of a response.
    pub(crate) fn verdict(&self) -> Option<StepError> {
        (self.journal.as_ref()?).verdict(&Settlement::Store(Vec::new()))
    }

    /// The names of the steps that have been asked for, or that the record had.
    pub(crate) fn names(&self) -> Vec<String> {
        let names = |journal: &Arc<Journal>| {
            let order = &journal.state.lock().order;
            Vec::from_iter(order.steps.iter().map(|it| it.recorded.name.text.clone()))
        };
        self.journal.iter().flat_map(names).collect()
    }

    /// Whether the handler got `Unknown` from a step.
    pub(crate) fn has_met_unknown(&self) -> bool {
        let has_no_result = |journal: &Arc<Journal>| {
            let order = &journal.state.lock().order;
            let mut steps = order.steps.iter().map(|step| &step.recorded);
            steps.any(|it| it.end.is_none() && it.start.as_ref().is_some_and(|it| it.is_once))
        };
        self.journal.iter().any(has_no_result)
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
        Rehearsal::new().attempt(None, false)
    }
}

impl Stage {
    /// The crash, if it is due where one of these entries is recorded.
    fn crash_at(&self, entries: &[Bytes]) -> Option<Crash> {
        let is_due = |crash: &mut Crash| {
            let kind = match crash.moment {
                Moment::Started => Kind::Start,
                Moment::Ran | Moment::Ended => Kind::End,
            };
            let names = [false, true].map(|is_undo| {
                let text = crash.step.clone();
                Name { text, is_undo }.of_entry(kind)
            });
            let mut entries = entries.iter().cloned().filter_map(StepEntry::decode);
            entries.any(|entry| names.iter().any(|name| *name == entry.name))
        };
        self.crash.lock().take_if(is_due)
    }

    async fn suffer<T>(&self, crash: Crash) -> T {
        self.has_crashed.store(true, Relaxed);
        let _ = crash.reached.send(());
        pending().await
    }

    /// Nothing that a dead process would have sent reaches the record.
    fn unless_crashed(&self) -> Result<(), StoreError> {
        if self.has_crashed.load(Relaxed) {
            return Err(StoreError::unreadable("the test has crashed this attempt"));
        }
        Ok(())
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
        self.unless_crashed()?;
        let written = self.store.write(key, expected, write);
        let Some(crash) = self.crash_at(&write.appends) else {
            return written.await;
        };
        if crash.moment != Moment::Ran {
            written.await?;
        }
        self.suffer(crash).await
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
        self.unless_crashed()?;
        let staged = self.staged.lock().iter().rfind(|it| it.id == id).cloned();
        let step = staged.and_then(|staged| StepEntry::decode(staged.bytes));
        let Some((step, claim)) = step.zip(self.claim.get()) else {
            return Ok(None);
        };
        let entry = step.encode();
        let record = Action::RecordSteps(vec![step]);
        let outcome = apply_as_owner(&self.store, claim, &record).await?;
        match self.crash_at(std::slice::from_ref(&entry)) {
            Some(crash) => self.suffer(crash).await,
            None => Ok(outcome.is_applied().then_some(entry)),
        }
    }
}

impl fmt::Debug for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stage").finish_non_exhaustive()
    }
}
