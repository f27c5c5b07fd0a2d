//! What the old layouts have in common, and the record that it stands for.

use std::{num::NonZeroU16, time::SystemTime};

use bytes::{Buf, Bytes};

use crate::{
    record::{
        contents::{Record, State},
        fingerprint::Fingerprint,
        route::{Name, Route},
        step::StepEntry,
    },
    store::{Holder, ScopedKey, Times},
};

/// A route's tag is this, a CRC-32 of its text, and the 16 bits of its target.
pub(super) const MARK: &[u8] = b"rt";

/// What a key held, in any of the old layouts.
pub(super) enum Old {
    Record(Fields),
    /// No record, but the owners that had released the key, or the text of a route.
    Marker(Bytes),
}

pub(super) struct Fields {
    pub(super) is_resumable: bool,
    /// All zeros for nobody. Its first half alone is zeros once the owner has suspended.
    pub(super) owner: [u8; 16],
    pub(super) attempt: u32,
    pub(super) began: SystemTime,
    pub(super) fingerprint: Bytes,
    /// In format 2, the steps and then the scoped key.
    pub(super) key: Bytes,
    /// Those that PostgreSQL kept in a table.
    pub(super) steps: Vec<StepEntry>,
    pub(super) progress: Progress,
}

/// How much of a head there is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Extent {
    Whole,
    Start,
}

pub(super) enum Progress {
    /// The lease, unless the row came without its times.
    Open(Option<Times>),
    Completed(Bytes),
}

impl Fields {
    pub(super) fn into_record(mut self) -> Option<(Record, Vec<StepEntry>)> {
        if self.is_resumable {
            self.take_steps_from_key()?;
        }
        let mut token = &self.owner[..];
        let (owner, route) = (token.get_u64(), route_in(token));
        let fingerprint = Fingerprint::from_bytes(&self.fingerprint).ok()?;
        let mut record = Record {
            route,
            attempt: Some(self.attempt).filter(|attempt| *attempt > 0)?,
            is_resumable: self.is_resumable,
            began: Some(self.began),
            has_old_downstream_key: true,
            ..Record::new(self.key, fingerprint, Holder(owner))
        };
        match self.progress {
            Progress::Completed(_) if fingerprint == Fingerprint::NONE => {
                record.state = State::Erased;
            }
            Progress::Completed(response) => record.state = State::Done(response),
            Progress::Open(None) => {}
            Progress::Open(Some(times)) => {
                let lease_ends = times.lease_ends?;
                record.ttl = times.expires.duration_since(lease_ends).ok()?;
                match owner {
                    0 => record.state = State::Suspended,
                    _ => record.is_lapsed = lease_ends <= times.now,
                }
            }
        }
        Some((record, self.steps))
    }

    fn take_steps_from_key(&mut self) -> Option<()> {
        let field = &mut self.key;
        let count = field.try_get_u32().ok()?;
        let mut next = || {
            let length = field.try_get_u32().ok()? as usize;
            (length <= field.len()).then(|| field.split_to(length))
        };
        for _ in 0..count {
            self.steps.push(StepEntry::new(next()?, next()?));
        }
        // A count that is too low would hide steps. It leaves them in front of the key.
        ScopedKey::from_bytes(field).ok().map(drop)
    }
}

fn route_in(tag: &[u8]) -> Option<Route> {
    let mut tag = tag.strip_prefix(MARK)?;
    Some(Route {
        name: Name::Checksum(tag.try_get_u32().ok()?),
        target: NonZeroU16::new(tag.try_get_u16().ok()?),
        host: None,
    })
}
