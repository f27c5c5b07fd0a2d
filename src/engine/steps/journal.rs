//! What one attempt knows of its record's steps, and its calls to the store for them.

use std::sync::Arc;

use bytes::Bytes;
use hashbrown::{HashMap, HashSet};
use parking_lot::Mutex;

use super::{
    error::{Cause, LONGEST_NAME, MOST_STEPS},
    stored::{self, Recorded},
};
use crate::{
    engine::{
        backoff::retried,
        call::Call,
        claimant::Claimant,
        confirm::{Unconfirmed, confirm, is_fresh},
        keys::KeySlot,
        loss::{is_working, note_refusal},
        state::Engine,
        workers::unparked,
    },
    record::{Action, Claim, Outcome, StepEntry, envelope::Envelopes},
    store::{Fence, StoreError},
};

pub(in crate::engine) struct Journal {
    pub(super) claim: Claim,
    pub(super) attempt: u32,
    engine: Arc<Engine>,
    slot: Arc<KeySlot>,
    state: Mutex<State>,
    /// Steps are recorded one at a time, so that the record's last step tells a repeated write.
    writing: tokio::sync::Mutex<()>,
}

struct State {
    /// Every step of the record's or of this attempt's, with what the record had at the claim.
    steps: HashMap<String, Found>,
    /// The names that this attempt has asked for.
    used: HashSet<String>,
    result_bytes: usize,
    stop: Option<Stop>,
}

#[derive(Clone)]
pub(super) enum Found {
    Nothing,
    Start,
    Result(Bytes),
}

/// Why no more steps start.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::engine) enum Stop {
    /// A step may be missing from the record, or the key may be another attempt's.
    Interrupted,
    /// A transaction may have committed without its step, so no attempt may follow.
    FailedForGood,
    /// The work has ended.
    Ended,
}

impl Journal {
    pub(in crate::engine) fn new(claimant: &Claimant, attempt: u32, recorded: Recorded) -> Self {
        let results = recorded.iter().filter_map(|(_, result)| result.as_ref());
        let result_bytes = results.map(Bytes::len).sum();
        let found =
            |(name, result): (_, Option<_>)| (name, result.map_or(Found::Start, Found::Result));
        Self {
            claim: claimant.claim.clone(),
            attempt,
            engine: Arc::clone(&claimant.engine),
            slot: Arc::clone(&claimant.slot),
            state: Mutex::new(State {
                steps: recorded.into_iter().map(found).collect(),
                used: HashSet::new(),
                result_bytes,
                stop: None,
            }),
            writing: tokio::sync::Mutex::default(),
        }
    }

    /// Keeps any more steps from starting. Returns the first reason for that, or the gravest.
    pub(in crate::engine) fn stop(&self, reason: Stop) -> Stop {
        let stop = &mut self.state.lock().stop;
        stop.take_if(|_| reason == Stop::FailedForGood);
        *stop.get_or_insert(reason)
    }

    pub(in crate::engine) fn is_stopped(&self) -> bool {
        self.state.lock().stop.is_some()
    }

    /// Whether any attempt may have started a step.
    pub(in crate::engine) fn has_steps(&self) -> bool {
        !self.state.lock().steps.is_empty()
    }

    /// Uses up `name` for this attempt.
    pub(super) fn look_up(&self, name: &str) -> Result<Found, Cause> {
        self.unless_stopped()?;
        let mut state = self.state.lock();
        if !(1..=LONGEST_NAME).contains(&name.len()) {
            return Err(Cause::InvalidName);
        }
        if !state.steps.contains_key(name) && state.steps.len() >= MOST_STEPS {
            return Err(Cause::TooMany);
        }
        if !state.used.insert(name.to_owned()) {
            return Err(Cause::NameReused);
        }
        Ok(state
            .steps
            .entry_ref(name)
            .or_insert(Found::Nothing)
            .clone())
    }

    /// Counts a result against the limit, in place of one of `replaced` bytes that was not recorded.
    pub(super) fn make_room(&self, bytes: usize, replaced: usize) -> Result<(), Cause> {
        let mut state = self.state.lock();
        let total = state.result_bytes - replaced + bytes;
        if total > self.engine.settings.max_stored_bytes {
            return Err(Cause::TooLarge);
        }
        state.result_bytes = total;
        Ok(())
    }

    /// Call it just before a step starts. It costs nothing while the lease is being renewed.
    pub(super) async fn confirm_lease(&self) -> Result<(), Cause> {
        self.unless_stopped()?;
        if !is_fresh(&self.slot, &self.claim) {
            match confirm(&self.engine, &self.slot, &self.claim).await {
                Ok(()) => self.unless_stopped()?,
                Err(Unconfirmed::Lost(_)) => return Err(self.interrupt()),
                Err(Unconfirmed::Failed(error)) => return Err(self.failed(&error)),
            }
        }
        Ok(())
    }

    pub(super) async fn record(self: &Arc<Self>, step: StepEntry) -> Result<(), Cause> {
        let journal = Arc::clone(self);
        let record = async move {
            let _only_writer = journal.writing.lock().await;
            let (claim, action) = (&journal.claim, Action::RecordStep(step));
            let write = || journal.engine.shared.apply(claim, &action);
            if let Outcome::Refused(found) = journal.call(write).await? {
                note_refusal(&journal.slot, claim, found.as_deref(), is_working);
                return Err(journal.interrupt());
            }
            Ok(())
        };
        unparked(record).await
    }

    pub(super) fn fence(&self) -> Result<&dyn Fence, Cause> {
        (self.engine.shared.store.abilities().fence).ok_or(Cause::NoTransactions)
    }

    /// The result that the step's transaction has committed.
    pub(super) async fn committed(self: &Arc<Self>, name: &str) -> Result<Bytes, Cause> {
        let (journal, name) = (Arc::clone(self), stored::result_name(name));
        let id = StepEntry::id(&name);
        let read = async move {
            let (fence, key) = (journal.fence()?, journal.claim.storage_key());
            journal.call(|| fence.committed(key, id)).await
        };
        let Some(entry) = unparked(read).await? else {
            self.stop(Stop::FailedForGood);
            return Err(Cause::NotCommitted);
        };
        // What does not decode has no envelope either.
        let value = StepEntry::decode(entry).map_or_else(Bytes::new, |step| step.value);
        (Envelopes::of_claim(&self.claim).open(&name, &value)).map_err(|error| self.failed(&error))
    }

    pub(super) fn unless_stopped(&self) -> Result<(), Cause> {
        match self.state.lock().stop {
            None => Ok(()),
            Some(Stop::Interrupted) => Err(Cause::Interrupted),
            Some(Stop::FailedForGood | Stop::Ended) => Err(Cause::Ended),
        }
    }

    async fn call<T, F>(&self, call: impl Fn() -> F) -> Result<T, Cause>
    where
        F: Future<Output = Result<T, StoreError>> + Unpin,
    {
        let answer = retried(&self.engine, &self.claim, Call::Step, call).await;
        answer.map_err(|error| self.failed(&error))
    }

    fn failed(&self, error: &StoreError) -> Cause {
        tracing::warn!(%error, "could not reach the store for a step");
        self.interrupt()
    }

    fn interrupt(&self) -> Cause {
        match self.stop(Stop::Interrupted) {
            Stop::Ended => Cause::Ended,
            _ => Cause::Interrupted,
        }
    }
}
