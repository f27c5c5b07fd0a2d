//! What can be asked of a record, and what comes of it.

use std::{
    fmt,
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use sha2::{Digest, Sha256};

use super::{
    claim::Claim,
    contents::{KeyState, Record},
    fingerprint::Fingerprint,
    found::Found,
    oversight::Intervention,
    step::StepEntry,
};
use crate::store::{Holder, time::to_micros};

#[derive(Clone, Copy)]
pub(crate) enum Operation<'a> {
    Owner(&'a Claim, &'a Action),
    /// With the record that the operator found, unless that was unreadable.
    Forget(Forget, Option<&'a Record>),
    Resolve(&'a Resolution),
    Intervene(&'a Order),
    Erase,
    Resumer(Try),
}

/// What a resumer notes of its try at a record. The attempt itself is a takeover like a retry's.
#[derive(Clone, Copy)]
pub(crate) enum Try {
    /// Counts it, if the record was left at least this long ago.
    Begins {
        after: Duration,
        resume_within: Duration,
    },
    /// It has ended, and its process lives.
    Ends { was_overdue: bool },
    /// Its request did not meet the layer, so a handler may have run unprotected.
    WentAstray,
}

/// What an attempt does with its key.
#[derive(Clone)]
pub(crate) enum Action {
    Claim,
    Renew,
    /// Appends every entry of the attempt's that has not been acknowledged, oldest first.
    RecordSteps(Vec<StepEntry>),
    Complete(Bytes),
    /// Moves the response that the request transaction has committed into the head.
    Fold(Bytes),
    /// Undoes the claim, which may have gone unanswered.
    Release,
    /// Gives the key up, and leaves its record for a takeover or an operator. It also records steps.
    Suspend(Vec<StepEntry>),
    /// The same, but for an operator alone.
    Hold(Vec<StepEntry>),
    /// Holds it, and has its retries told that it failed. As a completion, its steps would expire unseen.
    Fail(Vec<StepEntry>),
}

/// An operator's answer for an abandoned record, and what the operator saw of that.
pub(crate) struct Resolution {
    pub(crate) seen: Seen,
    pub(crate) response: Bytes,
    /// A token of its own, by which a second copy of its write knows the first.
    pub(crate) owner: Holder,
    /// Present if the operator gave a reason.
    pub(crate) intervention: Option<Intervention>,
}

/// An operator's change to an unfinished record, and what the operator saw of that.
pub(crate) struct Order {
    pub(crate) seen: Seen,
    pub(crate) command: Command,
    pub(crate) intervention: Intervention,
}

pub(crate) enum Command {
    Hold,
    Resume,
    GiveUp,
    /// Appends to the journal, or puts this in the place of its last entry.
    Amend {
        entry: StepEntry,
        replaces_last: bool,
    },
}

pub(crate) enum Outcome {
    /// The claim has the key, as this attempt.
    Acquired(u32, Inherited),
    /// Another operation took effect.
    Applied,
    /// A completion took effect, on a key whose record had gone.
    Restored,
    /// It took no effect, and the key holds this record or none.
    Refused(Option<Arc<Record>>),
}

/// What an attempt gets from those before it.
#[derive(Default)]
pub(crate) struct Inherited {
    pub(crate) steps: Vec<StepEntry>,
    /// The time since the first claim, by the store's clock.
    pub(crate) age: Duration,
    /// The record began in format 2, where a step may have run and left no entry.
    pub(crate) lacks_starts: bool,
    pub(crate) is_given_up: bool,
}

/// A record at the moment when an operator read it; see [`Entry::seen`](crate::store::Entry::seen).
///
/// It displays as a short digest, which tells it from the same record at another moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seen {
    fingerprint: Fingerprint,
    claimed_at: SystemTime,
    attempt: u32,
    state: KeyState,
    entries: usize,
    is_held: bool,
    last_intervention: Option<u64>,
}

impl Seen {
    /// `None` unless the key holds a record that can be read.
    pub(crate) fn of(found: &Found) -> Option<Self> {
        let record = found.record.as_ref().ok()?.as_ref()?;
        Some(Self {
            fingerprint: record.fingerprint,
            claimed_at: found.began()?,
            attempt: record.attempt,
            state: record.state(),
            is_held: record.is_held(),
            last_intervention: record.interventions().last().map(|it| it.token),
            // Folding a committed response takes its entry away, and changes nothing for an operator.
            entries: if record.is_resumable {
                found.step_count()
            } else {
                0
            },
        })
    }
}

impl fmt::Display for Seen {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digest = Sha256::new_with_prefix(self.fingerprint.as_bytes())
            .chain_update(to_micros(self.claimed_at).to_be_bytes())
            .chain_update(self.attempt.to_be_bytes())
            .chain_update([self.state as u8, self.is_held.into()])
            .chain_update((self.entries as u64).to_be_bytes())
            .chain_update(self.last_intervention.unwrap_or(0).to_be_bytes());
        f.write_str(&hex::encode(&digest.finalize()[..6]))
    }
}

/// When [`StoreAdmin::forget`](crate::store::StoreAdmin::forget) frees a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Forget {
    /// Only if the record is still in the state that the operator saw. An abandoned claim can
    /// complete at any moment, and forgetting it then would cause a second run.
    ///
    /// It never forgets an unfinished record that has a step, since the state does not tell which
    /// steps the operator saw.
    If(KeyState),
    /// Only if the record has the same state, attempt and steps as when the operator read it, and no
    /// operator has changed it since.
    IfUnchanged(Seen),
    /// Whatever the record holds, even if it is running or unreadable.
    Always,
}

impl Forget {
    /// Whether to forget a live record in this state. `None` is a record that cannot be read.
    #[must_use]
    pub fn allows(self, state: Option<KeyState>) -> bool {
        match self {
            Self::If(expected)
            | Self::IfUnchanged(Seen {
                state: expected, ..
            }) => state == Some(expected),
            Self::Always => true,
        }
    }
}

impl Outcome {
    pub(crate) fn is_applied(&self) -> bool {
        matches!(self, Self::Applied | Self::Restored)
    }
}
