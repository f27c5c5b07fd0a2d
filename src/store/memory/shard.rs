//! A part of the memory store's rows, under one lock. Each change is counted in the store's usage.

use bytes::Bytes;
use hashbrown::{HashMap, HashSet, hash_map::Entry};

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
    tally: Tally,
}

#[derive(Default)]
struct Tally {
    /// The keys of the rows that are in a queue.
    queued: HashSet<StorageKey>,
    free_rows: usize,
}

/// Only what a sweep reads is in the hash table itself, much of which is empty.
#[derive(Default)]
pub(super) struct StoredRow {
    pub(super) expires: Micros,
    pub(super) contents: Box<Contents>,
}

#[derive(Default)]
pub(super) struct Contents {
    version: u64,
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
        let (head, times) = (self.contents.head.clone(), Some(self.times(now)));
        Row::new(self.version(), head, self.entries().len(), times)
    }

    pub(super) fn version(&self) -> Version {
        Version(self.contents.version)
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
    fn after(kept: Option<Box<Self>>, write: &Write) -> Option<Box<Self>> {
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
        &self.tally.queued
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
        let place = self.rows.entry(*key);
        let mut before = match &place {
            Entry::Occupied(before) => Some(before.get()),
            Entry::Vacant(_) => None,
        };
        before.inspect(|before| self.tally.subtract(key, before, usage));
        before.take_if(|before| before.expires <= now);
        let times = write.times_after(before.map(|it| it.times(now)).as_ref(), to_time(now));
        let keeps_entries = before.is_some() && !write.clears;

        let row = place.or_default();
        let contents = &mut *row.contents;
        row.expires = to_micros(times.expires);
        contents.began = to_micros(times.began);
        contents.lease_ends = times.lease_ends.map(to_micros);
        (contents.version, contents.caller) = (write.version.0, caller);
        (contents.head, contents.is_free) = (write.head.clone(), write.purpose == Purpose::Free);
        contents.extras = Extras::after(contents.extras.take().filter(|_| keeps_entries), write);
        self.tally.add(key, row, usage);
        row.expires
    }

    pub(super) fn remove_if(&mut self, usage: &Usage, is_due: impl Fn(&StoredRow) -> bool) {
        for (key, row) in self.rows.extract_if(|_, row| is_due(row)) {
            self.tally.subtract(&key, &row, usage);
        }
        if self.rows.len() < self.rows.capacity() / 8 {
            self.rows.shrink_to_fit();
        }
    }

    pub(super) fn remove_free_if(&mut self, usage: &Usage, is_due: impl Fn(&Contents) -> bool) {
        if self.tally.free_rows > 0 {
            self.remove_if(usage, |row| row.contents.is_free && is_due(&row.contents));
        }
    }
}

impl Tally {
    fn add(&mut self, key: &StorageKey, row: &StoredRow, usage: &Usage) {
        if row.queue().is_some() {
            self.queued.insert(*key);
        }
        self.free_rows += usize::from(row.contents.is_free);
        usage.resize(row.contents.caller, 0, row.size());
    }

    fn subtract(&mut self, key: &StorageKey, row: &StoredRow, usage: &Usage) {
        if row.queue().is_some() {
            self.queued.remove(key);
        }
        self.free_rows -= usize::from(row.contents.is_free);
        usage.resize(row.contents.caller, row.size(), 0);
    }
}
