//! The envelope of what a store keeps: a version byte, the payload, and a big-endian CRC-32.
//!
//! The checksum also covers the storage key and the fingerprint, so a response that was damaged,
//! or filed under another key or request, is refused rather than replayed.

use bytes::Bytes;

use crate::store::{Claim, Fingerprint, Record, StorageKey, StoreError};

const VERSION: u8 = 1;

/// The whole payload of work that panicked or failed. The first byte of any payload is its kind, and
/// this kind is the same for every sort of work, so that the engine can store it by itself.
pub(crate) const FAILED: u8 = 3;

/// How much longer than its payload an envelope is.
pub(crate) const OVERHEAD: usize = 5;

pub(super) fn wrap(claim: &Claim, mut payload: Vec<u8>) -> Bytes {
    payload.insert(0, VERSION);
    let checksum = checksum(claim.storage_key(), claim.fingerprint(), &payload);
    payload.extend_from_slice(&checksum);
    payload.into()
}

/// The record's payload, if it is completed.
pub(crate) fn open(key: &StorageKey, record: &Record) -> Result<Option<Bytes>, StoreError> {
    let Some(envelope) = record.response() else {
        return Ok(None);
    };
    if let Some(version) = envelope.first().filter(|version| **version > VERSION) {
        let cause = format!("its format is {version}, and this version reads up to {VERSION}");
        return Err(StoreError::unreadable(cause));
    }
    match envelope.split_last_chunk() {
        Some((covered @ [VERSION, ..], stored))
            if *stored == checksum(key, record.fingerprint(), covered) =>
        {
            Ok(Some(envelope.slice(1..covered.len())))
        }
        _ => Err(StoreError::unreadable("its checksum does not match")),
    }
}

fn checksum(key: &StorageKey, fingerprint: &Fingerprint, covered: &[u8]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(key.as_bytes());
    hasher.update(fingerprint.as_bytes());
    hasher.update(covered);
    hasher.finalize().to_be_bytes()
}
