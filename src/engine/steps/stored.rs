use std::fmt;

use bytes::Bytes;

use super::{
    entry::End,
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
        let history = History::open(&entry.envelopes()?, entries)?;
        let (record, digest) = (entry.key.storage_key(), entry.short_digest()?);
        let step = |step: Recorded| Self {
            key: step.key_name().provider_key(&record, &digest),
            result: step.end.as_ref().and_then(End::result).map(value::json),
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
