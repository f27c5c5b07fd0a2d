//! Reads, writes and scans rows.

use std::time::SystemTime;

use bytes::Bytes;
use futures_util::TryStreamExt;
use sqlx::{SqlStr, SqliteConnection, SqliteExecutor};

use super::{
    columns::{Columns, Found},
    connections::Pools,
    lock,
};
use crate::store::{
    Row, Rows, Scan, StorageKey, Version, Write, Written, sql::Table, time::to_micros,
};

pub(super) const KEYS_PER_READ: usize = 16;

const ENTRIES: &str =
    r#"SELECT entry FROM "idempotency_records_entries" WHERE storage_key = ?1 ORDER BY position"#;

const APPEND: &str = r#"
    INSERT INTO "idempotency_records_entries" (storage_key, position, entry) VALUES (?1, ?2, ?3)"#;

const CLEAR: &str = r#"DELETE FROM "idempotency_records_entries" WHERE storage_key = ?1"#;

/// The arguments of [`Store::write`](crate::Store::write).
pub(super) struct Change {
    pub(super) key: StorageKey,
    pub(super) expected: Option<Version>,
    pub(super) write: Write,
}

pub(super) struct Database {
    pub(super) pools: Pools,
    read: SqlStr,
    entries: SqlStr,
    write: SqlStr,
    append: SqlStr,
    clear: SqlStr,
    scan_all: SqlStr,
    scan_leased: SqlStr,
    scan_queued: SqlStr,
    scan_due: SqlStr,
}

impl Database {
    pub(super) fn new(pools: Pools, table: &Table) -> Self {
        let keys = ["(?)"; KEYS_PER_READ].join(", ");
        let scan = |index, condition| {
            let scan = include_str!("sql/scan.sql").replace("{index}", index);
            table.statement(&scan.replace("{condition}", condition))
        };
        let queued = r#"INDEXED BY "idempotency_records_queued""#;
        Self {
            pools,
            read: table.statement(&include_str!("sql/read.sql").replace("{keys}", &keys)),
            entries: table.statement(ENTRIES),
            write: table.statement(include_str!("sql/write.sql")),
            append: table.statement(APPEND),
            clear: table.statement(CLEAR),
            scan_all: scan("", "true"),
            // A later format may keep its lease elsewhere.
            scan_leased: scan("", "lease_ends_at IS NOT NULL OR format > 3"),
            scan_queued: scan(queued, "queue IS NOT NULL AND format = 3"),
            scan_due: scan(queued, "queue = ?5 AND due_at <= ?2 AND format = 3"),
        }
    }

    /// The row of each of up to [`KEYS_PER_READ`] keys.
    pub(super) async fn rows(&self, keys: &[StorageKey]) -> sqlx::Result<Vec<Option<Row>>> {
        let found = self.find(&self.pools.reads, keys).await?;
        Ok(found.into_iter().map(|found| found.row).collect())
    }

    pub(super) async fn row_with_entries(
        &self,
        key: StorageKey,
    ) -> sqlx::Result<Option<(Row, Vec<Bytes>)>> {
        let mut snapshot = self.pools.reads.begin().await?;
        let found = self.find(&mut *snapshot, &[key]).await?.pop();
        let entries = sqlx::query_scalar::<_, Vec<u8>>(self.entries.clone());
        let entries = entries.bind(&key.as_bytes()[..]);
        let entries = entries.fetch_all(&mut *snapshot).await?;
        snapshot.commit().await?;
        Ok(found.and_then(|found| found.row).map(|row| {
            let own = entries.into_iter().take(row.entries);
            (row, own.map(Bytes::from).collect())
        }))
    }

    /// One statement, since reaching SQLite's thread costs far more than finding a row there.
    async fn find(
        &self,
        from: impl SqliteExecutor<'_>,
        keys: &[StorageKey],
    ) -> sqlx::Result<Vec<Found>> {
        let mut read = sqlx::query(self.read.clone());
        for at in 0..KEYS_PER_READ {
            let first_mention = keys.get(at).filter(|key| !keys[..at].contains(key));
            read = read.bind(first_mention.map(|key| &key.as_bytes()[..]));
        }
        // Every process that shares the file is on one machine, so its clock is the store's.
        let now = SystemTime::now();
        let mut all = vec![Found::default(); keys.len()];
        for columns in read.fetch_all(from).await?.into_iter().map(Columns) {
            let (key, found) = (columns.key()?, columns.found(now)?);
            for (_, slot) in keys.iter().zip(&mut all).filter(|(it, _)| **it == key) {
                slot.clone_from(&found);
            }
        }
        Ok(all)
    }

