//! Applies any operation by the state machine, under the lock of its lease's row.

use std::{
    mem,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use futures_util::FutureExt;
use sqlx::{Connection, PgConnection, Row as _};

use super::{
    batched::Read,
    connections::Connections,
    error::is_denied,
    fetch::BEGIN,
    statements::{Statement, Statements, at_key},
    steps::{self, StepsTable},
};
use crate::store::{
    StorageKey, StoreError,
    machine::{self, Micros, Operation, Outcome, Row, steps::pack},
    sql::columns,
};

/// What a connection that works gave. The error is that of an unreadable record.
type Answer = Result<Outcome, StoreError>;

#[derive(Clone, Copy)]
pub(super) struct Locked<'a> {
    pub(super) sql: &'a Statements,
    pub(super) steps: &'a StepsTable,
}

impl Locked<'_> {
    pub(super) async fn apply(self, connections: &Connections, operation: &Operation) -> Answer {
        let was_sent = &AtomicBool::new(false);
        let run = connections.run(|session, _| {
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
                let answer = self.apply_on(&mut session.connection, operation).await;
                if answer.as_ref().is_err_and(is_denied) {
                    was_sent.store(false, Relaxed);
                }
                answer
            }
            .boxed()
        });
        run.await?
    }

    /// Reads the key, applies the operation and writes it back, all under the lock of its lease.
    pub(super) async fn apply_on(
        self,
        connection: &mut PgConnection,
        operation: &Operation,
    ) -> sqlx::Result<Answer> {
        let key = operation.key();
        let mut transaction = connection.begin_with(BEGIN).await?;
        let lock = at_key(&self.sql.lock_lease, key);
        lock.execute(&mut *transaction).await?;
        let mut is_record_locked = false;
        loop {
            let read = Read(*key).alone(self.sql);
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
}
