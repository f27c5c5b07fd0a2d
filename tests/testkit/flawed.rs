//! A plain store that is correct but for one chosen flaw.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::{Duration, SystemTime},
};

use tokio::{sync::Semaphore, task::yield_now, time::Instant};
use tower_idempotency::store::{
    Abilities, Bytes, Cursor, EntryId, Expiry, Holder, Lease, Purpose, Queued, Row, Rows, Scan,
    StorageKey, Store, StoreError, Times, Version, Write, Written, async_trait,
};

use crate::fence::Uncommitted;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flaw {
    /// No flaw, but a limit on a row's size.
    SmallRows,
    InsertOverwrites,
    UpdateInserts,
    IgnoresVersion,
    VersionIsFloat,
    KeyEndsAtNul,
    NeverSaysYes,
    RepeatSaysYes,
    ConflictHidesRow,
    ConflictCutsHead,
    ConflictExtendsExpiry,
    FreeDeletes,
    InsertNotAtomic,
    UpdateNotAtomic,
    ReadNotAtomic,
    EntriesAreSorted,
    CompletionDropsEntries,
    ClearsAfterAppending,
    KeepsOneHundredEntries,
    EntriesOutliveRow,
    EntriesKeepFirstExpiry,
    HeadIsText,
    EntryCutAt64Kib,
    NoExpiry,
    ExpiresEarly,
    ExpiresWithLease,
    KeepDropsLease,
    NoneKeepsLease,
    EveryWriteBegins,
    OnlyInsertBegins,
    MillisecondsHave32Bits,
    ScanGivesExpired,
    ScanHasNoTimes,
    ScanCutsTooMuch,
    ScanIgnoresLimit,
    ScanStopsAfterOnePage,
    ScanNeverEnds,
    CursorIsOffset,
    LeasedMeansLive,
    QueuedNeedsLease,
    QueueIsSetOnce,
    ParkedCallHoldsConnection,
    DroppedCallLeaksConnection,
    RenewFails,
    RenewHangs,
    RenewPanics,
    FenceIgnoresHolder,
    FenceGoesBySnapshotsExpiry,
    FenceAdmitsIdTwice,
    FenceChangesVersion,
    FenceReadsSnapshot,
    IdOutlivesEntry,
    CommittedSeesUncommitted,
    IgnoresEntriesSeen,
    IgnoresLeastEntries,
    CountsBeforeWaiting,
    CountingDoesNotWait,
    NewHolderDoesNotWait,
    EveryWriteWaits,
    OtherKeysWait,
    RenewalFailsTransaction,
}

#[derive(Clone, Debug)]
pub(crate) struct Stored {
    pub(crate) version: Version,
    head: Bytes,
    pub(crate) entries: Vec<(Option<EntryId>, Bytes)>,
    pub(crate) holder: Option<Holder>,
    queue: Option<Queued>,
    times: Times,
    first_expiry: SystemTime,
}

#[derive(Debug, Default)]
pub(crate) struct Tables {
    pub(crate) rows: BTreeMap<StorageKey, Stored>,
    pub(crate) uncommitted: Vec<Uncommitted>,
    pub(crate) ids_ever: Vec<(StorageKey, EntryId)>,
}

#[derive(Clone, Debug)]
pub(crate) struct FlawedStore {
    flaw: Option<Flaw>,
    started: Instant,
    pub(crate) tables: Arc<Mutex<Tables>>,
    pool: Arc<Semaphore>,
}

/// Takes a connection from its pool for good when it is dropped.
struct Leak<'a>(&'a Semaphore);

impl Drop for Leak<'_> {
    fn drop(&mut self) {
        self.0.forget_permits(1);
    }
}

const SMALL_ROW: usize = 10_000;

impl FlawedStore {
    pub(crate) fn new(flaw: impl Into<Option<Flaw>>) -> Self {
        Self {
            flaw: flaw.into(),
            started: Instant::now(),
            tables: Arc::default(),
            pool: Arc::new(Semaphore::new(10)),
        }
    }