    /// Makes the changes in one transaction, so that they share its wait for the disk.
    pub(super) async fn commit(&self, changes: &[Change]) -> sqlx::Result<Vec<Written>> {
        let mut transaction = lock::begin(&self.pools.writes, lock::PATIENCE).await?;
        let mut answers = Vec::with_capacity(changes.len());
        while answers.len() < changes.len() {
            let waiting = &changes[answers.len()..];
            let found = self.find(&mut *transaction, &next_keys(waiting)).await?;
            for (change, found) in waiting.iter().zip(found) {
                let answer = if found.row.as_ref().map(|row| row.version) == change.expected {
                    self.write(&mut transaction, change, &found).await?;
                    Written::Yes
                } else {
                    Written::Conflict(found.row)
                };
                answers.push(answer);
            }
        }
        transaction.commit().await?;
        Ok(answers)
    }

    async fn write(
        &self,
        connection: &mut SqliteConnection,
        Change { key, write, .. }: &Change,
        found: &Found,
    ) -> sqlx::Result<()> {
        let at_key = |sql: &SqlStr| sqlx::query(sql.clone()).bind(&key.as_bytes()[..]);
        let before = found.row.as_ref();
        let times = write.times_after(before.and_then(|it| it.times.as_ref()), SystemTime::now());
        let due = (times.lease_ends.zip(write.queue)).map(|(ends, queued)| ends + queued.delay);
        let row = at_key(&self.write)
            .bind(to_micros(times.expires))
            .bind(to_micros(times.began))
            .bind(times.lease_ends.map(to_micros))
            .bind(write.version.0.cast_signed())
            .bind(write.queue.map(|queued| queued.queue.0.cast_signed()))
            .bind(due.map(to_micros))
            .bind(&write.head[..]);
        row.execute(&mut *connection).await?;

        let mut position = before.map_or(0, |row| row.entries) as i64;
        if found.has_stale_entries || (write.clears && position > 0) {
            at_key(&self.clear).execute(&mut *connection).await?;
            position = 0;
        }
        for entry in &write.appends {
            position = position.saturating_add(1);
            let append = at_key(&self.append).bind(position).bind(&entry[..]);
            append.execute(&mut *connection).await?;
        }
        Ok(())
    }

    /// In the order of the keys, so that a row which is rewritten meanwhile keeps its place.
    pub(super) async fn scan(
        &self,
        scan: Scan,
        after: Option<StorageKey>,
        limit: usize,
    ) -> sqlx::Result<Rows> {
        let (statement, queue) = match scan {
            Scan::All => (&self.scan_all, None),
            Scan::Leased => (&self.scan_leased, None),
            Scan::Queued => (&self.scan_queued, None),
            Scan::Due(queue) => (&self.scan_due, Some(queue.0.cast_signed())),
        };
        let (now, limit) = (SystemTime::now(), limit.max(1));
        let query = sqlx::query(statement.clone())
            .bind(after.map_or_else(Vec::new, |key| key.as_bytes().to_vec()))
            .bind(to_micros(now))
            .bind(i64::try_from(limit).unwrap_or(i64::MAX))
            .bind(Row::PREVIEW as i64)
            .bind(queue);
        let (mut selected, mut rows) = (query.fetch(&self.pools.reads), Vec::new());
        while let Some(columns) = selected.try_next().await?.map(Columns) {
            if let Some(mut row) = columns.found(now)?.row {
                // An old row comes whole, since its version is a hash of it.
                if let Some(preview) = row.head.get(..Row::PREVIEW) {
                    row.head = Bytes::copy_from_slice(preview);
                }
                rows.push((columns.key()?, row));
            }
        }
        Ok(Rows::in_key_order(rows, limit))
    }
}

/// The keys that one read can serve. It ends before a key repeats, since that change must see the
/// earlier one.
fn next_keys(changes: &[Change]) -> Vec<StorageKey> {
    let mut keys = Vec::with_capacity(KEYS_PER_READ);
    for change in changes.iter().take(KEYS_PER_READ) {
        if keys.contains(&change.key) {
            break;
        }
        keys.push(change.key);
    }
    keys
}
