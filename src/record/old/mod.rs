//! Reads the records of formats 1 and 2, wherever they were kept. Nothing writes them.
//!
//! They had no field for a route, for steps or for being erased:
//!
//! - The second half of the owner's token is a tag for the route; see [`routes`].
//! - In format 2, the resumable one, the steps stand in front of the scoped key, as
//!   `count *(length name length value)`, in big-endian numbers of four bytes.
//! - An erased record is a completed one whose fingerprint is all zeros.

mod columns;
mod routes;
mod value;

use std::time::SystemTime;

use bytes::{Buf, Bytes};
pub(crate) use routes::RouteNames;

use super::{
    contents::{Record, State},
    fingerprint::Fingerprint,
    layout::Unreadable,
    step::StepEntry,
};
use crate::store::{Holder, ScopedKey, Times, old_columns::OldColumns};

/// What a key held, in any of the old layouts.
enum Old {
    Record(Fields),
    /// No record, but the owners that had released the key, or the text of a route.
    Marker(Bytes),
}

struct Fields {
    is_resumable: bool,
    /// All zeros for nobody. Its first half alone is zeros once the owner has suspended.
    owner: [u8; 16],
    attempt: u32,
    began: SystemTime,
    fingerprint: Bytes,
    /// In format 2, the steps and then the scoped key.
    key: Bytes,
    /// Those that PostgreSQL kept in a table.
    steps: Vec<StepEntry>,
    progress: Progress,
}

/// How much of a head there is.
#[derive(Clone, Copy, PartialEq)]
enum Extent {
    Whole,
    Start,
}

enum Progress {
    /// The lease, unless the row came without its times.
    Open(Option<Times>),
    Completed(Bytes),
}

/// The record and its steps, or `None` for a key that is free.
pub(super) fn decode(
    head: &Bytes,
    times: Option<&Times>,
) -> Result<Option<(Record, Vec<StepEntry>)>, Unreadable> {
    match parse(head, times, Extent::Whole)? {
        Old::Record(fields) => fields.into_record().map(Some).ok_or(Unreadable::Damaged),
        Old::Marker(_) => Ok(None),
    }
}

/// The record in a head that may be cut off after its key.
pub(super) fn decode_start(head: &Bytes, times: Option<&Times>) -> Option<Record> {
    match parse(head, times, Extent::Start).ok()? {
        Old::Record(fields) => Some(fields.into_record()?.0),
        Old::Marker(_) => None,
    }
}

fn parse(head: &Bytes, times: Option<&Times>, extent: Extent) -> Result<Old, Unreadable> {
    match head.first() {
        Some(&OldColumns::FIRST_BYTE) => columns::parse(head.slice(1..), times, extent),
        Some(3..) => Err(Unreadable::Newer),
        _ => value::parse(head, times, extent).ok_or(Unreadable::Damaged),
    }
}

impl Fields {
    fn into_record(mut self) -> Option<(Record, Vec<StepEntry>)> {
        if self.is_resumable {
            self.take_steps_from_key()?;
        }
        let mut token = &self.owner[..];
        let (owner, route) = (token.get_u64(), routes::in_tag(token));
        let fingerprint = Fingerprint::from_bytes(&self.fingerprint).ok()?;
        let mut record = Record {
            route,
            attempt: Some(self.attempt).filter(|attempt| *attempt > 0)?,
            is_resumable: self.is_resumable,
            began: Some(self.began),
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
