//! Every statement that the store sends.

use std::time::SystemTime;

use sqlx::{Row as _, SqlStr, SqliteConnection, SqlitePool, sqlite::SqliteRow};

use super::lock;
use crate::store::{
    Entry, StorageKey, StoreError,
    machine::{self, Micros, Operation, Outcome, Row, Transition, steps},
    sql::{PURGE_BATCH, Purge, Scan, Scanned, Table, columns},
};

pub(super) const SCHEMA: &str = include_str!("sql/schema-v1.sql");

pub(super) const KEYS_PER_READ: usize = 16;

const READ_MANY: &str = r#"
    SELECT format, expires_at, attempt, claimed_at, lease_ends_at, fingerprint, owner,
        previous_owner, settled_owners, scoped_key, response, storage_key
    FROM "idempotency_records" WHERE storage_key IN ({keys})"#;

const SCAN: &str = r#"
    SELECT format, expires_at, attempt, claimed_at, lease_ends_at, fingerprint, owner,
        previous_owner, settled_owners, scoped_key, iif(response IS NULL, NULL, x''), storage_key
    FROM "idempotency_records"
    WHERE storage_key > ?1 AND (?2 OR response IS NULL OR format <> 1)
    ORDER BY storage_key LIMIT ?3"#;

const DELETE: &str = r#"DELETE FROM "idempotency_records" WHERE storage_key = ?1"#;

const PURGE: &str = r#"
    DELETE FROM "idempotency_records" WHERE rowid IN (
        SELECT rowid FROM "idempotency_records" WHERE expires_at <= ?1 ORDER BY expires_at LIMIT ?2)"#;

type Results<T> = Vec<Result<T, StoreError>>;

pub(super) struct Database {
    pub(super) reads: SqlitePool,
    writes: SqlitePool,
    read: SqlStr,
    read_many: SqlStr,
    scan: SqlStr,
    write: SqlStr,
    delete: SqlStr,
    purge: SqlStr,
}

/// Every process that shares the file is on one machine, so its clock is the store's. Take it
/// before a read, or a slow one could call a lease lapsed that has been renewed since.
fn now() -> Micros {
    machine::to_micros(SystemTime::now())
}

fn apply<'a>(
    found: Option<&'a SqliteRow>,
    operation: &'a Operation,
    now: Micros,
) -> Result<Transition<'a>, StoreError> {
    let row = found.map_or(Ok(Row::default()), |found| columns::decode(found, now));
    machine::apply(row, operation, now)
}

fn entry(found: &SqliteRow, now: Micros) -> Result<Option<Entry>, StoreError> {
    columns::decode(found, now)?.entry(now)
}

impl Database {
    pub(super) fn new(reads: SqlitePool, writes: SqlitePool, table: &Table) -> Self {
        let keys = ["?"; KEYS_PER_READ].join(", ");
        Self {
            reads,
            writes,
            read: table.statement(include_str!("sql/read.sql")),
            read_many: table.statement(&READ_MANY.replace("{keys}", &keys)),
            scan: table.statement(SCAN),
            write: table.statement(include_str!("sql/write.sql")),
            delete: table.statement(DELETE),
            purge: table.statement(PURGE),
        }
    }

    /// The outcome of each operation that needs no write, from one statement.
    pub(super) async fn apply_by_reading(
        &self,
        operations: &[Operation],
    ) -> sqlx::Result<Results<Option<Outcome>>> {
        let (now, mut read) = (now(), sqlx::query(self.read_many.clone()));
        for index in 0..KEYS_PER_READ {
            read = read.bind(operations.get(index).map(|it| &it.key().as_bytes()[..]));
        }
        let rows = read.fetch_all(&self.reads).await?;
        let keys = rows.iter().map(|row| row.try_get("storage_key"));
        let keys = keys.collect::<sqlx::Result<Vec<&[u8]>>>()?;
        let outcomes = operations.iter().map(|operation| {
            let index = keys.iter().position(|it| it == operation.key().as_bytes());
            let (write, outcome) = apply(index.map(|index| &rows[index]), operation, now)?;
            Ok(write.is_none().then_some(outcome))
        });
        Ok(outcomes.collect())
    }

    /// Applies the operations in one transaction, so that they share its wait for the disk.
    pub(super) async fn apply_and_commit(
        &self,
        operations: &[Operation],
    ) -> sqlx::Result<Results<Outcome>> {
        let mut transaction = lock::begin(&self.writes).await?;
        let mut outcomes = Vec::with_capacity(operations.len());
        for operation in operations {
            let (key, now) = (operation.key(), now());
            let read = sqlx::query(self.read.clone()).bind(&key.as_bytes()[..]);
            let found = read.fetch_optional(&mut *transaction).await?;
            let transition = apply(found.as_ref(), operation, now);
            if let Ok((Some(row), _)) = &transition {
                self.write(&mut transaction, key, row).await?;
            }
            outcomes.push(transition.map(|(_, outcome)| outcome));
        }
        transaction.commit().await?;
        Ok(outcomes)
    }

    async fn write(
        &self,
        connection: &mut SqliteConnection,
        key: &StorageKey,
        row: &Row<'_>,
    ) -> sqlx::Result<()> {
        let at_key = |sql: &SqlStr| sqlx::query(sql.clone()).bind(&key.as_bytes()[..]);
        let record = row.record.as_ref();
        let scoped_key = record.map(|it| steps::pack(it.scoped_key, row.steps.as_deref()));
        let statement = if row.is_empty() {
            at_key(&self.delete)
        } else {
            at_key(&self.write)
                .bind(columns::format(row))
                .bind(row.expires_at)
                .bind(record.map(|it| it.attempt))
                .bind(record.map(|it| it.claimed_at))
                .bind(columns::lease_ends_at(row))
                .bind(record.map(|it| it.fingerprint.as_bytes()))
                .bind(columns::token(record.and_then(|it| it.owner)))
                .bind(columns::token(record.and_then(|it| it.previous_owner)))
                .bind(columns::settled_owners(row))
                .bind(scoped_key.as_deref())
                .bind(record.and_then(|it| it.response))
        };
        statement.execute(connection).await.map(drop)
    }

    pub(super) async fn get(
        &self,
        key: &StorageKey,
    ) -> sqlx::Result<Result<Option<Entry>, StoreError>> {
        let now = now();
        let read = sqlx::query(self.read.clone()).bind(&key.as_bytes()[..]);
        let found = read.fetch_optional(&self.reads).await?;
        Ok(found.map_or(Ok(None), |found| entry(&found, now)))
    }

    pub(super) async fn scan(&self, scan: &Scan) -> sqlx::Result<Vec<Scanned>> {
        let now = now();
        let query = sqlx::query(self.scan.clone()).bind(&scan.after);
        let query = query.bind(scan.with_completed).bind(scan.limit);
        let rows = query.fetch_all(&self.reads).await?;
        rows.iter()
            .map(|row| Ok((row.try_get("storage_key")?, entry(row, now))))
            .collect()
    }
}

impl Purge for Database {
    async fn purge(&self) -> Result<u64, StoreError> {
        let delete = lock::patiently(|| {
            let purge = sqlx::query(self.purge.clone()).bind(now());
            purge.bind(PURGE_BATCH).execute(&self.writes)
        });
        let deleted = delete.await.map_err(lock::store_error)?.rows_affected();
        // While a reader keeps the log from starting again, more batches would only lengthen it.
        let is_reset = lock::reset_log(&self.writes).await;
        Ok(if is_reset.map_err(lock::store_error)? {
            deleted
        } else {
            0
        })
    }
}
