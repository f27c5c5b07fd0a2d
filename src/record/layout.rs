//! A record as the head of a row.
//!
//! ```text
//! head = 3 checksum length fields response     a big-endian CRC-32 of `length fields`; a varint
//!      | 3 "free"
//!      | 3 "free, old"                         its next record keeps the old downstream key
//! ```
//!
//! The response comes last, so that a listing needs only the start of a head. It has a checksum of
//! its own. A later version adds fields, and a field's number is never used again.

use std::{cell::Cell, num::NonZeroU16, time::Duration};

use bytes::{Buf, BufMut, Bytes};
use prost::Message;

use super::{
    contents::{Previous, Record, State, Tries},
    fingerprint::Fingerprint,
    keyring::KeyId,
    oversight::Oversight,
    route::{Host, Name, Route},
};
use crate::store::{
    Holder, StoreError,
    time::{to_micros, to_time},
};

pub(super) const FORMAT: u8 = 3;
pub(super) const FREE_OLD_HEAD: &[u8] = b"\x03free, old";
const FIELDS_OFFSET: usize = 5;

thread_local! {
    /// `Fields` must own its fingerprint, and an allocation for each write shows in the throughput.
    static SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// Why a head is no record.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Unreadable {
    Damaged,
    Newer,
}

#[derive(Message)]
struct Fields {
    #[prost(uint32, tag = "1")]
    least_reader: u32,
    #[prost(enumeration = "StoredState", tag = "2")]
    state: i32,
    #[prost(bytes = "bytes", tag = "3")]
    key: Bytes,
    #[prost(oneof = "Name", tags = "4, 18, 19, 20")]
    route: Option<Name>,
    #[prost(uint32, tag = "5")]
    target: u32,
    #[prost(bytes = "vec", tag = "6")]
    fingerprint: Vec<u8>,
    #[prost(fixed32, optional, tag = "7")]
    key_id: Option<u32>,
    #[prost(uint32, tag = "8")]
    attempt: u32,
    #[prost(fixed64, tag = "9")]
    owner: u64,
    #[prost(uint64, tag = "10")]
    response_length: u64,
    #[prost(uint64, tag = "11")]
    ttl_millis: u64,
    #[prost(bool, tag = "12")]
    is_resumable: bool,
    #[prost(uint32, tag = "13")]
    entries: u32,
    #[prost(bytes = "bytes", tag = "14")]
    last_step: Bytes,
    #[prost(uint32, optional, tag = "15")]
    previous_entries: Option<u32>,
    #[prost(fixed64, optional, tag = "16")]
    previous_owner: Option<u64>,
    #[prost(int64, optional, tag = "17")]
    began_micros: Option<i64>,
    #[prost(fixed32, optional, tag = "21")]
    host: Option<u32>,
    #[prost(bool, tag = "22")]
    has_old_downstream_key: bool,
    #[prost(bool, tag = "23")]
    keeps_request: bool,
    #[prost(message, optional, tag = "24")]
    tries: Option<Tries>,
    #[prost(bool, tag = "25")]
    has_failed: bool,
    #[prost(message, optional, boxed, tag = "30")]
    oversight: Option<Box<Oversight>>,
}

#[derive(Clone, Copy, Debug, PartialEq, prost::Enumeration)]
enum StoredState {
    Running = 1,
    Suspended = 2,
    Held = 3,
    Done = 4,
    Erased = 5,
}

