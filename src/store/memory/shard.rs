//! A part of the memory store's rows, under one lock. Each change is counted in the store's usage.

use bytes::Bytes;
use hashbrown::{HashMap, HashSet};

use super::usage::Usage;
use crate::store::{
    Purpose, Queued, Row, StorageKey, Times, Version, Write,
    shares::CallerId,
    time::{Micros, to_micros, to_time},
};

/// The allocator's header and padding.
const ALLOCATION: usize = 16;

/// What a row takes beside its bytes: a place in a hash table that has just doubled, and so is 7/16
/// full, its box, and its head's allocation and count of references.
const OVERHEAD: usize =
    (size_of::<(StorageKey, StoredRow)>() + 1) * 16 / 7 + size_of::<Contents>() + 4 * ALLOCATION;

#[derive(Default)]
pub(super) struct Shard {
    rows: HashMap<StorageKey, StoredRow>,
    /// The keys of the rows that are in a queue.
    queued: HashSet<StorageKey>,
    free_rows: usize,
}

/// Only what a sweep reads is in the hash table itself, much of which is empty.
pub(super) struct StoredRow {
    pub(super) expires: Micros,
    pub(super) contents: Box<Contents>,
}

pub(super) struct Contents {
    pub(super) version: Version,
    began: Micros,
    pub(super) lease_ends: Option<Micros>,
    /// Whose share it counts against, if the store limits that.
    pub(super) caller: Option<CallerId>,
    pub(super) is_free: bool,
    head: Bytes,
    /// Few rows have any.
    extras: Option<Box<Extras>>,
}

#[derive(Default)]
struct Extras {
    entries: Vec<Bytes>,
    entry_bytes: usize,
    queue: Option<Queued>,
}

impl StoredRow {
    pub(super) fn row(&self, now: Micros) -> Row {
        let Contents { version, head, .. } = &*self.contents;
        let times = Some(self.times(now));
        Row::new(*version, head.clone(), self.entries().len(), times)
    }

    pub(super) fn entries(&self) -> &[Bytes] {
        (self.contents.extras.as_ref()).map_or(&[], |extras| &extras.entries)
    }

    pub(super) fn queue(&self) -> Option<Queued> {
        self.contents.extras.as_ref()?.queue
    }

    fn times(&self, now: Micros) -> Times {
        Times {
            now: to_time(now),
            began: to_time(self.contents.began),
            lease_ends: self.contents.lease_ends.map(to_time),
            expires: to_time(self.expires),
        }
    }

    fn size(&self) -> usize {
        let extras = self.contents.extras.as_ref();
        OVERHEAD + self.contents.head.len() + extras.map_or(0, |extras| extras.size())
    }
}

impl Extras {
    fn after(before: Option<Box<Self>>, write: &Write) -> Option<Box<Self>> {
        let kept = before.filter(|_| !write.clears);
        if kept.is_none() && write.appends.is_empty() && write.queue.is_none() {
            return None;
        }
        let mut extras = kept.unwrap_or_default();
        extras.entries.extend_from_slice(&write.appends);
        extras.entry_bytes += write.bytes() - write.head.len();
        extras.queue = write.queue;
        Some(extras)
    }

    fn size(&self) -> usize {
        let each = 2 * size_of::<Bytes>() + 3 * ALLOCATION;
        size_of::<Self>() + self.entries.len() * each + self.entry_bytes
    }
}

impl Shard {
    pub(super) fn rows(&self) -> &HashMap<StorageKey, StoredRow> {
        &self.rows
    }

    pub(super) fn queued(&self) -> &HashSet<StorageKey> {
        &self.queued
    }

    pub(super) fn live(&self, key: &StorageKey, now: Micros) -> Option<&StoredRow> {
        self.rows.get(key).filter(|row| row.expires > now)
    }

    /// Makes the write whatever is there, and returns the row's expiry.
    pub(super) fn write(
        &mut self,
        key: &StorageKey,
        write: &Write,
        caller: Option<CallerId>,
        now: Micros,
        usage: &Usage,
    ) -> Micros {
        let before = self.rows.remove(key);
        if let Some(before) = &before {
            forget(key, before, &mut self.queued, &mut self.free_rows, usage);
        }
        let before = before.filter(|before| before.expires > now);
        let times = before.as_ref().map(|before| before.times(now));
        let times = write.times_after(times.as_ref(), to_time(now));
        let row = StoredRow {
            expires: to_micros(times.expires),
            contents: Box::new(Contents {
                version: write.version,
                began: to_micros(times.began),
                lease_ends: times.lease_ends.map(to_micros),
                caller,
                is_free: write.purpose == Purpose::Free,
                head: write.head.clone(),
                extras: Extras::after(before.and_then(|it| it.contents.extras), write),
            }),
        };
        usage.resize(caller, 0, row.size());
        self.free_rows += usize::from(row.contents.is_free);
        self.queued.extend(write.queue.map(|_| *key));
        let expires = row.expires;
        self.rows.insert(*key, row);
        expires
    }

    pub(super) fn remove_if(&mut self, usage: &Usage, is_due: impl Fn(&StoredRow) -> bool) {
        for (key, row) in self.rows.extract_if(|_, row| is_due(row)) {
            forget(&key, &row, &mut self.queued, &mut self.free_rows, usage);
        }
        if self.rows.len() < self.rows.capacity() / 8 {
            self.rows.shrink_to_fit();
        }
    }

    pub(super) fn remove_free_if(&mut self, usage: &Usage, is_due: impl Fn(&Contents) -> bool) {
        if self.free_rows > 0 {
            self.remove_if(usage, |row| row.contents.is_free && is_due(&row.contents));
        }
    }
}

/// Takes a row that has been removed out of all that counts it.
fn forget(
    key: &StorageKey,
    row: &StoredRow,
    queued: &mut HashSet<StorageKey>,
    free_rows: &mut usize,
    usage: &Usage,
) {
    if row.queue().is_some() {
        queued.remove(key);
    }
    *free_rows -= usize::from(row.contents.is_free);
    usage.resize(row.contents.caller, row.size(), 0);
}
