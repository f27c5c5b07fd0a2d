//! What one attempt knows of its record's steps, and its calls to the store for them.

use std::sync::Arc;

use bytes::Bytes;
use hashbrown::{HashMap, HashSet};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout_at};

use super::{
    error::{Cause, LONGEST_NAME, MOST_STEPS},
    stored::{self, Recorded},
};
use crate::{
    engine::{backoff::Backoff, call::Call, claimant::Claimant, keys::KeySlot, state::Engine},
    record::{Action, Claim, StepEntry, envelope::Envelopes},
    store::{Fence, StoreError, StoreErrorKind},
    unparked::unparked,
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

    /// Call it before a step starts. It costs nothing while the lease is being renewed.
    pub(super) async fn confirm_lease(self: &Arc<Self>) -> Result<(), Cause> {
        let confirmed = (self.slot.state.lock().lease(self.claim.owner()))
            .and_then(|lease| lease.is_running.then_some(lease.confirmed));
        let confirmed = confirmed.ok_or_else(|| self.interrupt())?;
        if confirmed.elapsed() >= self.claim.lease() / 2 {
            let (journal, sent) = (Arc::clone(self), Instant::now());
            unparked(async move { journal.write(Call::Renew, &Action::Renew).await }).await?;
            if let Some(lease) = self.slot.state.lock().lease(self.claim.owner()) {
                lease.confirmed = lease.confirmed.max(sent);
            }
        }
        self.unless_stopped()
    }

    pub(super) async fn record(self: &Arc<Self>, step: StepEntry) -> Result<(), Cause> {
        let journal = Arc::clone(self);
        let record = async move {
            let _only_writer = journal.writing.lock().await;
            journal.write(Call::Step, &Action::RecordStep(step)).await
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
            journal.call(Call::Step, || fence.committed(key, id)).await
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

    /// Sends `call` again after a failure, for `store_timeout` in all.
    async fn call<T, F>(&self, kind: Call, call: impl Fn() -> F) -> Result<T, Cause>
    where
        F: Future<Output = Result<T, StoreError>> + Unpin,
    {
        let (settings, queue) = (&self.engine.settings, &self.engine.shared.queue);
        let give_up = Instant::now() + settings.store_timeout;
        let mut backoff = Backoff::new(self.claim.storage_key());
        loop {
            let pause = backoff.next_pause();
            let Ok(turn) = timeout_at(give_up, queue.turn(kind)).await else {
                return Err(self.failed(&StoreError::unavailable("the call's turn did not come")));
            };
            match turn
                .send(settings.store_timeout, settings.lock_timeout, call())
                .await
            {
                Ok(answer) => return Ok(answer),
                Err(error)
                    if error.kind() == StoreErrorKind::Unreadable
                        || Instant::now() + pause >= give_up =>
                {
                    return Err(self.failed(&error));
                }
                Err(_) => sleep(pause).await,
            }
        }
    }

    async fn write(&self, kind: Call, action: &Action) -> Result<(), Cause> {
        let write = || self.engine.shared.apply(&self.claim, action);
        let is_held = self.call(kind, write).await?.is_applied();
        is_held.then_some(()).ok_or_else(|| self.interrupt())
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
