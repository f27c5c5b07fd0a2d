//! What the steps of one attempt share, and what they make of its answer.

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::{
    entry::{End, Kind, Name, Note, Start, millis},
    error::{Cause, StepError},
    history::{Past, Recorded},
    order::{Order, Stage},
    rule::Rule,
};
use crate::{
    engine::{claimant::Claimant, keys::KeySlot, state::Engine, work::Settlement},
    record::{Claim, Origin, StepEntry, envelope::Envelopes},
    store::Fence,
};

tokio::task_local! {
    /// That of the work which is being polled. [`Once`](super::Once) has no room for it.
    static CURRENT: Arc<Journal>;
}

pub(in crate::engine) struct Journal {
    pub(in crate::engine) claim: Claim,
    pub(super) attempt: u32,
    pub(super) is_overdue: bool,
    pub(super) lacks_starts: bool,
    /// The record has ended, so its steps only give their results.
    pub(super) is_finished: bool,
    pub(in crate::engine) engine: Arc<Engine>,
    pub(super) slot: Arc<KeySlot>,
    /// The record's age by the store's clock when this attempt got it, and when that was.
    taken: (Duration, Instant),
    pub(super) state: Mutex<State>,
    pub(super) changed: Notify,
}

pub(super) struct State {
    pub(super) order: Order,
    /// The entries that the store has yet to acknowledge, oldest first.
    pub(super) queue: VecDeque<Queued>,
    /// How many it has acknowledged.
    pub(super) written: usize,
    pub(super) writer: Writer,
    /// The bytes of the results of forward steps, and of undo steps.
    result_bytes: [usize; 2],
    /// The bytes of the entries, with those results.
    pub(super) entry_bytes: usize,
    /// The first, after which no step starts.
    failure: Option<StepError>,
    /// What the attempt answers, whatever its handler says.
    verdict: Option<StepError>,
    /// The first refusal for being overdue.
    refusal: Option<StepError>,
    has_ended: bool,
}

pub(super) struct Queued {
    pub(super) entry: StepEntry,
    /// How many ends had been passed.
    pub(super) passed: usize,
    /// The step whose end it is.
    pub(super) ends: Option<usize>,
}

#[derive(Default)]
pub(super) struct Writer {
    pub(super) is_running: bool,
    /// Whatever is still queued goes with the attempt's last write.
    pub(super) is_closed: bool,
}

impl Journal {
    pub(in crate::engine) fn new(claimant: &Claimant, attempt: u32, past: Past) -> Arc<Self> {
        let is_late = attempt > 1 && past.age >= claimant.engine.settings.resume_within();
        let is_marked = past.history.mark.is_some() && Rule::MarkUndo.applies();
        let is_overdue = is_late || is_marked || past.is_given_up;
        if let Origin::Resumer(was_overdue) = claimant.claim.origin() {
            was_overdue.store(is_overdue, Relaxed);
        }
        claimant.engine.count_unfinished();
        let mut result_bytes = [0; 2];
        for step in &past.history.steps {
            result_bytes[usize::from(step.name.is_undo)] += step.result_bytes();
        }
        Arc::new(Self {
            claim: claimant.claim.clone(),
            attempt,
            is_overdue,
            lacks_starts: past.lacks_starts,
            is_finished: past.is_finished,
            engine: Arc::clone(&claimant.engine),
            slot: Arc::clone(&claimant.slot),
            taken: (past.age, Instant::now()),
            state: Mutex::new(State {
                order: Order::new(past.history, is_overdue),
                queue: VecDeque::new(),
                written: 0,
                writer: Writer::default(),
                result_bytes,
                entry_bytes: past.bytes,
                failure: None,
                verdict: None,
                refusal: None,
                has_ended: false,
            }),
            changed: Notify::new(),
        })
    }

    /// Makes this the [`current`](Self::current) journal during `poll`.
    pub(in crate::engine) fn enter<T>(self: &Arc<Self>, poll: impl FnOnce() -> T) -> T {
        CURRENT.sync_scope(Arc::clone(self), poll)
    }

    pub(super) fn current() -> Option<Arc<Self>> {
        CURRENT.try_with(Arc::clone).ok()
    }

