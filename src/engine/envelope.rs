//! The envelope of what a store keeps: a version byte, the payload, and a big-endian CRC-32.
//!
//! The checksum also covers the storage key, the fingerprint and a step's name, so what was damaged,
//! or filed under another key, request or step, is refused rather than replayed.

use bytes::Bytes;

use crate::store::{Claim, Entry, Fingerprint, Record, StorageKey, StoreError};

const VERSION: u8 = 1;

/// The name of the part of a record that is not a step.
const RESPONSE: &[u8] = b"";

/// The whole payload of work that panicked or failed. The first byte of any payload is its kind, and
/// this kind is the same for every sort of work, so that the engine can store it by itself.
pub(crate) const FAILED: u8 = 3;

/// How much longer than its payload an envelope is.
pub(crate) const OVERHEAD: usize = 5;

pub(super) fn wrap(claim: &Claim, payload: Vec<u8>) -> Bytes {
    wrap_part(claim, RESPONSE, payload)
}

/// The same for an operator's answer.
pub(crate) fn wrap_for(entry: &Entry, payload: Vec<u8>) -> Bytes {
    enclose(
        &entry.key.storage_key(),
        entry.record.fingerprint(),
        RESPONSE,
        payload,
    )
}

pub(super) fn wrap_part(claim: &Claim, name: &[u8], payload: Vec<u8>) -> Bytes {
    enclose(claim.storage_key(), claim.fingerprint(), name, payload)
}

fn enclose(
    key: &StorageKey,
    fingerprint: &Fingerprint,
    name: &[u8],
    mut payload: Vec<u8>,
) -> Bytes {
    payload.insert(0, VERSION);
    let checksum = checksum(key, fingerprint, name, &payload);
    payload.extend_from_slice(&checksum);
    payload.into()
}

/// The record's payload, if it is completed.
pub(crate) fn open(key: &StorageKey, record: &Record) -> Result<Option<Bytes>, StoreError> {
    let open = |envelope| open_part(key, record.fingerprint(), RESPONSE, envelope);
    record.response().map(open).transpose()
}

pub(super) fn open_part(
    key: &StorageKey,
    fingerprint: &Fingerprint,
    name: &[u8],
    envelope: &Bytes,
) -> Result<Bytes, StoreError> {
    if let Some(version) = envelope.first().filter(|version| **version > VERSION) {
        let cause = format!("its format is {version}, and this version reads up to {VERSION}");
        return Err(StoreError::unreadable(cause));
    }
    match envelope.split_last_chunk() {
        Some((covered @ [VERSION, ..], stored))
            if *stored == checksum(key, fingerprint, name, covered) =>
        {
            Ok(envelope.slice(1..covered.len()))
        }
        _ => Err(StoreError::unreadable("its checksum does not match")),
    }
}

fn checksum(key: &StorageKey, fingerprint: &Fingerprint, name: &[u8], covered: &[u8]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(key.as_bytes());
    hasher.update(fingerprint.as_bytes());
    hasher.update(name);
    hasher.update(covered);
    hasher.finalize().to_be_bytes()
}
