//! An old value of Redis, or of a store that was built on the `Adapter` of version 0.1.
//!
//! | Offset | Length | Field; numbers are big-endian |
//! |---|---|---|
//! | 0 | 1 | format: 1, or 2 for a resumable record |
//! | 1 | 1 | kind: `O` open, `C` completed |
//! | 2 | 16 | owner |
//! | 18 | 4 | attempt |
//! | 22 | 8 | first claim, in Unix milliseconds |
//! | 30 | 4 | CRC-32 of format 2's first byte, of the kind and of the next four fields |
//! | 34 | 33 | fingerprint |
//! | 67 | 8 | open: the TTL in milliseconds; completed: the length of the response |
//! | 75 | 4 | length of the next field |
//! | 79 | | scoped key |
//! | | | open: the previous owner and the settled ones, 16 bytes each; completed: the response |
//!
//! An open record's lease ends one TTL before its expiry. A marker is the byte 1, `Released`, and
//! settled owners. The adapter added the expiry in Unix microseconds and a CRC-32 of it all, and for
//! a forgotten key wrote only those.

use std::time::Duration;

use bytes::{Buf, Bytes};

use super::fields::{Extent, Fields, Old, Progress};
use crate::store::{Times, time::to_time};

const MARKER: &[u8] = b"\x01Released";
const FINGERPRINT_OFFSET: usize = 34;
const KEY_OFFSET: usize = 79;

/// A value's lengths leave no room for the adapter's twelve bytes, so at most one reading fits.
pub(super) fn parse(value: &Bytes, times: Option<&Times>, extent: Extent) -> Option<Old> {
    parse_exactly(value, times, extent).or_else(|| parse_adapters(value, times))
}

fn parse_adapters(value: &Bytes, times: Option<&Times>) -> Option<Old> {
    let (covered, checksum) = value.split_last_chunk()?;
    let (inner, expires) = covered.split_last_chunk()?;
    if crc32fast::hash(covered).to_be_bytes() != *checksum {
        return None;
    }
    let expires = to_time(i64::from_be_bytes(*expires));
    let times = times.map(|times| Times { expires, ..*times });
    if inner.is_empty() || times.is_some_and(|times| expires <= times.now) {
        return Some(Old::Marker(Bytes::new()));
    }
    parse_exactly(&value.slice(..inner.len()), times.as_ref(), Extent::Whole)
}

fn parse_exactly(value: &Bytes, times: Option<&Times>, extent: Extent) -> Option<Old> {
    let are_owners = |bytes: &[u8]| !bytes.is_empty() && bytes.len().is_multiple_of(16);
    if let Some(settled) = value.strip_prefix(MARKER) {
        return are_owners(settled).then(|| Old::Marker(value.slice(MARKER.len()..)));
    }
    let ([format @ (1 | 2), kind, head @ ..], rest) = value.split_at_checked(KEY_OFFSET)? else {
        return None;
    };
    let (owner, mut head) = head.split_first_chunk()?;
    let (attempt, began, checksum) = (head.get_u32(), head.get_i64(), head.get_u32());
    let (fingerprint, mut head) = head.split_at(33);
    let measure = head.get_u64();
    let (key, tail) = rest.split_at_checked(head.get_u32() as usize)?;

    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&value[usize::from(*format == 1)..2]);
    hasher.update(&value[FINGERPRINT_OFFSET..KEY_OFFSET + key.len()]);
    if hasher.finalize() != checksum {
        return None;
    }
    let with_lease = |times: &Times| Times {
        lease_ends: times.expires.checked_sub(Duration::from_millis(measure)),
        ..*times
    };
    Some(Old::Record(Fields {
        is_resumable: *format == 2,
        owner: *owner,
        attempt,
        began: to_time(began.saturating_mul(1000)),
        fingerprint: value.slice_ref(fingerprint),
        key: value.slice_ref(key),
        steps: Vec::new(),
        progress: match kind {
            b'O' if are_owners(tail) => Progress::Open(times.map(with_lease)),
            b'C' if tail.len() as u64 == measure || extent == Extent::Start => {
                Progress::Completed(value.slice_ref(tail))
            }
            _ => return None,
        },
    }))
}