    /// Changes the state, and has every waiting step look at it again.
    pub(super) fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let changed = change(&mut self.state.lock());
        self.changed.notify_waiters();
        changed
    }

    /// Makes a step's error, and takes note of what follows from it.
    pub(super) fn fail(&self, step: Option<&Name>, cause: Cause) -> StepError {
        let error = StepError::new(step, cause);
        self.change(|state| {
            if error.is_overdue() {
                state.order.mark = state.order.mark.or(Some(state.order.passed()));
                state.refusal.get_or_insert_with(|| error.clone());
                return;
            }
            state.failure.get_or_insert_with(|| error.clone());
            if error.outranks(state.verdict.as_ref()) {
                state.verdict = Some(error.clone());
            }
        });
        error
    }

    /// Keeps any more steps from starting.
    pub(in crate::engine) fn end(&self) {
        self.change(|state| state.has_ended = true);
    }

    /// [Ends](Self::end) the attempt, and gives the error that takes the place of its own result.
    pub(in crate::engine) fn verdict(&self, settlement: &Settlement) -> Option<StepError> {
        self.end();
        let state = self.state.lock();
        if state.verdict.is_some() {
            return state.verdict.clone();
        }
        let mut steps = state.order.steps.iter();
        let is_undoing = steps.any(|it| it.recorded.name.is_undo && it.stage != Stage::Unasked);
        match settlement {
            Settlement::Store(_) if Rule::AskForAll.applies() => {
                let missed = state.order.never_asked().cloned();
                drop(state);
                Some(StepError::new(Some(&missed?), Cause::NotAsked))
            }
            // However the handler passes the refusal on, a retry would get no further.
            Settlement::Suspend if !is_undoing => state.refusal.clone(),
            _ => None,
        }
    }

    pub(in crate::engine) fn is_overruled(&self) -> bool {
        self.state.lock().verdict.is_some()
    }

    /// Whether every step of the record has been asked for, and none has failed.
    pub(in crate::engine) fn was_followed(&self) -> bool {
        let state = self.state.lock();
        state.failure.is_none() && state.order.never_asked().is_none()
    }

    /// Whether any attempt may have started a step.
    pub(in crate::engine) fn has_steps(&self) -> bool {
        !self.state.lock().order.steps.is_empty()
    }

    /// Whether the record has a step, or is about to. A transaction that rolled back leaves none.
    pub(in crate::engine) fn has_recorded_steps(&self) -> bool {
        let State {
            order,
            written,
            queue,
            ..
        } = &*self.state.lock();
        let is_recorded = |it: &Recorded| it.start.is_some() || it.end.is_some();
        *written + queue.len() + order.passed() > 0
            || order.steps.iter().any(|it| is_recorded(&it.recorded))
    }

    /// The record's age in milliseconds.
    pub(super) fn age(&self) -> u64 {
        millis(self.taken.0 + self.taken.1.elapsed())
    }

    /// Counts a result against the limit, in place of one of `replaced` bytes that was not recorded.
    pub(super) fn make_room(&self, of: &Name, bytes: usize, replaced: usize) -> Result<(), Cause> {
        let counted = &mut self.state.lock().result_bytes[usize::from(of.is_undo)];
        let total = *counted - replaced + bytes;
        let room = self.engine.room().for_results(of.is_undo);
        if total > self.engine.settings.max_stored_bytes.min(room) {
            return Err(Cause::TooLarge);
        }
        *counted = total;
        Ok(())
    }

    /// Call it before a step first starts. Names and withdrawals can fill a small row too.
    pub(super) fn has_room_to_start(&self, step: &Name) -> Result<(), Cause> {
        let state = self.state.lock();
        let names = state
            .entry_bytes
            .saturating_sub(state.result_bytes.iter().sum());
        // A running step's name is still to come in its end, and where that is met.
        let running = (state.order.steps.iter()).filter(|it| it.stage == Stage::Running);
        let to_come: usize = running.map(|it| 2 * it.recorded.name.text.len()).sum();
        let has_room = names + to_come <= self.engine.room().for_names(step.is_undo);
        has_room.then_some(()).ok_or(Cause::RowIsFull)
    }

    /// The step's entry, which also tells of the ends that have been met. An entry that is sure to
    /// land before it has `told` of so many.
    pub(super) fn entry(
        &self,
        order: &Order,
        told: usize,
        step: usize,
        start: Option<Start>,
        end: Option<End>,
    ) -> StepEntry {
        let kind = match (&start, &end) {
            (_, Some(_)) => Kind::End,
            (Some(_), None) => Kind::Start,
            (None, None) => Kind::Withdrawal,
        };
        let (met_before, met) = order.unsaved(told);
        let note = Note {
            age: self.age(),
            met_before: met_before as u32,
            met,
            start,
            end,
        };
        let name = &order.steps[step].recorded.name;
        note.seal(&Envelopes::of_claim(&self.claim), name, kind)
    }

    pub(super) fn fence(&self) -> Result<&dyn Fence, Cause> {
        (self.engine.shared.store.abilities().fence).ok_or(Cause::NoTransactions)
    }
}

impl State {
    /// Whether a step may still start.
    pub(super) fn unless_stopped(&self) -> Result<(), Cause> {
        self.unless_cut_off()?;
        match &self.failure {
            Some(failure) if Rule::StopAfterFailure.applies() => Err(Cause::After(failure.clone())),
            _ => Ok(()),
        }
    }

    /// Whether a step that has started may still be recorded.
    pub(super) fn unless_cut_off(&self) -> Result<(), Cause> {
        if self.has_ended {
            return Err(Cause::Ended);
        }
        if self.writer.is_closed {
            return Err(Cause::Interrupted);
        }
        Ok(())
    }
}