    pub(crate) fn has(&self, flaw: Flaw) -> bool {
        self.flaw == Some(flaw)
    }

    fn now(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_hours(500_000) + self.started.elapsed()
    }

    pub(crate) fn is_live(&self, stored: &Stored) -> bool {
        let Times {
            lease_ends,
            expires,
            ..
        } = stored.times;
        match self.flaw {
            Some(Flaw::NoExpiry) => true,
            Some(Flaw::ExpiresEarly) => self.now() + Duration::from_millis(600) < expires,
            Some(Flaw::ExpiresWithLease) => self.now() < expires.min(lease_ends.unwrap_or(expires)),
            _ => self.now() < expires,
        }
    }

    pub(crate) fn live(&self, key: &StorageKey) -> Option<Stored> {
        let stored = self.tables.lock().unwrap().rows.get(key).cloned();
        stored.filter(|stored| self.is_live(stored))
    }

    fn row(&self, stored: &Stored) -> Row {
        let now = self.now();
        let times = Some(Times {
            now,
            ..stored.times
        });
        Row::new(
            stored.version,
            stored.head.clone(),
            stored.entries.len(),
            times,
        )
    }

    fn place(&self, key: &StorageKey) -> StorageKey {
        match key.as_bytes() {
            [0, ..] if self.has(Flaw::KeyEndsAtNul) => StorageKey::from_bytes([0; 32]),
            _ => *key,
        }
    }

    async fn use_connection(&self) {
        let connection = self.pool.acquire().await;
        if self.has(Flaw::ParkedCallHoldsConnection) {
            yield_now().await;
        } else if self.has(Flaw::DroppedCallLeaksConnection) {
            drop(connection);
            let leak = Leak(&self.pool);
            yield_now().await;
            std::mem::forget(leak);
        }
    }

    fn is_expected(&self, found: Option<&Stored>, expected: Option<Version>) -> bool {
        match (self.flaw, found.map(|stored| stored.version), expected) {
            (Some(Flaw::InsertOverwrites), _, None)
            | (Some(Flaw::UpdateInserts), None, _)
            | (Some(Flaw::IgnoresVersion), Some(_), Some(_)) => true,
            (Some(Flaw::VersionIsFloat), Some(a), Some(b)) => a.0 as f64 == b.0 as f64,
            (_, found, _) => found == expected,
        }
    }

    fn conflict(&self, key: &StorageKey, found: Option<Stored>, write: &Write) -> Written {
        let mut row = found.as_ref().map(|stored| self.row(stored));
        match (self.flaw, &mut row) {
            (Some(Flaw::RepeatSaysYes), Some(row)) if row.version == write.version => {
                return Written::Yes;
            }
            (Some(Flaw::ConflictHidesRow), _) => row = None,
            (Some(Flaw::ConflictCutsHead), Some(row)) => row.head.truncate(Row::PREVIEW),
            (Some(Flaw::ConflictExtendsExpiry), Some(_)) => {
                let rows = &mut self.tables.lock().unwrap().rows;
                rows.get_mut(key).unwrap().times.expires = self.times(None, write).expires;
            }
            _ => {}
        }
        Written::Conflict(row)
    }

    /// Not by `Write::times_after`, which the kit itself goes by.
    fn times(&self, before: Option<Times>, write: &Write) -> Times {
        let now = self.now();
        let after = |duration: Duration| match self.flaw {
            Some(Flaw::MillisecondsHave32Bits) => {
                now + Duration::from_millis((duration.as_millis() as u32).into())
            }
            _ => now + duration,
        };
        let begins = match self.flaw {
            Some(Flaw::EveryWriteBegins) => true,
            Some(Flaw::OnlyInsertBegins) => false,
            _ => matches!(write.purpose, Purpose::Start | Purpose::Free),
        };
        Times {
            now,
            began: before.filter(|_| !begins).map_or(now, |it| it.began),
            lease_ends: match (write.lease, self.flaw) {
                (Lease::For(lease), _) => Some(after(lease)),
                (Lease::Keep, Some(Flaw::KeepDropsLease)) => None,
                (Lease::Keep, _) | (_, Some(Flaw::NoneKeepsLease)) => {
                    before.and_then(|it| it.lease_ends)
                }
                (Lease::None, _) => None,
            },
            expires: match write.expiry {
                Expiry::In(life) => after(life),
                Expiry::Keep => before.map_or(now, |it| it.expires),
            },
        }
    }

