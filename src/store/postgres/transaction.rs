//! The request transaction, on a connection of the application's pool.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::FutureExt;
use sqlx::{AssertSqlSafe, Connection, PgConnection, Postgres, Row};
use tokio::{
    runtime::Handle,
    sync::{MappedMutexGuard, Mutex, MutexGuard},
    task::{AbortHandle, JoinHandle},
    time::timeout,
};

use super::{
    database::{BEGIN, Database, as_owner, at_key},
    error::{is_aborted, is_disconnect},
    statements::IS_OPEN,
};
use crate::store::{
    Claim, Record, StoreError,
    machine::{Operation, Outcome},
    transaction::{Commit, Isolation, Rollback, Staged, StoreTransaction, TransactionOptions},
};

/// One request's transaction, which begins when the handler first asks for its connection.
pub(crate) struct PostgresTransaction {
    database: Arc<Database>,
    options: TransactionOptions,
    open: Arc<Mutex<Option<Open>>>,
    used: AtomicBool,
    ended: AtomicBool,
    escaped: Arc<AtomicBool>,
}

struct Open {
    transaction: sqlx::Transaction<'static, Postgres>,
    _heartbeat: Heartbeat,
}

struct Heartbeat(AbortHandle);

impl Drop for Heartbeat {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl PostgresTransaction {
    pub(super) fn new(database: Arc<Database>, options: TransactionOptions) -> Self {
        Self {
            database,
            options,
            open: Arc::default(),
            used: AtomicBool::new(false),
            ended: AtomicBool::new(false),
            escaped: Arc::default(),
        }
    }

    pub(crate) async fn connection(&self) -> sqlx::Result<MappedMutexGuard<'_, PgConnection>> {
        let ended = || sqlx::Error::InvalidArgument("the request's transaction has ended".into());
        self.used.store(true, SeqCst);
        let mut open = self.open.lock().await;
        if self.ended.load(SeqCst) {
            return Err(ended());
        }
        if open.is_none() {
            *open = Some(self.begin().await?);
        }
        // When a savepoint fails or is dropped half made, sqlx rolls the whole transaction back.
        MutexGuard::try_map(open, |open| {
            Some(&mut *open.as_mut()?.transaction).filter(|it| it.is_in_transaction())
        })
        .map_err(|_| ended())
    }

    /// Shuts the handler out, and starts the rollback unless there is nothing left to roll back.
    fn end(&self) -> Option<JoinHandle<()>> {
        if self.ended.swap(true, SeqCst) || !self.is_used() {
            return None;
        }
        let (open, escaped) = (Arc::clone(&self.open), Arc::clone(&self.escaped));
        Some(Handle::try_current().ok()?.spawn(async move {
            let open = open.lock().await.take();
            if let Some(mut open) = open {
                escaped.fetch_or(!open.transaction.is_in_transaction(), SeqCst);
                let is_open = sqlx::query_scalar(IS_OPEN).fetch_one(&mut *open.transaction);
                escaped.fetch_or(matches!(is_open.await, Ok(false)), SeqCst);
                // If this fails the connection is broken, which rolls back too.
                open.transaction.rollback().await.ok();
            }
        }))
    }

    async fn begin(&self) -> sqlx::Result<Open> {
        let level = match self.options.isolation {
            Isolation::ReadCommitted => "READ COMMITTED",
            Isolation::RepeatableRead => "REPEATABLE READ",
            Isolation::Serializable => "SERIALIZABLE",
        };
        // Both settings are 32-bit milliseconds. A successor must outwait a frozen predecessor.
        let silence = (self.options.max_silence).min(Duration::from_hours(24));
        let idle = silence.as_millis().max(1);
        let begin = format!(
            "BEGIN ISOLATION LEVEL {level}; SET LOCAL idle_in_transaction_session_timeout = {idle}; \
             SET LOCAL lock_timeout = {}; SET LOCAL tower_idempotency.open = on",
            2 * idle
        );
        let transaction = self
            .database
            .connections
            .pool
            .begin_with(AssertSqlSafe(begin))
            .await?;
        let beating = beat(Arc::downgrade(&self.open), silence / 4);
        let heartbeat = tokio::spawn(timeout(self.options.max_life, beating));
        Ok(Open {
            transaction,
            _heartbeat: Heartbeat(heartbeat.abort_handle()),
        })
    }
}

