//! Waiting for the database's one write lock.

use std::time::{Duration, Instant};

use sqlx::{Sqlite, SqlitePool, Transaction};

use crate::store::StoreError;

/// How long SQLite itself waits for the write lock. Its pauses grow to 100 ms, during which a busy
/// neighbour takes the lock again and again, so the store keeps them short and asks anew.
///
/// This is for WAL mode only. In the others a commit waits too, for readers, and is not repeated.
pub(super) const WAL_BUSY_TIMEOUT: Duration = Duration::from_millis(3);

pub(super) const PATIENCE: Duration = Duration::from_secs(10);

/// SQLite's primary result code.
pub(super) fn result_code(error: &sqlx::Error) -> Option<u8> {
    let extended: u32 = error.as_database_error()?.code()?.parse().ok()?;
    Some(extended.to_le_bytes()[0])
}

pub(super) fn store_error(error: sqlx::Error) -> StoreError {
    const FULL: u8 = 13;
    match result_code(&error) {
        Some(FULL) => StoreError::full(error),
        _ => StoreError::unavailable(error),
    }
}

pub(super) fn is_busy(error: &sqlx::Error) -> bool {
    const BUSY: u8 = 5;
    const LOCKED: u8 = 6;
    matches!(result_code(error), Some(BUSY | LOCKED))
}

/// Repeats `attempt` while somebody else holds a lock that it needs.
pub(super) async fn patiently<T, F>(patience: Duration, attempt: impl Fn() -> F) -> sqlx::Result<T>
where
    F: Future<Output = sqlx::Result<T>>,
{
    let started = Instant::now();
    loop {
        match attempt().await {
            Err(error) if is_busy(&error) && started.elapsed() < patience => {}
            result => return result,
        }
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
}

/// A transaction that holds the write lock from its start, so that what it reads stays true.
pub(super) async fn begin(
    pool: &SqlitePool,
    patience: Duration,
) -> sqlx::Result<Transaction<'static, Sqlite>> {
    patiently(patience, || pool.begin_with("BEGIN IMMEDIATE")).await
}

/// Lets the write-ahead log start again from its beginning, and returns whether it could.
///
/// SQLite's own checkpoints do not stop other writers, so under steady writes from two processes
/// they never catch up, and the log grows without end.
pub(super) async fn reset_log(pool: &SqlitePool, tries: u32) -> sqlx::Result<bool> {
    for _ in 0..tries {
        let is_busy = sqlx::query_scalar::<_, bool>("PRAGMA wal_checkpoint(RESTART)");
        if !is_busy.fetch_one(pool).await? {
            return Ok(true);
        }
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    Ok(false)
}
