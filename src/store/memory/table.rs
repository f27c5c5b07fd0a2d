//! The memory store's rows: finding them, counting their bytes and freeing them.

use std::{
    array,
    sync::atomic::{AtomicI64, AtomicUsize, Ordering::Relaxed},
    time::SystemTime,
};

use hashbrown::HashMap;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::store::{
    StorageKey, StoreError,
    machine::{self, Micros, Operation, Outcome, Row, Unreadable, layout},
};

/// One for each first byte of a storage key. A shard is small enough to grow or be swept without
/// a pause that a request would notice.
const SHARDS: usize = 256;

/// The least time between sweeps, which a full store would otherwise make for every request.
const SWEEP_GAP: Micros = 50_000;

pub(super) struct Table {
    pub(super) shards: [Mutex<HashMap<StorageKey, EncodedRow>>; SHARDS],
    used_bytes: AtomicUsize,
    /// Nothing expires before this time.
    next_sweep: AtomicI64,
    started: Instant,
    started_at: Micros,
}

pub(super) struct EncodedRow {
    expires_at: Micros,
    bytes: Box<[u8]>,
}

impl EncodedRow {
    pub(super) fn decode(&self) -> Result<Row<'_>, Unreadable> {
        layout::decode_unchecked(&self.bytes, self.expires_at).ok_or(Unreadable::Damaged)
    }

    /// With its share of the table, which is half empty on average.
    fn size(&self) -> usize {
        self.bytes.len() + 2 * size_of::<(StorageKey, Self)>()
    }
}

impl Table {
    pub(super) fn new() -> Self {
        Self {
            shards: array::from_fn(|_| Mutex::default()),
            used_bytes: AtomicUsize::new(0),
            next_sweep: AtomicI64::new(Micros::MAX),
            started: Instant::now(),
            started_at: machine::to_micros(SystemTime::now()),
        }
    }

    /// Follows Tokio's clock, which tests can pause and nobody can set back.
    pub(super) fn now(&self) -> Micros {
        self.started_at + self.started.elapsed().as_micros() as Micros
    }

    pub(super) fn used_bytes(&self) -> usize {
        self.used_bytes.load(Relaxed)
    }

    pub(super) fn shard(&self, key: &StorageKey) -> &Mutex<HashMap<StorageKey, EncodedRow>> {
        &self.shards[usize::from(key.as_bytes()[0])]
    }

    /// Refuses only the claim of a new key once `max_bytes` are used.
    pub(super) fn apply(
        &self,
        operation: &Operation,
        max_bytes: usize,
    ) -> Result<Outcome, StoreError> {
        let key = operation.key();
        let mut shard = self.shard(key).lock();
        let now = self.now();
        let stored = shard.get_mut(key);
        let found = (stored.as_deref()).map_or(Ok(Row::default()), EncodedRow::decode);
        let is_new = found.as_ref().is_ok_and(|row| row.state(now).is_none());
        if is_new && matches!(operation, Operation::Claim(_)) && self.used_bytes() >= max_bytes {
            let cure = "raise `MemoryStore::max_bytes` or shorten the TTL";
            return Err(StoreError::full(cure));
        }
        let (write, outcome) = machine::apply(found, operation, now)?;
        let Some(row) = write else { return Ok(outcome) };
        let new = (!row.is_empty()).then(|| EncodedRow {
            expires_at: row.expires_at,
            bytes: layout::encode_unchecked(&row).into(),
        });
        if row.expires_at < self.next_sweep.load(Relaxed) {
            self.next_sweep.fetch_min(row.expires_at, Relaxed);
        }
        let [before, after] =
            [stored.as_deref(), new.as_ref()].map(|it| it.map_or(0, EncodedRow::size));
        self.used_bytes
            .fetch_add(after.wrapping_sub(before), Relaxed);
        match (stored, new) {
            (Some(stored), Some(new)) => *stored = new,
            (None, Some(new)) => drop(shard.insert(*key, new)),
            (_, None) => drop(shard.remove(key)),
        }
        Ok(outcome)
    }

    /// If a sweep is due, its steps: each frees one shard's expired rows.
    pub(super) fn sweep(&self) -> impl Iterator<Item = ()> {
        let now = self.now();
        let take_turn = |due| (due <= now).then_some(Micros::MAX);
        let due = self.next_sweep.fetch_update(Relaxed, Relaxed, take_turn);
        let shards = if due.is_ok() { &self.shards[..] } else { &[] };
        shards.iter().map(move |shard| {
            let mut shard = shard.lock();
            let expired = shard.extract_if(|_, row| row.expires_at <= now);
            let freed = expired.map(|(_, row)| row.size()).sum();
            self.used_bytes.fetch_sub(freed, Relaxed);
            if shard.len() < shard.capacity() / 8 {
                shard.shrink_to_fit();
            }
            if let Some(soonest) = shard.values().map(|row| row.expires_at).min() {
                (self.next_sweep).fetch_min(soonest.max(now + SWEEP_GAP), Relaxed);
            }
        })
    }
}
