//! A row as the memory store keeps it: one allocation, for most rows.

use bytes::{Buf, Bytes};

use crate::store::{
    Purpose, Queued, Row, StorageKey, Times, Version, Write,
    shares::CallerId,
    time::{Micros, to_micros, to_time},
};

/// The allocator's header and padding.
const ALLOCATION: usize = 24;

/// A place in a hash table that has just doubled, and so is 7/16 full.
const PLACE: usize = (size_of::<(StorageKey, StoredRow)>() + 1) * 16 / 7;

const NO_LEASE: Micros = -1;
const HEAD_OFFSET: usize = 24;

/// It is small, since much of a hash table is empty places of this size.
pub(super) struct StoredRow {
    pub(super) expires: Micros,
    /// The version, when it began and when its lease ends, and then the head.
    bytes: Bytes,
    extras: Option<Box<Extras>>,
}

/// What few rows have.
#[derive(Default)]
struct Extras {
    entries: Vec<Bytes>,
    entry_bytes: usize,
    queue: Option<Queued>,
    caller: Option<CallerId>,
    is_free: bool,
}

impl StoredRow {
    /// The row after `write`. `caller` is whose share it counts against, if the store limits that.
    pub(super) fn new(
        before: Option<&mut Self>,
        write: &Write,
        caller: Option<CallerId>,
        now: Micros,
    ) -> Self {
        let times = write.times_after(
            before.as_ref().map(|it| it.times(now)).as_ref(),
            to_time(now),
        );
        let parts = [
            &write.version.0.to_be_bytes()[..],
            &to_micros(times.began).to_be_bytes(),
            &times.lease_ends.map_or(NO_LEASE, to_micros).to_be_bytes(),
            &write.head,
        ];
        let kept = (before.and_then(|it| it.extras.take()))
            .filter(|kept| !write.clears && !kept.entries.is_empty());
        let is_free = write.purpose == Purpose::Free;
        let needs_extras =
            !write.appends.is_empty() || write.queue.is_some() || caller.is_some() || is_free;
        let mut extras = kept.or_else(|| needs_extras.then(Box::default));
        if let Some(extras) = &mut extras {
            extras.entries.extend_from_slice(&write.appends);
            extras.entry_bytes += write.bytes() - write.head.len();
            (extras.queue, extras.caller, extras.is_free) = (write.queue, caller, is_free);
        }
        Self {
            expires: to_micros(times.expires),
            bytes: parts.concat().into(),
            extras,
        }
    }

    /// With at most `longest` bytes of its head.
    pub(super) fn row(&self, now: Micros, longest: usize) -> Row {
        let mut head = self.bytes.slice(HEAD_OFFSET..);
        head.truncate(longest);
        Row::new(
            self.version(),
            head,
            self.entries().len(),
            Some(self.times(now)),
        )
    }

    pub(super) fn version(&self) -> Version {
        Version((&self.bytes[..]).get_u64())
    }

    pub(super) fn lease_ends(&self) -> Option<Micros> {
        Some((&self.bytes[16..]).get_i64()).filter(|time| *time != NO_LEASE)
    }

    pub(super) fn entries(&self) -> &[Bytes] {
        (self.extras.as_ref()).map_or(&[], |extras| &extras.entries)
    }

    pub(super) fn queue(&self) -> Option<Queued> {
        self.extras.as_ref()?.queue
    }

    pub(super) fn caller(&self) -> Option<CallerId> {
        self.extras.as_ref()?.caller
    }

    pub(super) fn is_free(&self) -> bool {
        self.extras.as_ref().is_some_and(|extras| extras.is_free)
    }

    /// About how much memory it takes.
    pub(super) fn size(&self) -> usize {
        let extras = self.extras.as_ref().map_or(0, |extras| {
            let each = 2 * (size_of::<Bytes>() + ALLOCATION);
            size_of::<Extras>() + ALLOCATION + extras.entries.len() * each + extras.entry_bytes
        });
        PLACE + ALLOCATION + self.bytes.len() + extras
    }

    fn times(&self, now: Micros) -> Times {
        Times {
            now: to_time(now),
            began: to_time((&self.bytes[8..]).get_i64()),
            lease_ends: self.lease_ends().map(to_time),
            expires: to_time(self.expires),
        }
    }
}