    fn apply(&self, key: &StorageKey, found: Option<Stored>, write: &Write) {
        let rows = &mut self.tables.lock().unwrap().rows;
        let kept = found.as_ref();
        let kept = kept.or(rows.get(key).filter(|_| self.has(Flaw::EntriesOutliveRow)));
        let mut entries = kept.map(|it| it.entries.clone()).unwrap_or_default();
        if write.clears {
            entries.clear();
        }
        entries.extend(write.appends.iter().map(|bytes| (None, bytes.clone())));
        let times = self.times(found.as_ref().map(|it| it.times), write);
        let mut new = Stored {
            version: write.version,
            head: write.head.clone(),
            entries,
            holder: write.holder,
            queue: write.queue,
            times,
            first_expiry: times.expires,
        };
        match (self.flaw, found) {
            (Some(Flaw::FreeDeletes), _) if write.purpose == Purpose::Free => {
                new.times.expires = times.now;
            }
            (Some(Flaw::EntriesAreSorted), _) => new.entries.sort_by_key(|it| it.1.clone()),
            (Some(Flaw::CompletionDropsEntries), _) if write.lease == Lease::None => {
                new.entries.clear();
            }
            (Some(Flaw::ClearsAfterAppending), _) if write.clears => new.entries.clear(),
            (Some(Flaw::KeepsOneHundredEntries), _) => new.entries.truncate(100),
            (Some(Flaw::EntryCutAt64Kib), _) => {
                new.entries.iter_mut().for_each(|it| it.1.truncate(1 << 16));
            }
            (Some(Flaw::HeadIsText), _) => {
                new.head = String::from_utf8_lossy(&write.head).into_owned().into();
            }
            (Some(Flaw::EntriesKeepFirstExpiry), Some(old)) if write.appends.is_empty() => {
                new.first_expiry = old.first_expiry;
            }
            (Some(Flaw::QueueIsSetOnce), Some(old)) => new.queue = old.queue,
            _ => {}
        }
        rows.insert(*key, new);
    }

    fn is_in(&self, scan: Scan, stored: &Stored) -> bool {
        let (lease_ends, queue) = (stored.times.lease_ends, stored.queue);
        match scan {
            Scan::Leased if self.has(Flaw::LeasedMeansLive) => lease_ends > Some(self.now()),
            Scan::Leased => lease_ends.is_some(),
            Scan::Queued if self.has(Flaw::QueuedNeedsLease) => queue.and(lease_ends).is_some(),
            Scan::Queued => queue.is_some(),
            Scan::Due(wanted) => (queue.zip(lease_ends))
                .is_some_and(|(it, ends)| it.queue == wanted && ends + it.delay <= self.now()),
            _ => true,
        }
    }
}

#[async_trait]
impl Store for FlawedStore {
    async fn read(&self, key: &StorageKey) -> Result<Option<(Row, Vec<Bytes>)>, StoreError> {
        self.use_connection().await;
        let Some(mut stored) = self.live(&self.place(key)) else {
            return Ok(None);
        };
        if self.has(Flaw::ReadNotAtomic) {
            yield_now().await;
            stored.entries = self.live(key).map(|it| it.entries).unwrap_or_default();
        } else if self.has(Flaw::EntriesKeepFirstExpiry) && stored.first_expiry <= self.now() {
            stored.entries.clear();
        }
        let row = self.row(&stored);
        Ok(Some((
            row,
            stored.entries.into_iter().map(|it| it.1).collect(),
        )))
    }

