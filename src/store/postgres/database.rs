//! The operations, on two tables.
//!
//! Each common case is one statement, which does nothing unless it applies. Every other case goes
//! through the state machine, under the lock of the lease's row.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use futures_util::FutureExt;
use sqlx::{
    Connection, PgConnection, Postgres, Row as _, SqlStr,
    postgres::{PgArguments, PgRow},
    query::Query,
};

use super::{
    connections::Connections,
    error::is_serialization_failure,
    statements::{IDLE_TIME, Statements},
};
use crate::store::{
    Claim, Entry, StorageKey, StoreError,
    machine::{self, Micros, Operation, Outcome, Row},
    sql::{PURGE_BATCH, Purge, Scan, Scanned, columns},
};

/// The limits keep a frozen process from holding a key's lock. They are local, as is the isolation
/// level, because a connection pooler would pass a session's settings on to the application.
pub(super) const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; \
    SET LOCAL lock_timeout = '10s'; SET LOCAL idle_in_transaction_session_timeout = '5s'";

type Statement<'q> = Query<'q, Postgres, PgArguments>;

/// What a connection that works gave. The error is that of an unreadable record.
type Answer = Result<Outcome, StoreError>;

pub(super) struct Database {
    pub(super) connections: Connections,
    pub(super) sql: Statements,
}

pub(super) fn at_key<'q>(sql: &SqlStr, key: &StorageKey) -> Statement<'q> {
    sqlx::query(sql.clone()).bind(key.as_bytes())
}

pub(super) fn as_owner<'q>(sql: &SqlStr, claim: &Claim) -> Statement<'q> {
    at_key(sql, claim.storage_key()).bind(claim.owner().as_bytes())
}

fn entry(found: &PgRow) -> sqlx::Result<Result<Option<Entry>, StoreError>> {
    let now = found.try_get("now")?;
    let row = columns::decode(found, now).map_err(StoreError::from);
    Ok(row.and_then(|row| row.entry(now)))
}

/// The outcome of an operation that needs no write to the key as it was found.
fn without_writing(found: &PgRow, operation: &Operation) -> sqlx::Result<Option<Answer>> {
    let now = found.try_get("now")?;
    Ok(
        match machine::apply(columns::decode(found, now), operation, now) {
            Ok((write, outcome)) => write.is_none().then_some(Ok(outcome)),
            Err(unreadable) => Some(Err(unreadable)),
        },
    )
}

/// `None` if the database defaults to a level at which the statement lost a race.
fn unless_raced<T>(result: sqlx::Result<T>) -> sqlx::Result<Option<T>> {
    match result {
        Err(error) if is_serialization_failure(&error) => Ok(None),
        other => other.map(Some),
    }
}

impl Database {
    pub(super) async fn apply(&self, operation: &Operation) -> Answer {
        let was_sent = &AtomicBool::new(false);
        let run = self.connections.run(|connection, _| {
            async move {
                // Only forgetting is not safe to repeat: the key may be in use again. The ping
                // keeps a connection that died while idle from counting as a try.
                if let Operation::Forget(..) = operation {
                    connection.ping().await?;
                    if was_sent.swap(true, Relaxed) {
                        let unknown = "the connection broke; the key may have been forgotten";
                        return Ok(Err(StoreError::unavailable(unknown)));
                    }
                }
                match self.in_one_statement(connection, operation).await? {
                    Some(answer) => Ok(answer),
                    None => self.under_lock(connection, operation).await,
                }
            }
            .boxed()
        });
        run.await?
    }

    /// `None` if the operation needs a write that no single statement makes.
    async fn in_one_statement(
        &self,
        connection: &mut PgConnection,
        operation: &Operation,
    ) -> sqlx::Result<Option<Answer>> {
        let statement = match operation {
            Operation::Claim(claim) => return self.claim(connection, operation, claim).await,
            Operation::Renew(claim) => as_owner(&self.sql.renew, claim)
                .bind(claim.lease())
                .bind(claim.ttl()),
            Operation::Complete(claim, response) => as_owner(&self.sql.complete, claim)
                .bind(claim.ttl())
                .bind(&response[..]),
            Operation::Release(claim) => as_owner(&self.sql.settle, claim),
            Operation::Forget(..) => return Ok(None),
        };
        let result = unless_raced(statement.execute(&mut *connection).await)?;
        if result.is_some_and(|result| result.rows_affected() == 1) {
            return Ok(Some(Ok(Outcome::Applied)));
        }
        let read = at_key(&self.sql.read, operation.key()).fetch_one(connection);
        unless_raced(read.await)?.map_or(Ok(None), |found| without_writing(&found, operation))
    }

    async fn claim(
        &self,
        connection: &mut PgConnection,
        operation: &Operation,
        claim: &Claim,
    ) -> sqlx::Result<Option<Answer>> {
        // The loser of a race to insert sees the winner's rows only on its second try.
        for _ in 0..2 {
            let statement = as_owner(&self.sql.claim, claim)
                .bind(claim.lease())
                .bind(claim.ttl())
                .bind(claim.fingerprint().as_bytes())
                .bind(claim.key().as_bytes());
            let Some(found) = unless_raced(statement.fetch_one(&mut *connection).await)? else {
                continue;
            };
            if found.try_get("acquired")? {
                return Ok(Some(Ok(Outcome::Acquired(1))));
            }
            if found.try_get::<Option<i16>, _>(0)?.is_some() {
                return without_writing(&found, operation);
            }
        }
        Ok(None)
    }

