use std::time::{Duration, SystemTime};

use bytes::Bytes;

use crate::store::{
    Claim, ClaimOutcome, Entry, Fingerprint, Forget, Owner, Ownership, Record, StepEntry,
    StorageKey,
};

#[derive(Clone)]
pub(crate) enum Operation {
    Claim(Claim),
    Renew(Claim),
    Complete(Claim, Bytes),
    Release(Claim),
    RecordStep(Claim, Box<StepEntry>),
    Suspend(Claim),
    Forget(StorageKey, Forget),
    Resolve(Box<Resolution>),
    Erase(StorageKey),
    /// Keeps a text for this long at least, under a key that no record has.
    WriteText(StorageKey, String, Duration),
    ReadText(StorageKey),
}

/// An operator's answer for an abandoned record, and what the operator saw of that.
#[derive(Clone)]
pub(crate) struct Resolution {
    key: StorageKey,
    pub(super) fingerprint: Fingerprint,
    pub(super) attempt: u32,
    pub(super) claimed_at: SystemTime,
    pub(super) steps: Option<usize>,
    /// A token of its own, by which a second copy of the operation knows the first.
    pub(super) owner: Owner,
    pub(super) response: Bytes,
}

pub(crate) enum Outcome {
    /// The claim has the key, as this attempt, and with these steps if its record is resumable.
    Acquired(u32, Option<Vec<StepEntry>>),
    /// Another operation took effect, now or when it first arrived.
    Applied,
    /// This record stands in the way.
    Found(Record),
    Text(String),
    /// There is nothing to act on, or the owner is settled.
    Ignored,
}

impl Operation {
    pub(crate) fn claim(&self) -> Option<&Claim> {
        match self {
            Self::Claim(claim)
            | Self::Renew(claim)
            | Self::Complete(claim, _)
            | Self::Release(claim)
            | Self::RecordStep(claim, _)
            | Self::Suspend(claim) => Some(claim),
            _ => None,
        }
    }

    pub(crate) fn key(&self) -> &StorageKey {
        match self {
            Self::Claim(claim)
            | Self::Renew(claim)
            | Self::Complete(claim, _)
            | Self::Release(claim)
            | Self::RecordStep(claim, _)
            | Self::Suspend(claim) => claim.storage_key(),
            Self::Resolve(resolution) => &resolution.key,
            Self::Forget(key, _)
            | Self::Erase(key)
            | Self::WriteText(key, ..)
            | Self::ReadText(key) => key,
        }
    }
}

impl Resolution {
    pub(crate) fn new(seen: &Entry, response: Bytes) -> Self {
        Self {
            key: seen.key.storage_key(),
            fingerprint: *seen.record.fingerprint(),
            attempt: seen.record.attempt(),
            claimed_at: seen.claimed_at,
            steps: seen.steps.as_ref().map(Vec::len),
            owner: Owner::new(seen.record.route_tag()),
            response,
        }
    }
}

impl Outcome {
    pub(crate) fn is_applied(&self) -> bool {
        matches!(self, Self::Applied)
    }

    pub(crate) fn into_record(self) -> Option<Record> {
        match self {
            Self::Found(record) => Some(record),
            _ => None,
        }
    }
}

impl From<Outcome> for ClaimOutcome {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Acquired(attempt, steps) => Self::Acquired { attempt, steps },
            Outcome::Found(record) => Self::held(record),
            _ => Self::settled(),
        }
    }
}

impl From<Outcome> for Ownership {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Applied => Self::Held,
            _ => Self::Lost,
        }
    }
}
