//! The request transaction, on a connection of the application's pool.
//!
//! Every wait on that connection has a deadline, after which it is closed and so rolls back.

use std::{
    io,
    pin::pin,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use async_trait::async_trait;
use futures_util::{
    FutureExt,
    future::{Either, select},
};
use sqlx::{AssertSqlSafe, Connection, FromRow, PgConnection};
use tokio::{
    runtime::Handle,
    sync::{MappedMutexGuard, Mutex, MutexGuard},
    task::{AbortHandle, JoinHandle},
    time::{Instant, sleep, timeout},
};

use super::{
    begin::{Begun, begin},
    database::Database,
    error::{is_aborted, is_disconnect, is_fenced_out, is_missing_savepoint},
    pooled::Pooled,
    source::{Source, Sql, parameter},
    statements::{IS_OPEN_AND_ROLE, USE_INDEXES},
};
use crate::store::{
    FencedEntry, StoreError, Transactions,
    error::within,
    transaction::{Commit, Rollback, Staged, StoreTransaction, TransactionOptions},
};

/// How often the transaction is pinged within its `max_silence`.
const PINGS_PER_SILENCE: u32 = 4;

/// How long one clone of the handle may keep the connection idle while another waits for it.
const MAX_IDLE_HOLD: Duration = Duration::from_secs(2);

/// One request's transaction, which begins when the handler first asks for its connection.
pub(crate) struct PostgresTransaction {
    source: Arc<dyn Source>,
    options: TransactionOptions,
    open: Arc<Mutex<Option<Open>>>,
    /// The server process of a transaction that has begun.
    backend: OnceLock<i32>,
    used: AtomicBool,
    closed: AtomicBool,
    has_entry: AtomicBool,
    ended_by_handler: Arc<AtomicBool>,
}

struct Open {
    connection: Pooled,
    /// The role that it began with, as a literal.
    role: String,
    pinger: AbortHandle,
}

impl Drop for Open {
    fn drop(&mut self) {
        self.pinger.abort();
    }
}

impl Transactions for Sql {
    fn prepare(&self, options: TransactionOptions) -> Arc<dyn StoreTransaction> {
        Arc::new(PostgresTransaction {
            source: Arc::clone(&self.0),
            options,
            open: Arc::default(),
            backend: OnceLock::new(),
            used: AtomicBool::new(false),
            closed: AtomicBool::new(false),
            has_entry: AtomicBool::new(false),
            ended_by_handler: Arc::default(),
        })
    }
}

impl PostgresTransaction {
    /// What reaches the server is boxed. A handler's future holds this one, and the compiler refuses
    /// one that is nested too deeply.
    pub(crate) async fn connection(&self) -> sqlx::Result<MappedMutexGuard<'_, PgConnection>> {
        let ended = || sqlx::Error::InvalidArgument("the request's transaction has ended".into());
        self.used.store(true, SeqCst);
        let mut open = self.lock_for_handler().await?;
        if self.closed.load(SeqCst) {
            return Err(ended());
        }
        if self.backend.get().is_none() {
            *open = Some(self.begin().boxed().await?);
        }
        // When a savepoint fails or is dropped half made, sqlx rolls the whole transaction back.
        MutexGuard::try_map(open, |open| {
            Some(&mut *open.as_mut()?.connection).filter(|it| it.is_in_transaction())
        })
        .map_err(|_| ended())
    }

    /// Clones of the handle take turns. One that holds the connection without using it is most
    /// likely waiting for this very call.
    async fn lock_for_handler(&self) -> sqlx::Result<MutexGuard<'_, Option<Open>>> {
        let mut lock = pin!(self.open.lock());
        loop {
            if let Ok(open) = timeout(MAX_IDLE_HOLD / 2, &mut lock).await {
                return Ok(open);
            }
            // The lock stays queued for, so it is polled while the server is asked.
            match select(&mut lock, self.idle_time().boxed()).await {
                Either::Left((open, _)) => return Ok(open),
                Either::Right((idle, _)) if idle.is_none_or(|idle| idle >= MAX_IDLE_HOLD) => {
                    let mistake = "a clone of this `Transaction` holds its connection: drop the \
                                   value from that `connection()` call before asking for another";
                    return Err(sqlx::Error::InvalidArgument(mistake.into()));
                }
                Either::Right(_) => {}
            }
        }
    }

    /// `None` if the server has ended the transaction, and zero if that cannot be told.
    async fn idle_time(&self) -> Option<Duration> {
        let Some(&backend) = self.backend.get() else {
            return Some(Duration::ZERO);
        };
        let ask = async { self.source.database().await?.idle_time(backend).await };
        let idle = within(self.options.timeout, ask);
        idle.await.unwrap_or(Some(Duration::ZERO))
    }

    async fn database(&self) -> sqlx::Result<&Database> {
        let opened = within(self.options.timeout, self.source.database()).await;
        Ok(opened.map_err(io::Error::other)?)
    }

    async fn begin(&self) -> sqlx::Result<Open> {
        let Begun {
            connection,
            backend,
            role,
        } = begin(self.database().await?, self.options).await?;
        self.backend.get_or_init(|| backend);
        let pinging = keep_alive(Arc::downgrade(&self.open), self.options.max_silence);
        let pinger = tokio::spawn(timeout(self.options.max_life, pinging)).abort_handle();
        Ok(Open {
            connection,
            role,
            pinger,
        })
    }

    async fn stage_in(&self, open: &mut Open, entry: Option<&FencedEntry>) -> sqlx::Result<Staged> {
        // The handler may have taken a role that cannot write records. Rights are checked before a
        // statement starts, so the write cannot itself change back.
        let ask = format!(
            "{IS_OPEN_AND_ROLE}; {USE_INDEXES}; SET LOCAL role = {}",
            open.role
        );
        let ask = entry.map_or(IS_OPEN_AND_ROLE, |_| &ask);
        let found = sqlx::raw_sql(AssertSqlSafe(ask)).fetch_one(&mut *open.connection);
        let (is_open, handlers_role) = <(bool, String)>::from_row(&found.await?)?;
        if !is_open {
            self.ended_by_handler.store(true, SeqCst);
            return Ok(Staged::Spoiled("it had ended"));
        }
        let Some(entry) = entry else {
            return Ok(Staged::Ready);
        };
        self.has_entry.store(true, SeqCst);
        let stage = sqlx::query(self.database().await?.sql.stage.clone());
        let stage = stage.bind(parameter(entry)).bind(handlers_role);
        match stage.execute(&mut *open.connection).await {
            Err(error) if is_fenced_out(&error) => Ok(Staged::KeyLost),
            staged => staged.map(|_| Staged::Ready),
        }
    }

    /// Shuts the handler out, and starts the rollback unless there is nothing left to roll back.
    fn start_rollback(&self) -> Option<JoinHandle<()>> {
        if self.closed.swap(true, SeqCst) || !self.is_used() {
            return None;
        }
        let (open, ended) = (Arc::clone(&self.open), Arc::clone(&self.ended_by_handler));
        let deadline = self.options.timeout;
        Some(Handle::try_current().ok()?.spawn(async move {
            let Some(mut open) = open.lock().await.take() else {
                return;
            };
            let rollback = timeout(deadline, roll_back(&mut open.connection, &ended));
            if let Ok(Ok(())) = rollback.await {
                open.connection.give_back();
            }
        }))
    }
}

