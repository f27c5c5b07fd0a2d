//! Deletes expired rows, and entries that have lost their row.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::SystemTime,
};

use parking_lot::Mutex;
use sqlx::{SqlStr, SqliteConnection, SqlitePool};

use super::{files::Files, lock};
use crate::store::{
    StoreError,
    sql::{Purge, Table},
    time::to_micros,
};

const EXPIRED: &str =
    r#"FROM "idempotency_records" WHERE expires_at <= ?1 ORDER BY expires_at, rowid LIMIT ?2"#;

const END_OF_SWEEP: &str = r#"
    SELECT max(storage_key) FROM (
        SELECT storage_key FROM "idempotency_records_entries"
        WHERE storage_key > ?1 ORDER BY storage_key LIMIT ?2)"#;

const ORPHANS: &str = r#"
    DELETE FROM "idempotency_records_entries" AS entry
    WHERE storage_key > ?1 AND storage_key <= ?2 AND NOT EXISTS (
        SELECT 1 FROM "idempotency_records" WHERE storage_key = entry.storage_key AND format >= 3)"#;

pub(super) struct Expired {
    writes: SqlitePool,
    files: Arc<Files>,
    entries: SqlStr,
    rows: SqlStr,
    end_of_sweep: SqlStr,
    orphans: SqlStr,
    /// It starts anywhere, so that processes with short lives also reach every key.
    swept_to: Mutex<Vec<u8>>,
    /// Whether the log could not start again after the last batch.
    is_log_held: AtomicBool,
}

impl Expired {
    pub(super) fn new(writes: SqlitePool, files: Arc<Files>, table: &Table) -> Self {
        let delete = |from, by| {
            table.statement(&format!(
                r#"DELETE FROM "{from}" WHERE {by} IN (SELECT {by} {EXPIRED})"#
            ))
        };
        Self {
            writes,
            files,
            entries: delete("idempotency_records_entries", "storage_key"),
            rows: delete("idempotency_records", "rowid"),
            end_of_sweep: table.statement(END_OF_SWEEP),
            orphans: table.statement(ORPHANS),
            swept_to: Mutex::new(rand::random::<[u8; 32]>().into()),
            is_log_held: AtomicBool::new(false),
        }
    }

    async fn delete(&self, batch: u32) -> sqlx::Result<u64> {
        let mut transaction = lock::begin(&self.writes, lock::PATIENCE).await?;
        let now = to_micros(SystemTime::now());
        let expired = |sql: &SqlStr| sqlx::query(sql.clone()).bind(now).bind(batch);
        expired(&self.entries).execute(&mut *transaction).await?;
        let deleted = expired(&self.rows).execute(&mut *transaction).await?;
        self.sweep(&mut transaction, batch).await?;
        transaction.commit().await?;
        // Other writers soon let go of the log. A reader may never, and is not waited for again.
        let tries = if self.is_log_held.load(Relaxed) {
            1
        } else {
            50
        };
        let is_reset = lock::reset_log(&self.writes, tries).await?;
        self.is_log_held.store(!is_reset, Relaxed);
        Ok(deleted.rows_affected())
    }

    /// Looks through the next batch of entries for those whose row an earlier version, which knows
    /// of none, has deleted or overwritten.
    async fn sweep(&self, connection: &mut SqliteConnection, batch: u32) -> sqlx::Result<()> {
        let start = self.swept_to.lock().clone();
        let end = sqlx::query_scalar(self.end_of_sweep.clone()).bind(&start);
        let end: Option<Vec<u8>> = end.bind(batch).fetch_one(&mut *connection).await?;
        let orphans = sqlx::query(self.orphans.clone()).bind(&start).bind(&end);
        orphans.execute(connection).await?;
        *self.swept_to.lock() = end.unwrap_or_default();
        Ok(())
    }
}

impl Purge for Expired {
    async fn purge(&self, batch: u32) -> Result<u64, StoreError> {
        self.files.check().map_err(StoreError::unavailable)?;
        self.delete(batch).await.map_err(lock::store_error)
    }
}
