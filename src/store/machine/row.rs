use std::time::{Duration, SystemTime};

use bytes::Bytes;

use crate::store::{
    Claim, Entry, Fingerprint, KeyState, Owner, Record, SETTLED_OWNERS_KEPT, ScopedKey, StepEntry,
    StoreError,
};

/// Microseconds since the Unix epoch, on the store's clock.
pub(crate) type Micros = i64;

/// All that a store keeps for one key. The default is a key that it does not have.
#[derive(Clone, Default)]
pub(crate) struct Row<'a> {
    pub(crate) record: Option<StoredRecord<'a>>,
    /// Present if the record is resumable, oldest first.
    pub(crate) steps: Option<Vec<Step<'a>>>,
    /// Meaningful only while the record has no response.
    pub(crate) lease_ends_at: Micros,
    pub(crate) expires_at: Micros,
    /// The owners that have completed or released, oldest first.
    pub(crate) settled: Vec<Owner>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct StoredRecord<'a> {
    pub(crate) scoped_key: &'a [u8],
    pub(crate) fingerprint: Fingerprint,
    pub(crate) attempt: u32,
    pub(crate) claimed_at: Micros,
    pub(crate) owner: Option<Owner>,
    /// Who gets the key back if the owner releases its takeover.
    pub(crate) previous_owner: Option<Owner>,
    pub(crate) response: Option<&'a [u8]>,
}

#[derive(Clone, Copy)]
pub(crate) struct Step<'a> {
    pub(crate) name: &'a [u8],
    pub(crate) value: &'a [u8],
}

/// Why stored data is no [`Row`].
#[derive(Clone, Copy, Debug)]
pub(crate) enum Unreadable {
    Damaged,
    Newer,
}

impl Row<'_> {
    /// Whether to delete the row rather than write it.
    pub(crate) fn is_empty(&self) -> bool {
        self.record.is_none() && self.settled.is_empty()
    }

    /// The owner that may renew and complete.
    pub(crate) fn holder(&self) -> Option<Owner> {
        let open = self.record.filter(|record| record.response.is_none())?;
        open.owner.filter(|owner| !self.settled.contains(owner))
    }

    /// The state of the record, unless there is none or it has expired.
    pub(crate) fn state(&self, now: Micros) -> Option<KeyState> {
        let record = self.record.filter(|_| self.expires_at > now)?;
        Some(match record.response {
            Some(_) => KeyState::Completed,
            None if self.lease_ends_at > now => KeyState::Running,
            None => KeyState::Abandoned,
        })
    }

    /// The live record, as an operator sees it.
    pub(crate) fn entry(&self, now: Micros) -> Result<Option<Entry>, StoreError> {
        let (Some(stored), Some(record)) = (self.record, self.live_record(now)) else {
            return Ok(None);
        };
        let key = ScopedKey::from_bytes(stored.scoped_key)?;
        let (claimed_at, expires_at) = (to_time(stored.claimed_at)?, to_time(self.expires_at)?);
        let mut entry = Entry::new(key, record, claimed_at, expires_at);
        entry.steps = self.step_entries();
        Ok(Some(entry))
    }

    pub(super) fn step_entries(&self) -> Option<Vec<StepEntry>> {
        let copy = Bytes::copy_from_slice;
        let entry = |step: &Step<'_>| StepEntry::new(copy(step.name), copy(step.value));
        Some(self.steps.as_ref()?.iter().map(entry).collect())
    }

    pub(super) fn live_record(&self, now: Micros) -> Option<Record> {
        let (record, state) = (self.record?, self.state(now)?);
        let (fingerprint, attempt) = (record.fingerprint, record.attempt);
        let live = match record.response.map(Bytes::copy_from_slice) {
            Some(response) => Record::completed(fingerprint, attempt, response),
            None if state == KeyState::Running => Record::running(fingerprint, attempt),
            None => Record::abandoned(fingerprint, attempt),
        };
        Some(live.with_route_tag(record.owner.and_then(|owner| owner.route_tag())))
    }

    pub(super) fn start_lease(&mut self, claim: &Claim, now: Micros) {
        self.lease_ends_at = after(now, claim.lease());
        self.expires_at = after(self.lease_ends_at, claim.ttl());
    }

    pub(super) fn remove_record(&mut self) {
        (self.record, self.steps) = (None, None);
    }

    /// False if the owner is settled already, or the record is completed and so never changes.
    pub(super) fn settle(&mut self, owner: Owner) -> bool {
        let is_completed = self.record.is_some_and(|record| record.response.is_some());
        if is_completed || self.settled.contains(&owner) {
            return false;
        }
        if self.settled.len() >= SETTLED_OWNERS_KEPT {
            self.settled.remove(0);
        }
        self.settled.push(owner);
        true
    }
}

impl<'a> StoredRecord<'a> {
    pub(super) fn first(claim: &'a Claim, now: Micros) -> Self {
        Self {
            scoped_key: claim.key().as_bytes(),
            fingerprint: *claim.fingerprint(),
            attempt: 1,
            claimed_at: now,
            owner: Some(claim.owner()),
            previous_owner: None,
            response: None,
        }
    }
}

impl From<Unreadable> for StoreError {
    fn from(unreadable: Unreadable) -> Self {
        Self::unreadable(match unreadable {
            Unreadable::Damaged => "it is damaged",
            Unreadable::Newer => "it is from a newer version",
        })
    }
}

pub(super) fn after(time: Micros, duration: Duration) -> Micros {
    time.saturating_add(duration.as_micros() as Micros)
}

pub(crate) fn to_micros(time: SystemTime) -> Micros {
    let since_epoch = time.duration_since(SystemTime::UNIX_EPOCH);
    since_epoch.unwrap_or_default().as_micros() as Micros
}

/// A time before the year 10000, which every calendar library can print.
pub(crate) fn to_time(time: Micros) -> Result<SystemTime, Unreadable> {
    match time {
        0..253_000_000_000_000_000 => {
            Ok(SystemTime::UNIX_EPOCH + Duration::from_micros(time.unsigned_abs()))
        }
        _ => Err(Unreadable::Damaged),
    }
}
