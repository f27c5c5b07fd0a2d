//! The memory store's rows: changing them, and freeing them.

use std::{
    array,
    sync::atomic::{AtomicI64, Ordering::Relaxed},
    time::SystemTime,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    shard::{EncodedRow, Shard},
    usage::{Limits, NoRoom, Usage},
};
use crate::store::{
    StorageKey, StoreError,
    machine::{self, Micros, Operation, Outcome, Row, layout},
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
            started_at: machine::to_micros(SystemTime::now()),
        }
    }

    /// Follows Tokio's clock, which tests can pause and nobody can set back.
    pub(super) fn now(&self) -> Micros {
        self.started_at + self.started.elapsed().as_micros() as Micros
    }

    pub(super) fn shard(&self, key: &StorageKey) -> &Mutex<Shard> {
        &self.shards[usize::from(key.as_bytes()[0])]
    }

    pub(super) fn apply(
        &self,
        operation: &Operation,
        limits: Limits,
    ) -> Result<Outcome, StoreError> {
        match self.apply_if_it_fits(operation, limits) {
            Err(NoRoom::InStore) => {
                self.make_room(operation.key(), limits);
                self.apply_if_it_fits(operation, limits)?
            }
            result => result?,
        }
    }

    /// Only the claim of a new key can fail to fit.
    fn apply_if_it_fits(
        &self,
        operation: &Operation,
        limits: Limits,
    ) -> Result<Result<Outcome, StoreError>, NoRoom> {
        let key = operation.key();
        let mut shard = self.shard(key).lock();
        let now = self.now();
        let stored = shard.rows().get(key);
        let caller = match stored {
            Some(stored) => stored.caller,
            None => (limits.bytes_per_caller.and(operation.claim()))
                .map(|claim| self.usage.shares.caller_of(claim.key())),
        };
        let found = stored.map_or(Ok(Row::default()), EncodedRow::decode);
        let is_new = found.as_ref().is_ok_and(|row| row.state(now).is_none());
        if is_new && matches!(operation, Operation::Claim(_)) {
            self.usage.check(caller, limits)?;
        }
        let (row, outcome) = match machine::apply(found, operation, now) {
            Ok((Some(row), outcome)) => (row, outcome),
            unchanged => return Ok(unchanged.map(|(_, outcome)| outcome)),
        };
        if row.expires_at < self.next_sweep.load(Relaxed) {
            self.next_sweep.fetch_min(row.expires_at, Relaxed);
        }
        let new = (!row.is_empty()).then(|| EncodedRow {
            expires_at: row.expires_at,
            caller,
            is_marker: row.record.is_none() && !matches!(operation, Operation::WriteText(..)),
            bytes: layout::encode_unchecked(&row).into(),
        });
        shard.set(key, new, &self.usage);
        Ok(Ok(outcome))
    }

    /// Frees what has expired, and then markers until a new key fits. A marker only stops a delayed
    /// claim from blocking its key, so no handler runs twice for want of one.
    fn make_room(&self, key: &StorageKey, limits: Limits) {
        self.sweep().for_each(drop);
        let (before, from) = self.shards.split_at(key.as_bytes()[0].into());
        for shard in from.iter().chain(before) {
            if self.usage.bytes() < limits.bytes {
                return;
            }
            shard.lock().remove_markers_if(&self.usage, |_| true);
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
            shard.remove_if(&self.usage, |row| row.expires_at <= now);
            if let Some(soonest) = shard.rows().values().map(|row| row.expires_at).min() {
                (self.next_sweep).fetch_min(soonest.max(now + SWEEP_GAP), Relaxed);
            }
        })
    }

    /// Steps that each free one shard's markers of the callers that were refused for their share.
    /// No request waits for this, so that a caller over its share cannot keep the store busy.
    pub(super) fn make_room_in_shares(&self) -> impl Iterator<Item = ()> {
        let refused = self.usage.take_refused();
        let shards = if refused.is_empty() { 0 } else { SHARDS };
        self.shards[..shards].iter().map(move |shard| {
            let is_refused = |row: &EncodedRow| row.caller.is_some_and(|it| refused.contains(&it));
            shard.lock().remove_markers_if(&self.usage, is_refused);
        })
    }
}