    async fn write(
        &self,
        key: &StorageKey,
        expected: Option<Version>,
        write: &Write,
    ) -> Result<Written, StoreError> {
        self.use_connection().await;
        match (self.flaw, write.purpose) {
            (Some(Flaw::RenewFails), Purpose::Renew) => return Err(StoreError::unavailable("no")),
            (Some(Flaw::RenewHangs), Purpose::Renew) => std::future::pending().await,
            (Some(Flaw::RenewPanics), Purpose::Renew) => panic!("the store panics on purpose"),
            (Some(Flaw::ReadNotAtomic), _) => yield_now().await,
            _ => {}
        }
        let key = &self.place(key);
        let count = |found: &Option<Stored>| found.as_ref().map_or(0, |it| it.entries.len());
        let early_count = count(&self.live(key));
        self.wait_for_transactions(key, write).await;
        let found = self.live(key);
        let entries = match self.flaw {
            Some(Flaw::CountsBeforeWaiting) => Some(early_count),
            Some(Flaw::IgnoresEntriesSeen) => write.entries_seen,
            _ => Some(count(&found)),
        };
        let has_seen_all = (write.entries_seen.is_none() || write.entries_seen == entries)
            && (count(&found) >= write.least_entries
                || self.flaw == Some(Flaw::IgnoresLeastEntries));
        if !self.is_expected(found.as_ref(), expected) || !has_seen_all {
            return Ok(self.conflict(key, found, write));
        }
        match (self.flaw, expected) {
            (Some(Flaw::InsertNotAtomic), None) | (Some(Flaw::UpdateNotAtomic), Some(_)) => {
                yield_now().await;
            }
            _ => {}
        }
        self.apply(key, found, write);
        let stored = self.live(key);
        let bytes = |it: &Stored| {
            it.entries
                .iter()
                .fold(it.head.len(), |sum, it| sum + it.1.len())
        };
        Ok(match self.flaw {
            Some(Flaw::SmallRows) if stored.as_ref().map(bytes) > Some(SMALL_ROW) => {
                return Err(StoreError::full("the row is too large"));
            }
            Some(Flaw::NeverSaysYes) => self.conflict(key, stored, write),
            _ => Written::Yes,
        })
    }

    async fn scan(
        &self,
        scan: Scan,
        after: Option<&Cursor>,
        limit: usize,
    ) -> Result<Rows, StoreError> {
        let (offset, after) = match after {
            Some(after) if self.has(Flaw::CursorIsOffset) => {
                (after.as_str().parse().unwrap(), None)
            }
            _ => (0, after.map(Cursor::to_key).transpose()?),
        };
        let limit = if self.has(Flaw::ScanIgnoresLimit) {
            usize::MAX
        } else {
            limit
        };
        let tables = self.tables.lock().unwrap();
        let rows = (tables.rows.iter())
            .filter(|(key, it)| Some(**key) > after && self.is_in(scan, it))
            .filter(|(_, it)| self.is_live(it) || self.has(Flaw::ScanGivesExpired))
            .map(|(key, stored)| (*key, self.row(stored)));
        let mut page = Rows::in_key_order(rows.skip(offset).take(limit).collect(), limit);
        for (_, row) in &mut page.rows {
            row.head
                .truncate(Row::PREVIEW - usize::from(self.has(Flaw::ScanCutsTooMuch)));
            row.times.take_if(|_| self.has(Flaw::ScanHasNoTimes));
        }
        page.next = match self.flaw {
            Some(Flaw::ScanStopsAfterOnePage) => None,
            Some(Flaw::ScanNeverEnds) => Some(Cursor::new("0".repeat(64))),
            Some(Flaw::CursorIsOffset) => {
                page.next.map(|_| Cursor::new((offset + limit).to_string()))
            }
            _ => page.next,
        };
        Ok(page)
    }

    fn abilities(&self) -> Abilities<'_> {
        let mut abilities = Abilities::default();
        abilities.max_row_bytes = self.has(Flaw::SmallRows).then_some(SMALL_ROW);
        abilities.fence = Some(self);
        abilities
    }
}
