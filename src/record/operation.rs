//! What can be asked of a record, and what comes of it.

use std::{sync::Arc, time::SystemTime};

use bytes::Bytes;

use super::{
    claim::Claim,
    contents::{KeyState, Record},
    step::StepEntry,
};
use crate::store::Holder;

#[derive(Clone, Copy)]
pub(crate) enum Operation<'a> {
    Owner(&'a Claim, &'a Action),
    /// With the record that the operator found, unless that was unreadable.
    Forget(Forget, Option<&'a Record>),
    Resolve(&'a Resolution),
    Erase,
}

/// What an attempt does with its key.
#[derive(Clone)]
pub(crate) enum Action {
    Claim,
    Renew,
    RecordStep(StepEntry),
    Complete(Bytes),
    /// Moves the response that the request transaction has committed into the head.
    Fold(Bytes),
    /// Undoes the claim, which may have gone unanswered.
    Release,
    /// Gives the key up, and leaves its record for a takeover or an operator.
    Suspend,
}

/// An operator's answer for an abandoned record, and what the operator saw of that.
pub(crate) struct Resolution {
    pub(crate) seen: Record,
    pub(crate) claimed_at: SystemTime,
    pub(crate) steps: usize,
    pub(crate) response: Bytes,
    /// A token of its own, by which a second copy of its write knows the first.
    pub(crate) owner: Holder,
}

pub(crate) enum Outcome {
    /// The claim has the key, as this attempt, and with these steps.
    Acquired(u32, Vec<StepEntry>),
    /// Another operation took effect.
    Applied,
    /// A completion took effect, on a key whose record had gone.
    Restored,
    /// It took no effect, and the key holds this record or none.
    Refused(Option<Arc<Record>>),
}

/// When [`StoreAdmin::forget`](crate::store::StoreAdmin::forget) frees a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Forget {
    /// Only if the record is still in the state that the operator saw. An abandoned claim can
    /// complete at any moment, and forgetting it then would cause a second run.
    If(KeyState),
    /// Whatever the record holds, even if it is running or unreadable.
    Always,
}

impl Forget {
    /// Whether to forget a live record in this state. `None` is a record that cannot be read.
    #[must_use]
    pub fn allows(self, state: Option<KeyState>) -> bool {
        match self {
            Self::If(expected) => state == Some(expected),
            Self::Always => true,
        }
    }
}

impl Outcome {
    pub(crate) fn is_applied(&self) -> bool {
        matches!(self, Self::Applied | Self::Restored)
    }
}