    /// Reads the key, applies the operation and writes it back, all under the lock of its lease.
    pub(super) async fn under_lock(
        &self,
        connection: &mut PgConnection,
        operation: &Operation,
    ) -> sqlx::Result<Answer> {
        let key = operation.key();
        let mut transaction = connection.begin_with(BEGIN).await?;
        let lock = at_key(&self.sql.lock_lease, key);
        lock.execute(&mut *transaction).await?;
        loop {
            let read = at_key(&self.sql.read, key);
            let found = read.fetch_one(&mut *transaction).await?;
            let now = found.try_get("now")?;
            let before = columns::decode(&found, now);
            let live_record = before.as_ref().ok().and_then(|row| row.record);
            let (row, outcome) = match machine::apply(before, operation, now) {
                Ok((Some(row), outcome)) => (row, outcome),
                unchanged => {
                    transaction.rollback().await?;
                    return Ok(unchanged.map(|(_, outcome)| outcome));
                }
            };
            // The record's row is left alone if it can be, since a request transaction may need it.
            let had_record = found.try_get::<Option<i64>, _>("attempt")?.is_some();
            if row.record != live_record || (had_record && row.record.is_none()) {
                let write = self.write_record(key, &row, found.try_get("record_expires_at")?);
                if write.execute(&mut *transaction).await?.rows_affected() == 0 {
                    // A request transaction completed the record meanwhile, or it was purged.
                    continue;
                }
            }
            let write = self.write_lease(key, &row);
            write.execute(&mut *transaction).await?;
            transaction.commit().await?;
            return Ok(Ok(outcome));
        }
    }

    /// It changes no row unless the record's expiry is still `expiry_read`.
    fn write_record(
        &self,
        key: &StorageKey,
        row: &Row<'_>,
        expiry_read: Option<Micros>,
    ) -> Statement<'static> {
        let Some(record) = row.record else {
            return at_key(&self.sql.delete_record, key).bind(expiry_read);
        };
        at_key(&self.sql.write_record, key)
            .bind(expiry_read)
            .bind(columns::FORMAT)
            .bind(i64::from(record.attempt))
            .bind(record.fingerprint.as_bytes())
            .bind(columns::token(record.owner))
            .bind(columns::token(record.previous_owner))
            .bind(record.scoped_key)
            .bind(record.response)
            .bind(record.claimed_at)
            .bind(record.response.map(|_| row.expires_at))
    }

    fn write_lease(&self, key: &StorageKey, row: &Row<'_>) -> Statement<'static> {
        if row.is_empty() || row.record.is_some_and(|record| record.response.is_some()) {
            return at_key(&self.sql.delete_lease, key);
        }
        at_key(&self.sql.write_lease, key)
            .bind(columns::FORMAT)
            .bind(columns::token(row.holder()))
            .bind(columns::settled_owners(row))
            .bind(columns::lease_ends_at(row))
            .bind(row.expires_at)
    }

    pub(super) async fn get(&self, key: &StorageKey) -> Result<Option<Entry>, StoreError> {
        let found = self.fetch_one(|| at_key(&self.sql.read, key)).await?;
        entry(&found).map_err(StoreError::unavailable)?
    }

    pub(super) async fn scan(&self, scan: &Scan) -> Result<Vec<Scanned>, StoreError> {
        let statement = || {
            let query = sqlx::query(self.sql.scan.clone()).bind(&scan.after);
            query.bind(scan.with_completed).bind(scan.limit)
        };
        let rows = self.fetch(statement).await?;
        (rows.iter())
            .map(|found| Ok((found.try_get("storage_key")?, entry(found)?)))
            .collect::<sqlx::Result<_>>()
            .map_err(StoreError::unavailable)
    }

    /// For how long the server process with this id has had no statement, or `None` if it is gone.
    pub(super) async fn idle_time(&self, backend: i32) -> Result<Option<Duration>, StoreError> {
        let found = self.fetch(|| sqlx::query(IDLE_TIME).bind(backend)).await?;
        let millis = found
            .first()
            .map(|row| row.try_get::<i64, _>(0))
            .transpose();
        Ok((millis.map_err(StoreError::unavailable)?)
            .map(|it| Duration::from_millis(it.unsigned_abs())))
    }

    /// Runs one statement and, if it loses a race, again at READ COMMITTED, where it cannot.
    async fn fetch(
        &self,
        statement: impl Fn() -> Statement<'static> + Sync,
    ) -> Result<Vec<PgRow>, StoreError> {
        let statement = &statement;
        let run = self.connections.run(|connection, _| {
            async move {
                if let Some(rows) = unless_raced(statement().fetch_all(&mut *connection).await)? {
                    return Ok(rows);
                }
                let mut transaction = connection.begin_with(BEGIN).await?;
                let rows = statement().fetch_all(&mut *transaction).await?;
                transaction.commit().await.map(|()| rows)
            }
            .boxed()
        });
        run.await
    }

    async fn fetch_one(
        &self,
        statement: impl Fn() -> Statement<'static> + Sync,
    ) -> Result<PgRow, StoreError> {
        let row = self.fetch(statement).await?.pop();
        row.ok_or_else(|| StoreError::unavailable(sqlx::Error::RowNotFound))
    }
}

impl Purge for Database {
    async fn purge(&self) -> Result<u64, StoreError> {
        let statement = || sqlx::query(self.sql.purge.clone()).bind(PURGE_BATCH);
        let deleted = self.fetch_one(statement).await?.try_get::<i64, _>(0);
        Ok(deleted.map_err(StoreError::unavailable)?.unsigned_abs())
    }
}
