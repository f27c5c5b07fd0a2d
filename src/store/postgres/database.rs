//! The operations, on the tables of records, leases and steps.
//!
//! Each common case is one statement, which does nothing unless it applies. Every other case goes
//! through the state machine, under the lock of the lease's row.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use sqlx::{ColumnIndex, Decode, Postgres, Row as _, Type, postgres::PgRow};

use super::{
    batched::{Completion, NewClaim, Read, Renewal},
    batches::Batches,
    connections::Connections,
    fetch::fetch,
    locked::Locked,
    statements::{IDLE_TIME, Statement, Statements, as_owner, at_key, format_of},
    steps::{self, StepsTable},
};
use crate::store::{
    Entry, StorageKey, StoreError,
    machine::{self, Operation, Outcome},
    sql::{PURGE_BATCH, Purge, Scan, Scanned, columns},
};

pub(super) struct Database {
    pub(super) connections: Arc<Connections>,
    pub(super) sql: Arc<Statements>,
    pub(super) steps: StepsTable,
    claims: Batches<NewClaim>,
    /// Apart, so that trouble with the table of steps reaches no other claim.
    resumable_claims: Batches<NewClaim>,
    renewals: Batches<Renewal>,
    completions: Batches<Completion>,
    reads: Batches<Read>,
}

fn column<'r, T: Decode<'r, Postgres> + Type<Postgres>>(
    row: &'r PgRow,
    name: impl ColumnIndex<PgRow>,
) -> Result<T, StoreError> {
    row.try_get(name).map_err(StoreError::unavailable)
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
fn without_writing(found: &PgRow, operation: &Operation) -> Result<Option<Outcome>, StoreError> {
    let now = column(found, "now")?;
    let (write, outcome) = machine::apply(columns::decode(found, now), operation, now)?;
    Ok(write.is_none().then_some(outcome))
}

impl Database {
    pub(super) fn new(connections: Connections, sql: Statements, steps: StepsTable) -> Self {
        let (connections, sql) = (Arc::new(connections), Arc::new(sql));
        Self {
            claims: Batches::new(&connections, &sql),
            resumable_claims: Batches::new(&connections, &sql),
            renewals: Batches::new(&connections, &sql),
            completions: Batches::new(&connections, &sql),
            reads: Batches::new(&connections, &sql),
            connections,
            sql,
            steps,
        }
    }

    pub(super) async fn apply(&self, operation: &Operation) -> Result<Outcome, StoreError> {
        match self.in_one_statement(operation).await? {
            Some(outcome) => Ok(outcome),
            None => Box::pin(self.locked().apply(&self.connections, operation)).await,
        }
    }

    pub(super) fn locked(&self) -> Locked<'_> {
        let (sql, steps) = (&*self.sql, &self.steps);
        Locked { sql, steps }
    }

    /// `None` if the operation needs a write that no single statement makes.
    async fn in_one_statement(&self, operation: &Operation) -> Result<Option<Outcome>, StoreError> {
        let written = match operation {
            Operation::Claim(claim) => {
                let claims = if claim.is_resumable() {
                    &self.resumable_claims
                } else {
                    &self.claims
                };
                return match claims.send(NewClaim(claim.clone())).await? {
                    Some(found) if column(&found, "is_new")? => {
                        let steps = claim.is_resumable().then(Vec::new);
                        Ok(Some(Outcome::Acquired(1, steps)))
                    }
                    Some(found) => without_writing(&found, operation),
                    None => Ok(None),
                };
            }
            Operation::Renew(claim) => self.renewals.send(Renewal(claim.clone())).await?,
            Operation::Complete(claim, response) => {
                let completion = Completion(claim.clone(), response.clone());
                self.completions.send(completion).await?
            }
            Operation::Release(claim) => {
                let settle = || as_owner(&self.sql.settle, claim).bind(format_of(claim));
                self.fetch(settle).await?.pop()
            }
            Operation::RecordStep(claim, step) => {
                self.fetch(|| self.steps.record(claim, step)).await?.pop()
            }
            Operation::ReadText(_) => None,
            _ => return Ok(None),
        };
        match written {
            Some(_) => Ok(Some(Outcome::Applied)),
            None => without_writing(&self.read(operation.key()).await?, operation),
        }
    }

    async fn read(&self, key: &StorageKey) -> Result<PgRow, StoreError> {
        let found = self.reads.send(Read(*key)).await?;
        found.ok_or_else(|| StoreError::unavailable(sqlx::Error::RowNotFound))
    }

    pub(super) async fn get(&self, key: &StorageKey) -> Result<Option<Entry>, StoreError> {
        let found = self.read(key).await?;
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

    fn fetch(
        &self,
        statement: impl Fn() -> Statement<'static> + Sync,
    ) -> impl Future<Output = Result<Vec<PgRow>, StoreError>> {
        // Boxed, or the batched calls would pay for the larger future.
        Box::pin(fetch(&self.connections, statement))
    }
}

impl Purge for Database {
    async fn purge(&self) -> Result<u64, StoreError> {
        let steps = self.steps.is_usable.then_some(&self.steps.purge);
        let mut most = 0;
        for sql in [&self.sql.purge].into_iter().chain(steps) {
            let purge = || sqlx::query(sql.clone()).bind(PURGE_BATCH);
            for deleted in self.fetch(purge).await? {
                most = most.max(column::<i64>(&deleted, 0)?);
            }
        }
        Ok(most.unsigned_abs())
    }
}