/// Shows the server that the process lives while its handler is busy with something else.
async fn beat(open: Weak<Mutex<Option<Open>>>, interval: Duration) {
    loop {
        tokio::time::sleep(interval).await;
        let Some(open) = open.upgrade() else { return };
        if let Some(open) = &mut *open.lock().await {
            // A broken connection fails the handler's next statement too.
            open.transaction.ping().await.ok();
        }
    }
}

#[async_trait]
impl StoreTransaction for PostgresTransaction {
    fn options(&self) -> TransactionOptions {
        self.options
    }

    fn is_used(&self) -> bool {
        self.used.load(SeqCst)
    }

    async fn stage(&self, record: &Option<(&Claim, Bytes)>) -> Result<Staged, StoreError> {
        let mut open = self.open.lock().await;
        let Some(Open { transaction, .. }) = &mut *open else {
            return Ok(Staged::Spoiled("it could not begin"));
        };
        let statement = match record {
            None => sqlx::query(IS_OPEN),
            Some((claim, response)) => as_owner(&self.database.sql.stage, claim)
                .bind(claim.ttl())
                .bind(&response[..])
                .bind(claim.fingerprint().as_bytes())
                .bind(claim.key().as_bytes()),
        };
        let row = statement.fetch_one(&mut **transaction).await;
        match row.and_then(|row| Ok((row.try_get("open")?, row.try_get("held")?))) {
            Ok((true, true)) => Ok(Staged::Ready),
            Ok((true, false)) => Ok(Staged::KeyLost),
            Ok((false, _)) => Ok(Staged::Spoiled("it had ended")),
            Err(error) if is_aborted(&error) => Ok(Staged::Spoiled("a statement in it failed")),
            Err(error) => Err(StoreError::unavailable(error)),
        }
    }

    async fn commit(&self) -> Result<Commit, StoreError> {
        self.ended.store(true, SeqCst);
        let Some(open) = self.open.lock().await.take() else {
            return Ok(Commit::Refused(None));
        };
        match open.transaction.commit().await {
            Ok(()) => Ok(Commit::Done),
            Err(error) if error.as_database_error().is_some() && !is_disconnect(&error) => {
                Ok(Commit::Refused(Some(StoreError::unavailable(error))))
            }
            Err(error) => Err(StoreError::unavailable(error)),
        }
    }

    fn close(&self) {
        self.end();
    }

    async fn roll_back(&self) -> Rollback {
        if let Some(rollback) = self.end()
            && timeout(self.options.timeout, rollback).await.is_err()
        {
            tracing::warn!("the request's transaction is slow to roll back");
        }
        if self.escaped.load(SeqCst) {
            return Rollback::EndedByWork;
        }
        Rollback::Whole
    }

    async fn abandon(&self, claim: &Claim) -> Result<Option<Record>, StoreError> {
        let (database, key) = (&*self.database, claim.storage_key());
        let lapse = &Operation::Renew(claim.clone().with_lease(Duration::ZERO));
        let resolve = database.connections.run(|connection, _| {
            async move {
                // The transaction has held this lock since it staged the response, so once the lock
                // is free it has committed or never will.
                let mut waiting = connection.begin_with(BEGIN).await?;
                let lock = at_key(&database.sql.lock_record, key);
                lock.execute(&mut *waiting).await?;
                waiting.rollback().await?;
                database.under_lock(connection, lapse).await
            }
            .boxed()
        });
        Ok(match resolve.await?? {
            Outcome::Found(record) => Some(record),
            _ => None,
        })
    }
}
