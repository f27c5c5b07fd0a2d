//! The operations, on the tables of records, leases and steps.
//!
//! Each common case is one statement, which does nothing unless it applies. Every other case goes
//! through the state machine, under the lock of the lease's row.

use std::{
    mem,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use bytes::Bytes;
use futures_util::FutureExt;
use sqlx::{Connection, PgConnection, Row as _, postgres::PgRow};

use super::{
    connections::Connections,
    dial::Session,
    error::{is_denied, is_serialization_failure},
    peer::Peer,
    statements::{IDLE_TIME, Statement, Statements, as_owner, at_key},
    steps::{self, StepsTable},
};
use crate::store::{
    Claim, Entry, StorageKey, StoreError,
    machine::{self, Micros, Operation, Outcome, Row, steps::pack},
    sql::{PURGE_BATCH, Purge, Scan, Scanned, columns},
};

/// The limits keep a frozen process from holding a key's lock. They are local, as is the isolation
/// level, because a connection pooler would pass a session's settings on to the application.
pub(super) const BEGIN: &str = "BEGIN ISOLATION LEVEL READ COMMITTED; \
    SET LOCAL lock_timeout = '10s'; SET LOCAL idle_in_transaction_session_timeout = '5s'";

/// What a connection that works gave. The error is that of an unreadable record.
type Answer = Result<Outcome, StoreError>;

pub(super) struct Database {
    pub(super) connections: Connections,
    pub(super) sql: Statements,
    pub(super) steps: StepsTable,
}

/// `step_rows` may be left empty for a record that only has to be matched against a filter.
fn entry(found: &PgRow, step_rows: &[PgRow]) -> sqlx::Result<Result<Option<Entry>, StoreError>> {
    let now = found.try_get("now")?;
    Ok(match columns::decode(found, now) {
        Ok(mut row) => steps::fill(&mut row, step_rows).map(|()| row.entry(now))?,
        Err(unreadable) => Err(unreadable.into()),
    })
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
        let run = self.connections.run(|session, _| {
            async move {
                // Only forgetting is not safe to repeat: the key may be in use again. The ping
                // keeps a connection that died while idle from counting as a try.
                if let Operation::Forget(..) = operation {
                    session.connection.ping().await?;
                    if was_sent.swap(true, Relaxed) {
                        let unknown = "the connection broke; the key may have been forgotten";
                        return Ok(Err(StoreError::unavailable(unknown)));
                    }
                }
                let answer = self.apply_on(session, operation).await;
                if answer.as_ref().is_err_and(is_denied) {
                    was_sent.store(false, Relaxed);
                }
                answer
            }
            .boxed()
        });
        run.await?
    }

    async fn apply_on(&self, session: &mut Session, operation: &Operation) -> sqlx::Result<Answer> {
        let connection = &mut session.connection;
        let answer = if session.peer == Peer::Pooler {
            let mut transaction = connection.begin_with(BEGIN).await?;
            let answer = self.in_one_statement(&mut transaction, operation).await?;
            transaction.commit().await?;
            answer
        } else {
            self.in_one_statement(connection, operation).await?
        };
        match answer {
            Some(answer) => Ok(answer),
            None => self.under_lock(connection, operation).await,
        }
    }

    /// `None` if the operation needs a write that no single statement makes.
    async fn in_one_statement(
        &self,
        connection: &mut PgConnection,
        operation: &Operation,
    ) -> sqlx::Result<Option<Answer>> {
        let statement = match operation {
            Operation::Claim(claim) => return self.claim(connection, operation, claim).await,
            Operation::Renew(claim) => as_owner(&self.sql.of(claim).renew, claim)
                .bind(claim.lease())
                .bind(claim.ttl()),
            Operation::Complete(claim, response) => as_owner(&self.sql.of(claim).complete, claim)
                .bind(claim.ttl())
                .bind(&response[..]),
            Operation::Release(claim) => as_owner(&self.sql.of(claim).settle, claim),
            Operation::RecordStep(claim, step) => self.steps.record(claim, step),
            Operation::ReadText(_) => return self.by_reading(connection, operation).await,
            _ => return Ok(None),
        };
        let result = unless_raced(statement.execute(&mut *connection).await)?;
        if result.is_some_and(|result| result.rows_affected() == 1) {
            return Ok(Some(Ok(Outcome::Applied)));
        }
        self.by_reading(connection, operation).await
    }

    async fn by_reading(
        &self,
        connection: &mut PgConnection,
        operation: &Operation,
    ) -> sqlx::Result<Option<Answer>> {
        let read = at_key(&self.sql.read, operation.key()).fetch_one(connection);
        unless_raced(read.await)?.map_or(Ok(None), |found| without_writing(&found, operation))
    }

    async fn claim(
        &self,
        connection: &mut PgConnection,
        operation: &Operation,
        claim: &Claim,
    ) -> sqlx::Result<Option<Answer>> {
        let scoped_key = pack(claim.key().as_bytes(), claim.is_resumable().then_some(&[]));
        // The loser of a race to insert sees the winner's rows only on its second try.
        for _ in 0..2 {
            let statement = as_owner(&self.sql.of(claim).claim, claim)
                .bind(claim.lease())
                .bind(claim.ttl())
                .bind(claim.fingerprint().as_bytes())
                .bind(&scoped_key[..]);
            let Some(found) = unless_raced(statement.fetch_one(&mut *connection).await)? else {
                continue;
            };
            if found.try_get("acquired")? {
                let steps = claim.is_resumable().then(Vec::new);
                return Ok(Some(Ok(Outcome::Acquired(1, steps))));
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
        let mut is_record_locked = false;
        loop {
            let read = at_key(&self.sql.read, key);
            let found = read.fetch_one(&mut *transaction).await?;
            let now = found.try_get("now")?;
            let mut before = columns::decode(&found, now);
            let step_rows = self
                .steps
                .of(before.as_ref().ok(), key, &mut transaction)
                .await?;
            if let Ok(row) = &mut before {
                steps::fill(row, &step_rows)?;
            }
            let live_record = before.as_ref().ok().and_then(|row| row.record);
            let was_resumable = before.as_ref().is_ok_and(|row| row.steps.is_some());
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
                // A step's transaction may be about to commit, so wait for it and read again.
                if was_resumable && !mem::replace(&mut is_record_locked, true) {
                    let lock = at_key(&self.sql.lock_steps, key);
                    lock.execute(&mut *transaction).await?;
                    continue;
                }
                let write = self.write_record(key, &row, found.try_get("record_expires_at")?);
                if write.execute(&mut *transaction).await?.rows_affected() == 0 {
                    // A request transaction completed the record meanwhile, or it was purged.
                    continue;
                }
            }
            // A resumable record that ends or begins has no steps.
            if was_resumable != row.steps.is_some() {
                at_key(&self.steps.delete, key)
                    .execute(&mut *transaction)
                    .await?;
            }
            let write = self.write_lease(key, &row);
            write.execute(&mut *transaction).await?;
            if let Operation::RecordStep(claim, step) = operation {
                self.steps
                    .record(claim, step)
                    .execute(&mut *transaction)
                    .await?;
            }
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
            .bind(columns::format(row))
            .bind(i64::from(record.attempt))
            .bind(record.fingerprint.as_bytes())
            .bind(columns::token(record.owner))
            .bind(columns::token(record.previous_owner))
            .bind(&pack(record.scoped_key, row.steps.as_ref().map(|_| &[][..]))[..])
            .bind(record.response)
            .bind(record.claimed_at)
            .bind(record.response.map(|_| row.expires_at))
    }

    fn write_lease(&self, key: &StorageKey, row: &Row<'_>) -> Statement<'static> {
        if row.is_empty() || row.record.is_some_and(|record| record.response.is_some()) {
            return at_key(&self.sql.delete_lease, key);
        }
        at_key(&self.sql.write_lease, key)
            .bind(columns::format(row))
            .bind(columns::token(row.holder()))
            .bind(columns::settled_owners(row))
            .bind(columns::lease_ends_at(row))
            .bind(row.expires_at)
    }

    pub(super) async fn get(&self, key: &StorageKey) -> Result<Option<Entry>, StoreError> {
        let found = self.fetch_one(|| at_key(&self.sql.read, key)).await?;
        let with = |step_rows| entry(&found, step_rows).map_err(StoreError::unavailable)?;
        match with(&[])? {
            Some(entry) if entry.steps.is_some() => {
                with(&self.fetch(|| self.steps.read_all(key)).await?)
            }
            ordinary => Ok(ordinary),
        }
    }

    pub(super) async fn scan(&self, scan: &Scan) -> Result<Vec<Scanned>, StoreError> {
        let statement = || {
            let query = sqlx::query(self.sql.scan.clone()).bind(&scan.after);
            query.bind(scan.with_completed).bind(scan.limit)
        };
        let rows = self.fetch(statement).await?;
        (rows.iter())
            .map(|found| Ok((found.try_get("storage_key")?, entry(found, &[])?)))
            .collect::<sqlx::Result<_>>()
            .map_err(StoreError::unavailable)
    }

    /// The value of a step, if it has committed.
    pub(super) async fn step(
        &self,
        key: &StorageKey,
        name: &[u8],
    ) -> Result<Option<Bytes>, StoreError> {
        let read = || at_key(&self.steps.read_one, key).bind(name);
        let value = (self.fetch(read).await?.pop()).map(|row| row.try_get::<Vec<u8>, _>(0));
        Ok(value
            .transpose()
            .map_err(StoreError::unavailable)?
            .map(Bytes::from))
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

    /// Runs one statement and, if it loses a race, again at READ COMMITTED, where it cannot. Through
    /// a pooler it needs that transaction from the start.
    async fn fetch(
        &self,
        statement: impl Fn() -> Statement<'static> + Sync,
    ) -> Result<Vec<PgRow>, StoreError> {
        let statement = &statement;
        let run = self.connections.run(|session, _| {
            async move {
                let connection = &mut session.connection;
                if session.peer != Peer::Pooler
                    && let Some(rows) = unless_raced(statement().fetch_all(&mut *connection).await)?
                {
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
        let steps = self.steps.is_usable.then_some(&self.steps.purge);
        let mut most = 0;
        for sql in [&self.sql.purge].into_iter().chain(steps) {
            let deleted = self
                .fetch_one(|| sqlx::query(sql.clone()).bind(PURGE_BATCH))
                .await?;
            most = most.max(
                deleted
                    .try_get::<i64, _>(0)
                    .map_err(StoreError::unavailable)?,
            );
        }
        Ok(most.unsigned_abs())
    }
}
