//! A step as it is stored. Each entry's value is in an envelope.
//!
//! | Entry's name | Payload |
//! |---|---|
//! | `=` and the step's name | its result, as JSON |
//! | `>` and the step's name | the number of the attempt that started a `once` step, as a big-endian u32 |

use std::fmt;

use bytes::Bytes;

use crate::{
    admin::Entry,
    record::{Claim, StepEntry, envelope::Envelopes},
    store::StoreError,
};

const RESULT: u8 = b'=';
const START: u8 = b'>';

/// Each step's name and, unless it has only started, its result; oldest first.
pub(in crate::engine) type Recorded = Vec<(String, Option<Bytes>)>;

/// What a resumable record says about one of its steps, for operators' tools.
///
/// A `run` or `transaction` step is recorded only when it ends. [`Entry::step_key`] gives the key of
/// one that was interrupted.
#[derive(Clone)]
#[non_exhaustive]
pub struct StoredStep {
    /// The step's name.
    pub name: String,
    /// What the step got from [`Step::key`](crate::Step::key).
    pub key: String,
    /// Its result, as JSON. It is `None` for a `once` step that started and did not end.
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
        let recorded = open_all(&entry.envelopes()?, entries)?;
        let step = |(name, result): (String, _)| {
            let key = entry.step_key(&name)?;
            Ok(Self { name, key, result })
        };
        recorded.into_iter().map(step).collect()
    }
}

impl fmt::Debug for StoredStep {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoredStep")
            .field("name", &self.name)
            .field("key", &self.key)
            .field("result_length", &self.result.as_ref().map(Bytes::len))
            .finish()
    }
}

pub(super) fn start(claim: &Claim, name: &str, attempt: u32) -> StepEntry {
    let name = [&[START], name.as_bytes()].concat();
    wrap(claim, name, attempt.to_be_bytes().into())
}

pub(super) fn result(claim: &Claim, name: &str, json: Vec<u8>) -> StepEntry {
    wrap(claim, result_name(name), json)
}

pub(super) fn result_name(name: &str) -> Vec<u8> {
    [&[RESULT], name.as_bytes()].concat()
}

fn wrap(claim: &Claim, name: Vec<u8>, payload: Vec<u8>) -> StepEntry {
    let value = Envelopes::of_claim(claim).wrap(&name, payload);
    StepEntry::new(name.into(), value)
}

pub(in crate::engine) fn open_all(
    envelopes: &Envelopes<'_>,
    entries: &[StepEntry],
) -> Result<Recorded, StoreError> {
    let mut recorded = Recorded::new();
    for entry in entries {
        let payload = envelopes.open(&entry.name, &entry.value)?;
        let (result, name) = match entry
            .name
            .split_first()
            .map(|(kind, name)| (*kind, str::from_utf8(name)))
        {
            Some((RESULT, Ok(name))) => (Some(payload), name),
            Some((START, Ok(name))) => (None, name),
            _ => return Err(StoreError::unreadable("it has a step of an unknown kind")),
        };
        match recorded.iter_mut().find(|(known, _)| known == name) {
            Some((_, known)) => *known = known.take().or(result),
            None => recorded.push((name.to_owned(), result)),
        }
    }
    Ok(recorded)
}