async fn roll_back(connection: &mut Pooled, ended: &AtomicBool) -> sqlx::Result<()> {
    ended.fetch_or(!connection.is_in_transaction(), SeqCst);
    // The failure of a query that the handler gave up on must not be taken for the probe's.
    let _ = connection.ping().await;
    // Any end of the transaction takes its savepoint with it. Unlike a query, this also works after
    // a failed statement, which may have been in a new transaction of the handler's.
    let probe = sqlx::raw_sql("ROLLBACK TO SAVEPOINT tower_idempotency");
    let probe = probe.execute(&mut **connection).await;
    ended.fetch_or(probe.is_err_and(|it| is_missing_savepoint(&it)), SeqCst);
    connection.roll_back().await
}

/// Shows the server that the process lives while its handler is busy with something else.
async fn keep_alive(open: Weak<Mutex<Option<Open>>>, silence: Duration) {
    loop {
        sleep(silence / PINGS_PER_SILENCE).await;
        let Some(open) = open.upgrade() else { return };
        let mut open = open.lock().await;
        // By this deadline the server has ended the transaction.
        if let Some(Open { connection, .. }) = &mut *open
            && timeout(silence, connection.ping()).await.is_err()
        {
            *open = None;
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

    /// From here a slow statement looks like one that was cut off, so the server is asked.
    async fn until_stuck(&self) {
        let mut times_held = 0;
        loop {
            sleep(self.options.max_silence / PINGS_PER_SILENCE).await;
            times_held = self.open.try_lock().map_or(times_held + 1, |_| 0);
            if times_held > PINGS_PER_SILENCE && self.idle_time().await.is_none() {
                return;
            }
        }
    }

    async fn stage(&self, entry: Option<&FencedEntry>) -> Result<Staged, StoreError> {
        let mut open = self.open.lock().await;
        let Some(open) = &mut *open else {
            return match self.backend.get() {
                Some(_) => Err(StoreError::unavailable("its connection went silent")),
                None => Ok(Staged::Spoiled("it could not begin")),
            };
        };
        match self.stage_in(open, entry).await {
            Ok(staged) => Ok(staged),
            Err(error) if is_aborted(&error) => Ok(Staged::Spoiled("a statement in it failed")),
            Err(error) => Err(StoreError::unavailable(error)),
        }
    }

    async fn commit(&self) -> Result<Commit, StoreError> {
        self.closed.store(true, SeqCst);
        let Some(mut open) = self.open.lock().await.take() else {
            return Ok(Commit::Refused(None));
        };
        let sent = Instant::now();
        match open.connection.commit().await {
            Ok(()) => {
                open.connection.give_back();
                // The layer then looks for the entry, and that waits for the standby.
                if self.has_entry.load(SeqCst)
                    && self
                        .source
                        .if_open()
                        .is_some_and(|it| it.durability.doubts(sent))
                {
                    let cause =
                        "it took so long that its wait for a standby may have been cancelled";
                    return Err(StoreError::unavailable(cause));
                }
                Ok(Commit::Done)
            }
            Err(error) if error.as_database_error().is_some() && !is_disconnect(&error) => {
                // Serialization failures can be frequent, and must not each cost a connection.
                if open.connection.roll_back().await.is_ok() {
                    open.connection.give_back();
                }
                Ok(Commit::Refused(Some(StoreError::unavailable(error))))
            }
            Err(error) => Err(StoreError::unavailable(error)),
        }
    }

    fn close(&self) {
        self.start_rollback();
    }

    async fn roll_back(&self) -> Rollback {
        if let Some(rollback) = self.start_rollback()
            && timeout(self.options.timeout, rollback).await.is_err()
        {
            tracing::warn!("the request's transaction is slow to roll back");
        }
        if self.ended_by_handler.load(SeqCst) {
            return Rollback::EndedByWork;
        }
        Rollback::Whole
    }
}
