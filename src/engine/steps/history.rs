//! What a record's entries say when they are taken together.

use std::time::Duration;

use super::entry::{End, Kind, Name, Note, Start};
use crate::{
    record::{Claim, Inherited, Record, StepEntry, envelope::Envelopes},
    store::StoreError,
};

/// What the attempts before this one have left.
pub(in crate::engine) struct Past {
    pub(super) history: History,
    /// Those of all its entries.
    pub(super) bytes: usize,
    pub(super) age: Duration,
    pub(super) lacks_starts: bool,
    pub(super) is_given_up: bool,
    pub(super) is_finished: bool,
}

#[derive(Default)]
pub(super) struct History {
    /// Oldest first. The lists below are of positions in this.
    pub(super) steps: Vec<Recorded>,
    /// The steps that have ended, in that order.
    pub(super) ended: Vec<usize>,
    /// Those that a handler is known to have met, in that order.
    pub(super) met: Vec<usize>,
    /// Once an undo step has begun, how many of those came before the refusals.
    pub(super) mark: Option<usize>,
}

/// One step. In a record it has a start, an end or both.
pub(super) struct Recorded {
    pub(super) name: Name,
    pub(super) start: Option<Start>,
    pub(super) end: Option<End>,
}

impl Past {
    pub(in crate::engine) fn open(claim: &Claim, from: &Inherited) -> Result<Self, StoreError> {
        Ok(Self {
            history: History::open(&Envelopes::of_claim(claim), &from.steps)?,
            bytes: from
                .steps
                .iter()
                .map(|it| it.name.len() + it.value.len())
                .sum(),
            age: from.age,
            lacks_starts: from.lacks_starts,
            is_given_up: from.is_given_up,
            is_finished: false,
        })
    }

    /// It counts as overdue only if its journal or an operator says so.
    pub(in crate::engine) fn of_finished(
        claim: &Claim,
        record: &Record,
        entries: &[StepEntry],
    ) -> Result<Self, StoreError> {
        let envelopes = Envelopes::new(*claim.storage_key(), record, claim.cipher(record.key_id)?);
        Ok(Self {
            history: History::open(&envelopes, entries)?,
            bytes: 0,
            age: Duration::ZERO,
            lacks_starts: record.lacks_starts(),
            is_given_up: record.is_given_up(),
            is_finished: true,
        })
    }

    pub(in crate::engine) fn steps(&self) -> usize {
        self.history.steps.len()
    }
}

impl History {
    pub(super) fn open(
        envelopes: &Envelopes<'_>,
        entries: &[StepEntry],
    ) -> Result<Self, StoreError> {
        let lost = || StoreError::unreadable("it has lost a step");
        let (mut history, mut ended, mut met) = (Self::default(), Vec::new(), Vec::new());
        for entry in entries {
            let (name, kind, note) = Note::open(envelopes, entry)?;
            let known = met.len().checked_sub(note.met_before as usize);
            met.extend(note.met.into_iter().skip(known.ok_or_else(lost)?));
            if kind == Kind::Withdrawal {
                history.steps.retain(|step| step.name != name);
                ended.retain(|it| *it != name);
                continue;
            }
            let mark = note.start.as_ref().and_then(|start| start.mark);
            history.mark = history.mark.or(mark.map(|mark| mark as usize));
            // Format 2 wrote this as the step began, so it says nothing of when that ended.
            let is_old_start = entry.name.starts_with(b">");
            if kind == Kind::End && !is_old_start && !ended.contains(&name) {
                ended.push(name.clone());
            }
            let (start, end) = (note.start, note.end);
            match history.steps.iter_mut().find(|step| step.name == name) {
                Some(step) => {
                    let end = end.filter(|_| !(is_old_start && step.end.is_some()));
                    (step.start, step.end) = (step.start.take().or(start), end.or(step.end.take()));
                }
                None => history.steps.push(Recorded { name, start, end }),
            }
        }
        let position = |name: Name| {
            let has_ended = |step: &Recorded| step.name == name && step.end.is_some();
            history.steps.iter().position(has_ended).ok_or_else(lost)
        };
        history.ended = ended.into_iter().map(position).collect::<Result<_, _>>()?;
        let is_unplaced =
            |index: &usize| history.steps[*index].end.is_some() && !history.ended.contains(index);
        let unplaced = Vec::from_iter((0..history.steps.len()).filter(is_unplaced));
        history.ended.extend(unplaced);
        history.met = met.into_iter().map(position).collect::<Result<_, _>>()?;
        Ok(history)
    }
}

impl Recorded {
    /// The name that its provider key comes from.
    pub(super) fn key_name(&self) -> Name {
        let other = self.start.as_ref().and_then(|it| it.key_name.as_deref());
        self.name.with_text(other.unwrap_or(&self.name.text))
    }

    pub(super) fn result_bytes(&self) -> usize {
        let result = self.end.as_ref().and_then(End::result);
        result.map_or(0, |result| result.len())
    }
}
