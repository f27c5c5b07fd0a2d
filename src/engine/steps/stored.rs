use std::{
    collections::HashMap,
    fmt,
    time::{Duration, SystemTime},
};

use bytes::Bytes;

use super::{
    entry::{End, Kind, Note},
    history::{History, Recorded},
};
use crate::{admin::Entry, engine::value, store::StoreError};

/// What a resumable record says about one of its steps, for operators' tools.
///
/// A `transaction` step is there only once it has committed. So is a `run` step of version 0.1, and
/// [`Entry::step_key`] gives the key of one that was interrupted.
#[derive(Clone)]
#[non_exhaustive]
pub struct StoredStep {
    /// The step's name.
    pub name: String,
    /// Whether it is one of [`Steps::undo`](crate::Steps::undo).
    pub is_undo: bool,
    /// What the step got from [`Step::key`](crate::Step::key).
    pub key: String,
    /// Its result, as JSON. It is `None` for a step that started and has none.
    pub result: Option<Bytes>,
    /// How far it came.
    pub progress: StepProgress,
    /// When it first began. Version 0.1 kept no times, and an operator's step has no start.
    pub began_at: Option<SystemTime>,
    /// When its end was recorded.
    pub ended_at: Option<SystemTime>,
}

/// How far a recorded step came. One that never began is not in its record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StepProgress {
    /// It began and has no end, so it may have taken effect.
    UnderWay,
    /// It was under way, and a later attempt got [`Once::Unknown`](crate::Once::Unknown).
    Unknown,
    /// It ran to its end, but its result could not be kept.
    Unkept,
    /// It has a result.
    Done,
}

impl StoredStep {
    /// Decodes the steps of a listed record. There are none unless it is resumable.
    ///
    /// # Errors
    ///
    /// If a step is damaged or from a newer version, or is encrypted and the entry lacks its key.
    pub fn from_entry(entry: &Entry) -> Result<Vec<Self>, StoreError> {
        let Some(entries @ [_, ..]) = entry.steps.as_deref() else {
            return Ok(Vec::new());
        };
        let envelopes = entry.envelopes()?;
        let history = History::open(&envelopes, entries)?;
        let mut end_ages = HashMap::new();
        // The kinds of format 2 are no letters, and have no times.
        for entry in entries
            .iter()
            .filter(|it| it.name.first().is_some_and(u8::is_ascii_alphabetic))
        {
            if let (name, Kind::End, note) = Note::open(&envelopes, entry)? {
                end_ages.insert(name, note.age);
            }
        }
        let time = |age: u64| entry.claimed_at.checked_add(Duration::from_millis(age));
        let (record, digest) = (entry.key.storage_key(), entry.short_digest()?);
        let step = |step: Recorded| Self {
            key: step.key_name().provider_key(&record, &digest),
            result: step.end.as_ref().and_then(End::result).map(value::json),
            progress: match step.end {
                None => StepProgress::UnderWay,
                Some(End::Unknown(())) => StepProgress::Unknown,
                Some(End::Unkept(())) => StepProgress::Unkept,
                Some(End::Result(_)) => StepProgress::Done,
            },
            began_at: (step.start.filter(|start| start.attempt > 0)).and_then(|it| time(it.age)),
            ended_at: (step.end.and(end_ages.get(&step.name))).and_then(|age| time(*age)),
            is_undo: step.name.is_undo,
            name: step.name.text,
        };
        Ok(history.steps.into_iter().map(step).collect())
    }
}

impl fmt::Debug for StoredStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoredStep")
            .field("name", &self.name)
            .field("is_undo", &self.is_undo)
            .field("key", &self.key)
            .field("result_length", &self.result.as_ref().map(Bytes::len))
            .finish()
    }
}
