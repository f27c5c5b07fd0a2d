//! The memory store's rows: changing them, and freeing them.

use std::{
    array,
    sync::atomic::{AtomicI64, Ordering::Relaxed},
    time::SystemTime,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    row::StoredRow,
    shard::Shard,
    usage::{Limits, NoRoom, Usage},
};
use crate::store::{
    Purpose, Row, Scan, StorageKey, StoreError, Version, Write, Written,
    time::{Micros, to_micros},
};

/// One for each first byte of a storage key. A shard is small enough to grow or be swept without
/// a pause that a request would notice.
const SHARDS: usize = 256;

/// The least time between sweeps, which a full store would otherwise make for every request.
const SWEEP_GAP: Micros = 50_000;

pub(super) struct Table {
    pub(super) shards: [Mutex<Shard>; SHARDS],
    pub(super) usage: Usage,
    /// Nothing expires before this time.
    next_sweep: AtomicI64,
    started: Instant,
    started_at: Micros,
}

impl Table {
    pub(super) fn new() -> Self {
        Self {
            shards: array::from_fn(|_| Mutex::default()),
            usage: Usage::default(),
            next_sweep: AtomicI64::new(Micros::MAX),
            started: Instant::now(),
            started_at: to_micros(SystemTime::now()),
        }
    }

    /// Follows Tokio's clock, which tests can pause and nobody can set back.
    pub(super) fn now(&self) -> Micros {
        self.started_at + self.started.elapsed().as_micros() as Micros
    }

    pub(super) fn shard(&self, key: &StorageKey) -> &Mutex<Shard> {
        &self.shards[usize::from(key.as_bytes()[0])]
    }

    pub(super) fn write(
        &self,
        key: &StorageKey,
        expected: Option<Version>,
        write: &Write,
        limits: Limits,
    ) -> Result<Written, StoreError> {
        let write_if_it_fits = || self.write_if_it_fits(key, expected, write, limits);
        Ok(match write_if_it_fits() {
            Err(NoRoom::InStore) => {
                self.make_room(key, limits);
                write_if_it_fits()?
            }
            written => written?,
        })
    }

    fn write_if_it_fits(
        &self,
        key: &StorageKey,
        expected: Option<Version>,
        write: &Write,
        limits: Limits,
    ) -> Result<Written, NoRoom> {
        let mut shard = self.shard(key).lock();
        let now = self.now();
        let stored = shard.live(key, now);
        if stored.map(StoredRow::version) != expected
            || !write.allows_entries(stored.map_or(0, |stored| stored.entries().len()))
        {
            return Ok(Written::Conflict(
                stored.map(|stored| stored.row(now, usize::MAX)),
            ));
        }
        let caller = stored.and_then(|stored| stored.caller()).or_else(|| {
            let key = limits.bytes_per_caller.and(write.caller.as_ref())?;
            Some(self.usage.shares.caller_of(key))
        });
        if write.purpose == Purpose::Start {
            self.usage.check(caller, limits)?;
        }
        let row = shard.replace(key, &self.usage, |before| {
            StoredRow::new(before.filter(|it| it.expires > now), write, caller, now)
        });
        let expires = row.expires;
        if expires < self.next_sweep.load(Relaxed) {
            self.next_sweep.fetch_min(expires, Relaxed);
        }
        Ok(Written::Yes)
    }

    /// Up to `limit` of a shard's rows, in the order of their keys.
    pub(super) fn scan(
        &self,
        shard: &Mutex<Shard>,
        scan: Scan,
        after: Option<StorageKey>,
        limit: usize,
    ) -> Vec<(StorageKey, Row)> {
        let (shard, now) = (shard.lock(), self.now());
        let mut keys: Vec<_> = match scan {
            Scan::All | Scan::Leased => shard.rows().keys().collect(),
            Scan::Queued | Scan::Due(_) => shard.queued().iter().collect(),
        };
        keys.retain(|key| Some(**key) > after);
        keys.sort_unstable();
        let is_wanted = |row: &&StoredRow| match scan {
            Scan::All | Scan::Queued => true,
            Scan::Leased => row.lease_ends().is_some(),
            Scan::Due(queue) => (row.queue().zip(row.lease_ends())).is_some_and(|(it, end)| {
                it.queue == queue && end + it.delay.as_micros() as Micros <= now
            }),
        };
        (keys.into_iter())
            .filter_map(|key| {
                Some((
                    *key,
                    shard
                        .live(key, now)
                        .filter(is_wanted)?
                        .row(now, Row::PREVIEW),
                ))
            })
            .take(limit)
            .collect()
    }

    /// Frees what has expired, and then free rows until a new key fits. Such a row only stops a
    /// delayed claim from blocking its key, so no handler runs twice for want of one.
    fn make_room(&self, key: &StorageKey, limits: Limits) {
        self.sweep().for_each(drop);
        let (before, from) = self.shards.split_at(key.as_bytes()[0].into());
        for shard in from.iter().chain(before) {
            if self.usage.bytes() < limits.bytes {
                return;
            }
            shard.lock().remove_free_if(&self.usage, |_| true);
        }
    }

    /// If a sweep is due, its steps: each frees one shard's expired rows.
    pub(super) fn sweep(&self) -> impl Iterator<Item = ()> {
        let now = self.now();
        let take_turn = |due| (due <= now).then_some(Micros::MAX);
        let due = self.next_sweep.fetch_update(Relaxed, Relaxed, take_turn);
        let shards = if due.is_ok() { &self.shards[..] } else { &[] };
        shards.iter().map(move |shard| {
            let mut shard = shard.lock();
            shard.remove_if(&self.usage, |row| row.expires <= now);
            if let Some(soonest) = shard.rows().values().map(|row| row.expires).min() {
                (self.next_sweep).fetch_min(soonest.max(now + SWEEP_GAP), Relaxed);
            }
        })
    }

    /// Steps that each free one shard's free rows of the callers that were refused for their share.
    /// No request waits for this, so that a caller over its share cannot keep the store busy.
    pub(super) fn make_room_in_shares(&self) -> impl Iterator<Item = ()> {
        let refused = self.usage.take_refused();
        let shards = if refused.is_empty() { 0 } else { SHARDS };
        self.shards[..shards].iter().map(move |shard| {
            let is_refused = |row: &StoredRow| row.caller().is_some_and(|it| refused.contains(&it));
            shard.lock().remove_free_if(&self.usage, is_refused);
        })
    }
}
