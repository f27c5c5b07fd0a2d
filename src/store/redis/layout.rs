//! A row's bytes: a header and then the head. They are a string, or the field `head` of a hash
//! whose fields `1`, `2` and so on are the entries.
//!
//! | Offset | Length | Field; numbers are big-endian |
//! |---|---|---|
//! | 0 | 1 | 3 |
//! | 1 | 8 | version |
//! | 9 | 8 | began: Unix time, or if negative its distance from the key's expiry |
//! | 17 | 8 | margin: how long before the key's expiry the lease ends, or [`NO_LEASE`] |
//! | 25 | 8 | began + margin + entries + 1, as a check |
//! | 33 | 4 | how many entries |
//! | 37 | 1 or 21 | `-`, or `Q`, the queue, its delay and a CRC-32 of both |
//!
//! Times are milliseconds, and doubles because Lua has no other numbers. They hang on the expiry so
//! that a bare `SET`, which cannot read the server's clock, can write them.

use std::time::{Duration, SystemTime};

use bytes::{Buf, BufMut, Bytes};

use crate::store::{Lease, Queue, Queued, Row, Times, Version, Write, time::to_time};

const FORMAT: u8 = 3;
const NO_LEASE: f64 = (1_u64 << 50) as f64;
pub(super) const LONGEST_HEADER: usize = 58;

/// What a key holds.
pub(super) enum Stored {
    Current(Header, Bytes),
    /// A whole value of format 1 or 2, which stands in for a head.
    Old(Bytes),
    Unreadable,
}

pub(super) struct Header {
    version: Version,
    began: f64,
    margin: f64,
    entries: u32,
    queue: Option<Queued>,
}

impl Stored {
    pub(super) fn decode(value: Vec<u8>) -> Self {
        let mut value = Bytes::from(value);
        if matches!(value.first(), Some(1 | 2)) {
            return Self::Old(value);
        }
        Header::take(&mut value).map_or(Self::Unreadable, |header| Self::Current(header, value))
    }

    pub(super) fn queue(&self) -> Option<Queued> {
        match self {
            Self::Current(header, _) => header.queue,
            _ => None,
        }
    }

    pub(super) fn may_have_lease(&self) -> bool {
        !matches!(self, Self::Current(header, _) if header.margin == NO_LEASE)
    }

    /// The row, if it is of use without its times.
    pub(super) fn into_timeless_row(self) -> Option<Row> {
        match self {
            Self::Current(header, head) if header.margin == NO_LEASE => {
                (header.entries == 0).then(|| Row::new(header.version, head, 0, None))
            }
            // Its version covers its expiry. A write that expects this one learns the true one.
            Self::Old(value) => Some(Row::new(Version::random(), value, 0, None)),
            _ => None,
        }
    }

    /// `expiry` is negative for a key that has none.
    pub(super) fn into_row(self, version: Version, expiry: f64, now: f64) -> Row {
        let mut times = Times {
            now: time(now),
            began: time(now),
            lease_ends: None,
            expires: time(if expiry < 0.0 { f64::MAX } else { expiry }),
        };
        let (head, entries) = match self {
            Self::Current(header, head) => {
                let Header { began, margin, .. } = header;
                times.began = time(if began < 0.0 { expiry + began } else { began });
                times.lease_ends = (margin != NO_LEASE).then(|| time(expiry - margin));
                (head, header.entries as usize)
            }
            Self::Old(value) => (value, 0),
            Self::Unreadable => (Bytes::new(), 0),
        };
        Row::new(version, head, entries, Some(times))
    }
}

impl Header {
    fn take(value: &mut Bytes) -> Option<Self> {
        if value.len() <= 37 || value.get_u8() != FORMAT {
            return None;
        }
        let version = Version(value.get_u64());
        let (began, margin, sum) = (value.get_f64(), value.get_f64(), value.get_f64());
        let entries = value.get_u32();
        let queue = match value.get_u8() {
            b'-' => None,
            b'Q' if value.len() >= 20 => {
                let checksum = crc32fast::hash(&value[..16]);
                let queue = Queue(value.get_u64());
                let delay = Duration::from_millis(value.get_u64());
                (value.get_u32() == checksum).then_some(Some(Queued { queue, delay }))?
            }
            _ => return None,
        };
        (sum == began + margin + f64::from(entries) + 1.0).then_some(Self {
            version,
            began,
            margin,
            entries,
            queue,
        })
    }
}

/// The header, up to its queue, that `write` leaves under an absent key which is to expire in `life`.
pub(super) fn first_header(write: &Write, life: Duration) -> [u8; 37] {
    let began = -millis(life);
    let margin = match write.lease {
        Lease::For(lease) => millis(life) - millis(lease),
        Lease::None | Lease::Keep => NO_LEASE,
    };
    let mut header = [0; 37];
    let mut value = &mut header[..];
    value.put_slice(&start(write.version));
    for number in [began, margin, began + margin + 1.0] {
        value.put_f64(number);
    }
    header
}

/// What stands before a value's times.
pub(super) fn start(version: Version) -> [u8; 9] {
    let mut start = [FORMAT; 9];
    start[1..].copy_from_slice(&version.0.to_be_bytes());
    start
}

/// What `write.lua` needs to know of a write, but for its expiry, head and entries.
pub(super) fn plan(write: &Write) -> Vec<u8> {
    const KEEP: f64 = -1.0;
    const NONE: f64 = -2.0;
    let mut plan = Vec::with_capacity(LONGEST_HEADER);
    plan.put_u64(write.version.0);
    plan.put_f64(match write.lease {
        Lease::For(lease) => millis(lease),
        Lease::Keep => KEEP,
        Lease::None => NONE,
    });
    plan.extend([write.purpose.begins(), write.clears, write.expects_entries].map(u8::from));
    let queue = queue(write.queue);
    plan.put_u8(queue.len() as u8);
    plan.put_slice(&queue);
    plan
}

/// The header's last field.
pub(super) fn queue(queued: Option<Queued>) -> Bytes {
    let Some(Queued { queue, delay }) = queued else {
        return Bytes::from_static(b"-");
    };
    let mut bytes = vec![b'Q'];
    bytes.put_u64(queue.0);
    bytes.put_u64(delay.as_millis() as u64);
    bytes.put_u32(crc32fast::hash(&bytes[1..]));
    bytes.into()
}

fn millis(duration: Duration) -> f64 {
    duration.as_millis() as u64 as f64
}

fn time(millis: f64) -> SystemTime {
    to_time((millis as i64).saturating_mul(1000))
}
