//! Tells the old layouts apart.

use bytes::Bytes;

use super::{
    columns,
    fields::{Extent, Old},
    value,
};
use crate::{
    record::{contents::Record, layout::Unreadable, step::StepEntry},
    store::{Times, old_columns::OldColumns},
};

/// The record and its steps, or `None` for a key that is free.
pub(in crate::record) fn decode(
    head: &Bytes,
    times: Option<&Times>,
) -> Result<Option<(Record, Vec<StepEntry>)>, Unreadable> {
    match parse(head, times, Extent::Whole)? {
        Old::Record(fields) => fields.into_record().map(Some).ok_or(Unreadable::Damaged),
        Old::Marker(_) => Ok(None),
    }
}

/// The record in a head that may be cut off after its key.
pub(in crate::record) fn decode_start(head: &Bytes, times: Option<&Times>) -> Option<Record> {
    match parse(head, times, Extent::Start).ok()? {
        Old::Record(fields) => Some(fields.into_record()?.0),
        Old::Marker(_) => None,
    }
}

pub(super) fn parse(
    head: &Bytes,
    times: Option<&Times>,
    extent: Extent,
) -> Result<Old, Unreadable> {
    match head.first() {
        Some(&OldColumns::FIRST_BYTE) => columns::parse(head.slice(1..), times, extent),
        Some(3..) => Err(Unreadable::Newer),
        _ => value::parse(head, times, extent).ok_or(Unreadable::Damaged),
    }
}