pub(super) fn encode(record: &Record) -> Bytes {
    let response = record.response().map_or(&[][..], |response| response);
    let route = record.route.as_ref();
    let target = route.and_then(|route| route.target);
    let mut fingerprint = SPARE.take();
    fingerprint.clear();
    if !record.is_erased() {
        fingerprint.extend_from_slice(record.fingerprint.as_bytes());
    }
    let fields = Fields {
        least_reader: record.least_reader,
        state: i32::from(match record.state {
            State::Running => StoredState::Running,
            State::Suspended => StoredState::Suspended,
            State::Held => StoredState::Held,
            State::Done(_) => StoredState::Done,
            State::Erased => StoredState::Erased,
        }),
        key: record.key.clone(),
        route: route.map(|route| route.name.clone()),
        target: target.map_or(0, |target| target.get().into()),
        fingerprint,
        key_id: record.key_id.map(|id| u32::from_le_bytes(id.0)),
        attempt: record.attempt,
        owner: record.owner.0,
        response_length: response.len() as u64,
        ttl_millis: record.ttl.as_millis() as u64,
        is_resumable: record.is_resumable,
        entries: record.entries as u32,
        last_step: record.last_step.clone(),
        previous_entries: record.previous.map(|previous| previous.entries as u32),
        previous_owner: record.previous.and_then(|previous| Some(previous.owner?.0)),
        has_old_downstream_key: record.has_old_downstream_key,
        keeps_request: record.keeps_request,
        has_failed: record.has_failed,
        oversight: record.oversight.clone(),
        tries: Some(record.tries).filter(|tries| tries.begun > 0),
        began_micros: record.began.map(to_micros),
        host: route.and_then(|route| Some(route.host?.0)),
    };
    let length = fields.encoded_len();
    let response_offset = FIELDS_OFFSET + prost::length_delimiter_len(length) + length;
    // Exact, so that it becomes `Bytes` with no further allocation.
    let mut head = Vec::with_capacity(response_offset + response.len());
    head.put_slice(&[FORMAT, 0, 0, 0, 0]);
    // It fails only for want of room, and a `Vec` grows.
    let _ = fields.encode_length_delimited(&mut head);
    SPARE.set(fields.fingerprint);
    let checksum = crc32fast::hash(&head[FIELDS_OFFSET..]);
    head[1..FIELDS_OFFSET].copy_from_slice(&checksum.to_be_bytes());
    head.put_slice(response);
    head.into()
}

pub(super) fn decode(head: Bytes) -> Result<Record, Unreadable> {
    let (record, response_length) = decode_start(head)?;
    let is_whole = record.response().map_or(0, Bytes::len) as u64 == response_length;
    is_whole.then_some(record).ok_or(Unreadable::Damaged)
}

/// The record in a head that may be cut off within its response, and the length that this should have.
pub(super) fn decode_start(mut head: Bytes) -> Result<(Record, u64), Unreadable> {
    let response = split_off_response(&mut head).ok_or(Unreadable::Damaged)?;
    let fields = Fields::decode_length_delimited(head).or(Err(Unreadable::Damaged))?;
    let state = match StoredState::try_from(fields.state).or(Err(Unreadable::Newer))? {
        StoredState::Done => State::Done(response),
        _ if !response.is_empty() => return Err(Unreadable::Damaged),
        StoredState::Running => State::Running,
        StoredState::Suspended => State::Suspended,
        StoredState::Held => State::Held,
        StoredState::Erased => State::Erased,
    };
    let (target, host) = (NonZeroU16::new(fields.target as u16), fields.host.map(Host));
    let record = Record {
        key: fields.key,
        route: fields.route.map(|name| Route { name, target, host }),
        fingerprint: match state {
            State::Erased => Fingerprint::NONE,
            _ => Fingerprint::from_bytes(&fields.fingerprint).or(Err(Unreadable::Damaged))?,
        },
        key_id: fields.key_id.map(|id| KeyId(id.to_le_bytes())),
        state,
        attempt: fields.attempt,
        owner: Holder(fields.owner),
        previous: fields.previous_entries.map(|entries| Previous {
            owner: fields.previous_owner.map(Holder),
            entries: entries as usize,
        }),
        is_resumable: fields.is_resumable,
        ttl: Duration::from_millis(fields.ttl_millis),
        entries: fields.entries as usize,
        last_step: fields.last_step,
        began: fields.began_micros.map(to_time),
        has_old_downstream_key: fields.has_old_downstream_key,
        keeps_request: fields.keeps_request,
        has_failed: fields.has_failed,
        oversight: fields.oversight,
        tries: fields.tries.unwrap_or_default(),
        least_reader: fields.least_reader,
        is_lapsed: false,
    };
    Ok((record, fields.response_length))
}

/// Leaves in `head` what its checksum covers, if that matches.
fn split_off_response(head: &mut Bytes) -> Option<Bytes> {
    let ([FORMAT, checksum @ ..], covered) = head.split_first_chunk::<FIELDS_OFFSET>()? else {
        return None;
    };
    let length = prost::decode_length_delimiter(covered).ok()?;
    let end = length.checked_add(prost::length_delimiter_len(length))?;
    if crc32fast::hash(covered.get(..end)?).to_be_bytes() != *checksum {
        return None;
    }
    head.advance(FIELDS_OFFSET);
    Some(head.split_off(end))
}

impl From<Unreadable> for StoreError {
    fn from(unreadable: Unreadable) -> Self {
        Self::unreadable(match unreadable {
            Unreadable::Damaged => "it is damaged",
            Unreadable::Newer => "it is from a newer version",
        })
    }
}
