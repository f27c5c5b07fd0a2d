//! A record with no store behind it, for an application's unit tests.

use std::{future::pending, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::{handle::Steps, journal::Journal, stored};
use crate::{
    engine::{
        claimant::{Claimant, Identity},
        envelope::Envelopes,
        labels::Labels,
        state::Engine,
    },
    store::{
        Caller, Claim, ClaimOutcome, Fingerprint, Ownership, ScopedKey, StepEntry, Store,
        StoreError, Transactions,
        transaction::{StepTransactions, only_steps},
    },
};

/// The steps of one request, through its attempts.
#[derive(Clone)]
pub(crate) struct Rehearsal {
    key: ScopedKey,
    record: Arc<Mutex<Record>>,
}

#[derive(Default)]
struct Record {
    attempt: u32,
    steps: Vec<StepEntry>,
}

/// Where an attempt stops for good.
#[cfg_attr(not(feature = "testkit"), allow(dead_code))]
pub(crate) struct Crash {
    pub(crate) step: String,
    pub(crate) keeps_result: bool,
    pub(crate) reached: oneshot::Sender<()>,
}

/// What one attempt has for a store.
#[derive(Clone)]
struct Stage {
    attempt: u32,
    record: Arc<Mutex<Record>>,
    crash: Arc<Mutex<Option<Crash>>>,
    /// The results that `transaction` steps have made, and are taken to commit.
    staged: Arc<Mutex<Vec<StepEntry>>>,
}

impl Rehearsal {
    /// Each has a key of its own, so that two tests never share a step's key.
    pub(crate) fn new() -> Self {
        let key = ScopedKey::new("", Caller::Global, &rand::random::<u128>().to_string());
        let record = Arc::default();
        Self { key, record }
    }

    /// Starts the next attempt, and so ends the last.
    pub(crate) fn attempt(&self, crash: Option<Crash>) -> Steps {
        let mut record = self.record.lock();
        record.attempt += 1;
        let mut engine = Engine::new(Stage {
            attempt: record.attempt,
            record: Arc::clone(&self.record),
            crash: Arc::new(Mutex::new(crash)),
            staged: Arc::default(),
        });
        engine.settings.is_resumable = true;
        let identity = Identity {
            key: self.key.clone(),
            fingerprint: Fingerprint::new(1, [0; 32]),
            route: None,
        };
        let claimant = Claimant::new(&Arc::new(engine), identity, &Labels::default());
        let recorded = stored::open_all(&Envelopes::of_claim(&claimant.claim), &record.steps);
        let recorded = recorded.expect("only this code has written them");
        let journal = Journal::new(&claimant, record.attempt, recorded);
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
    fn ownership(&self, record: &Record) -> Ownership {
        if record.attempt == self.attempt {
            Ownership::Held
        } else {
            Ownership::Lost
        }
    }

    /// It never returns once the attempt has crashed.
    async fn write(&self, step: StepEntry, has_committed: bool) -> Ownership {
        let is_here = |crash: &mut Crash| stored::result_name(&crash.step) == step.name;
        let crash = self.crash.lock().take_if(is_here);
        {
            let mut record = self.record.lock();
            if self.ownership(&record) == Ownership::Lost {
                return Ownership::Lost;
            }
            if has_committed || crash.as_ref().is_none_or(|crash| crash.keeps_result) {
                record.steps.push(step);
            }
        }
        let Some(crash) = crash else {
            return Ownership::Held;
        };
        let _ = crash.reached.send(());
        pending().await
    }
}

/// Steps only renew and record.
#[async_trait]
impl Store for Stage {
    async fn claim(&self, _: &Claim) -> Result<ClaimOutcome, StoreError> {
        Ok(ClaimOutcome::settled())
    }

    async fn renew(&self, _: &Claim) -> Result<Ownership, StoreError> {
        Ok(self.ownership(&self.record.lock()))
    }

    async fn complete(&self, _: &Claim, _: Bytes) -> Result<Ownership, StoreError> {
        Ok(Ownership::Lost)
    }

    async fn release(&self, _: &Claim) -> Result<(), StoreError> {
        Ok(())
    }

    fn transactions(&self) -> Option<Transactions> {
        Some(only_steps(Arc::new(self.clone())))
    }

    async fn record_step(&self, _: &Claim, step: StepEntry) -> Result<Ownership, StoreError> {
        Ok(self.write(step, false).await)
    }
}

#[async_trait]
impl StepTransactions for Stage {
    fn sql(&self) -> &str {
        "SELECT CAST($1 AS text)"
    }

    fn parameter(&self, _: &Claim, step: &StepEntry) -> String {
        self.staged.lock().push(step.clone());
        String::new()
    }

    async fn committed(&self, _: &Claim, name: &[u8]) -> Result<Option<Bytes>, StoreError> {
        let staged = self
            .staged
            .lock()
            .iter()
            .rfind(|it| it.name == name)
            .cloned();
        let Some(step) = staged else { return Ok(None) };
        let value = step.value.clone();
        Ok((self.write(step, true).await == Ownership::Held).then_some(value))
    }
}
