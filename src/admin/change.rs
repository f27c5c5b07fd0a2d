//! An operator's changes to an unfinished record, and which records each is for.

use serde::de::IgnoredAny;

use super::{Entry, apply, read};
use crate::{
    engine::amend,
    record::{Command, Intervention, KeyState, Operation, Order, Waiting},
    store::{Store, StoreError},
};

/// Why an operator's change was not made.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ChangeError {
    /// The record is no longer as the operator saw it.
    #[error("the record changed after it was read")]
    Changed,
    /// It has completed, or been erased.
    #[error("the record has completed")]
    Completed,
    /// Its handler is running.
    #[error("the record is running; hold it first")]
    Running,
    /// Only a held record's steps can be changed.
    #[error("the record is not held; hold it first")]
    NotHeld,
    /// It has no steps, and no handler that could undo them.
    #[error("the record is not resumable")]
    NotResumable,
    /// There is nothing to clear.
    #[error("the record has no step of this name")]
    NoSuchStep,
    /// The handler may have acted on the step's end.
    #[error("the record has entries after this step's end, which may depend on it")]
    HasLaterEntries,
    /// The undo may depend on what the forward steps gave.
    #[error("an undo has begun, so only an undo step or an added one can be changed")]
    UndoHasBegun,
    /// No step can have this name.
    #[error("a step's name has 1 to 255 bytes")]
    InvalidName,
    /// The result does not parse.
    #[error("the result is not JSON")]
    InvalidResult,
    /// The store failed, and **the change may have been made**. Or the steps cannot be read.
    #[error(transparent)]
    Store(#[from] StoreError),
}

/// Names the step that an operator changes, as [`StoredStep`](crate::StoredStep) does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StepName<'a> {
    /// An ordinary step.
    Forward(&'a str),
    /// One that the handler declares as [added](crate::Steps::added), which the record cannot tell
    /// until it has begun.
    Added(&'a str),
    /// One of [`Steps::undo`](crate::Steps::undo).
    Undo(&'a str),
}

pub(super) enum Change<'a> {
    Hold,
    Resume,
    GiveUp,
    SetStep(StepName<'a>, &'a str),
    ClearStep(StepName<'a>),
}

pub(super) async fn make(
    store: &(impl Store + ?Sized),
    seen: &Entry,
    change: Change<'_>,
    reason: &str,
) -> Result<(), ChangeError> {
    let order = Order {
        seen: seen.seen(),
        command: change.command(seen)?,
        intervention: Intervention::new(&change.describe(), reason),
    };
    let key = &seen.key.storage_key();
    let found = read(store, key).await?;
    let is_applied = apply(store, key, found, Operation::Intervene(&order)).await?;
    is_applied.then_some(()).ok_or(ChangeError::Changed)
}

impl Change<'_> {
    /// It is enough to check what was `seen`, since the write is on the condition that this still holds.
    fn command(&self, seen: &Entry) -> Result<Command, ChangeError> {
        let (record, state) = (&seen.record, seen.record.state());
        match *self {
            _ if state == KeyState::Completed => Err(ChangeError::Completed),
            Self::Hold => Ok(Command::Hold),
            _ if state == KeyState::Running => Err(ChangeError::Running),
            Self::Resume if record.waiting().is_none() => Err(ChangeError::NotResumable),
            Self::Resume => Ok(Command::Resume),
            _ if !record.is_resumable => Err(ChangeError::NotResumable),
            Self::GiveUp => Ok(Command::GiveUp),
            _ if record.waiting() != Some(Waiting::Held) => Err(ChangeError::NotHeld),
            Self::SetStep(step, json) => {
                serde_json::from_str::<IgnoredAny>(json).or(Err(ChangeError::InvalidResult))?;
                amend(seen, step, Some(json))
            }
            Self::ClearStep(step) => amend(seen, step, None),
        }
    }

    fn describe(&self) -> String {
        let (command, step) = match *self {
            Self::Hold => return "hold".into(),
            Self::Resume => return "resume".into(),
            Self::GiveUp => return "give-up".into(),
            Self::SetStep(step, _) => ("step set", step),
            Self::ClearStep(step) => ("step clear", step),
        };
        match step {
            StepName::Undo(name) => format!("{command} --undo {name}"),
            StepName::Forward(name) | StepName::Added(name) => format!("{command} {name}"),
        }
    }
}
