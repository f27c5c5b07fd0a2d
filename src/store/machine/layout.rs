//! A row as one string of bytes, for Redis, the memory store and the adapter.
//!
//! | Offset | Length | Field; numbers are big-endian |
//! |---|---|---|
//! | 0 | 1 | version: 1, or 2 for a resumable record |
//! | 1 | 1 | kind: `O` open, `C` completed |
//! | 2 | 16 | owner, or zeros for nobody |
//! | 18 | 4 | attempt |
//! | 22 | 8 | first claim, in Unix milliseconds |
//! | 30 | 4 | CRC-32 of version 2's version, of the kind and of the next four fields |
//! | 34 | 33 | fingerprint |
//! | 67 | 8 | open: the TTL in milliseconds; completed: the length of the response |
//! | 75 | 4 | length of the scoped key |
//! | 79 | | scoped key, in version 2 after the [steps](super::steps) |
//! | | | open: the previous owner, then the settled ones; completed: the response |
//!
//! The expiry is kept beside these bytes, and an open record's lease ends one TTL before it. A key
//! with settled owners but no record holds version 1, `Released`, and those owners.

use bytes::{Buf, BufMut};

use super::{
    row::{Micros, Row, StoredRecord, Unreadable},
    steps,
};
use crate::store::{Fingerprint, Owner};

const ORDINARY: u8 = 1;
const RESUMABLE: u8 = 2;
const OPEN: u8 = b'O';
const COMPLETED: u8 = b'C';
const RELEASED: &[u8] = b"\x01Released";
const NOBODY: Owner = Owner::from_bytes([0; 16]);
pub(crate) const CHECKSUM_OFFSET: usize = 30;
const FINGERPRINT_OFFSET: usize = 34;
pub(crate) const HEAD_LENGTH: usize = 79;

pub(crate) fn encode(row: &Row<'_>) -> Vec<u8> {
    let mut value = encode_unchecked(row);
    if let Some(checksum) = row.record.and_then(|_| checksum(&value)) {
        value[CHECKSUM_OFFSET..FINGERPRINT_OFFSET].copy_from_slice(&checksum);
    }
    value
}

pub(crate) fn decode(value: &[u8], expires_at: Micros) -> Result<Row<'_>, Unreadable> {
    if value.first() > Some(&RESUMABLE) {
        return Err(Unreadable::Newer);
    }
    let row = decode_unchecked(value, expires_at).ok_or(Unreadable::Damaged)?;
    if row.record.is_some() && !is_intact(value) {
        return Err(Unreadable::Damaged);
    }
    Ok(row)
}

/// The ordinary record at the start of a value, which may be cut off after the scoped key.
#[cfg(feature = "redis-base")]
pub(crate) fn decode_start(value: &[u8]) -> Option<StoredRecord<'_>> {
    let (record, _) = decode_head(value)?;
    (value[0] == ORDINARY && is_intact(value)).then_some(record)
}

/// Leaves the checksum zero, for bytes that never leave the process.
pub(crate) fn encode_unchecked(row: &Row<'_>) -> Vec<u8> {
    let settled = row.settled.iter().flat_map(Owner::as_bytes);
    let Some(record) = row.record else {
        return RELEASED.iter().chain(settled).copied().collect();
    };
    let ttl = row.expires_at.saturating_sub(row.lease_ends_at) / 1000;
    let (kind, measure, tail_length) = match record.response {
        Some(response) => (COMPLETED, response.len() as u64, response.len()),
        None => (OPEN, ttl as u64, 16 * (1 + row.settled.len())),
    };
    let version = row.steps.as_ref().map_or(ORDINARY, |_| RESUMABLE);
    let scoped_key = steps::pack(record.scoped_key, row.steps.as_deref());
    let mut value = Vec::with_capacity(HEAD_LENGTH + scoped_key.len() + tail_length);
    value.put_slice(&[version, kind]);
    value.put_slice(record.owner.unwrap_or(NOBODY).as_bytes());
    value.put_u32(record.attempt);
    value.put_i64(record.claimed_at / 1000);
    value.put_u32(0);
    value.put_slice(record.fingerprint.as_bytes());
    value.put_u64(measure);
    value.put_u32(scoped_key.len() as u32);
    value.put_slice(&scoped_key);
    if let Some(response) = record.response {
        value.put_slice(response);
    } else {
        // Version 0.1.0 would hand the key back to this owner without checking that it is settled.
        let previous = (record.previous_owner).filter(|owner| !row.settled.contains(owner));
        value.put_slice(previous.unwrap_or(NOBODY).as_bytes());
        value.extend(settled);
    }
    value
}

pub(crate) fn decode_unchecked(value: &[u8], expires_at: Micros) -> Option<Row<'_>> {
    let mut row = Row {
        expires_at,
        ..Row::default()
    };
    if let Some(settled) = value.strip_prefix(RELEASED) {
        row.settled = Owner::list(settled).filter(|owners| !owners.is_empty())?;
        return Some(row);
    }
    let (mut record, measure) = decode_head(value)?;
    if record.response.is_none() {
        let tail = &value[HEAD_LENGTH + record.scoped_key.len()..];
        let (previous, settled) = tail.split_first_chunk()?;
        record.previous_owner = somebody(*previous);
        row.settled = Owner::list(settled)?;
        row.lease_ends_at = expires_at.checked_sub(measure.checked_mul(1000)?)?;
    }
    row.record = Some(record);
    if value[0] == RESUMABLE {
        steps::unpack(&mut row)?;
    }
    (record.response)
        .is_none_or(|response| response.len() as i64 == measure)
        .then_some(row)
}

/// The record, and the number at offset 67.
fn decode_head(value: &[u8]) -> Option<(StoredRecord<'_>, i64)> {
    let ([ORDINARY | RESUMABLE, kind @ (OPEN | COMPLETED), head @ ..], rest) =
        value.split_at_checked(HEAD_LENGTH)?
    else {
        return None;
    };
    let (owner, mut head) = head.split_first_chunk()?;
    let (attempt, claimed_at, _checksum) = (head.get_u32(), head.get_i64(), head.get_u32());
    let (fingerprint, mut head) = head.split_at(33);
    let measure = head.get_i64();
    let (scoped_key, tail) = rest.split_at_checked(head.get_u32() as usize)?;
    let record = StoredRecord {
        scoped_key,
        fingerprint: Fingerprint::from_bytes(fingerprint).ok()?,
        attempt,
        claimed_at: claimed_at.saturating_mul(1000),
        owner: somebody(*owner),
        previous_owner: None,
        response: (*kind == COMPLETED).then_some(tail),
    };
    (attempt > 0).then_some((record, measure))
}

fn somebody(bytes: [u8; 16]) -> Option<Owner> {
    Some(Owner::from_bytes(bytes)).filter(|owner| *owner != NOBODY)
}

fn is_intact(value: &[u8]) -> bool {
    checksum(value).is_some_and(|it| it == value[CHECKSUM_OFFSET..FINGERPRINT_OFFSET])
}

fn checksum(value: &[u8]) -> Option<[u8; 4]> {
    let key_length = value.get(HEAD_LENGTH - 4..)?.try_get_u32().ok()?;
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&value[usize::from(value[0] == ORDINARY)..2]);
    hasher.update(value.get(FINGERPRINT_OFFSET..HEAD_LENGTH + key_length as usize)?);
    Some(hasher.finalize().to_be_bytes())
}
