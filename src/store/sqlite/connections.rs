//! Opens the store's connections, with the pragmas that it needs whatever the application's hook sets.

use sqlx::{
    AssertSqlSafe, ConnectOptions, Connection, SqliteConnection, SqlitePool,
    sqlite::{SqliteConnectOptions, SqlitePoolOptions},
};

use super::{lock, risks::Settings};

const READERS: u32 = 4;

/// Readers get these too, since whichever connection closes last checkpoints the log.
const PRAGMAS: [(&str, &str); 3] = [
    // A claim must be on disk before its handler starts, whatever the application settles for.
    ("synchronous", "EXTRA"),
    ("fullfsync", "ON"),
    // A log that has grown shrinks to 64 MiB when it starts again.
    ("journal_size_limit", "67108864"),
];

pub(super) struct Pools {
    pub(super) reads: SqlitePool,
    pub(super) writes: SqlitePool,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Reader,
    Writer,
}

/// Opens connections to one database.
pub(super) struct Opener {
    options: SqliteConnectOptions,
    /// An empty copy of the application's pool, which runs its `after_connect` hook.
    factory: Option<SqlitePool>,
}

/// What becomes of the file's journal mode.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Journal {
    AsItIs,
    Wal,
    /// On an SQLite whose WAL mode can corrupt the file, a rollback journal.
    WalIfSafe,
}

impl Opener {
    /// `application` is the options of its pool, if the store is to use that one's database.
    pub(super) fn new(
        options: SqliteConnectOptions,
        application: Option<SqlitePoolOptions>,
    ) -> Self {
        let options = options.busy_timeout(lock::PATIENCE);
        let factory = application.map(|pool| lazy_pool(pool, READERS + 1, options.clone()));
        let set = |options: SqliteConnectOptions, (name, value)| options.pragma(name, value);
        let options = PRAGMAS.into_iter().fold(options, set);
        Self { options, factory }
    }

    /// A connection, and the settings that it had before the store's pragmas.
    pub(super) async fn first(
        &self,
        journal: Journal,
    ) -> sqlx::Result<(SqliteConnection, Settings)> {
        // A change of mode takes a lock that the busy timeout does not wait for.
        match lock::patiently(lock::PATIENCE, || self.try_first(journal)).await {
            // The caller refuses a mode that is unsafe, with a better reason than this.
            Err(error) if lock::is_busy(&error) => self.try_first(Journal::AsItIs).await,
            opened => opened,
        }
    }

    async fn try_first(&self, journal: Journal) -> sqlx::Result<(SqliteConnection, Settings)> {
        let mut connection = match &self.factory {
            Some(factory) => factory.acquire().await?.detach(),
            None => self.options.connect().await?,
        };
        let prepared = async {
            if journal != Journal::AsItIs {
                let is_risky = Settings::of(&mut connection).await?.risk_of_wal().is_some();
                let avoids_wal = is_risky && journal == Journal::WalIfSafe;
                let mode = if avoids_wal { "DELETE" } else { "WAL" };
                set(&mut connection, "journal_mode", mode).await?;
            }
            prepare(&mut connection, Role::Reader).await
        };
        match prepared.await {
            Ok(settings) => Ok((connection, settings)),
            // It would keep the next try, or another instance's, from changing the mode.
            Err(error) => connection.close().await.and(Err(error)),
        }
    }

    pub(super) fn pools(self, settings: &Settings) -> Pools {
        let pool = |role, size| {
            lazy_pool(
                hooked(role, self.factory.clone()),
                size,
                self.options.clone(),
            )
        };
        let writes = pool(Role::Writer, 1);
        let reads = if settings.is_wal() {
            pool(Role::Reader, READERS)
        } else {
            // In the other modes a reader and a writer shut each other out, so they take turns.
            writes.clone()
        };
        Pools { reads, writes }
    }
}

fn hooked(role: Role, factory: Option<SqlitePool>) -> SqlitePoolOptions {
    SqlitePoolOptions::new().after_connect(move |connection, _| {
        let factory = factory.clone();
        Box::pin(async move {
            // A pool has one hook, and sqlx gives no way to call another from it. So the
            // connection is swapped for one on which the application's has run.
            if let Some(factory) = factory {
                *connection = factory.acquire().await?.detach();
            }
            prepare(connection, role).await.map(drop)
        })
    })
}

fn lazy_pool(pool: SqlitePoolOptions, size: u32, options: SqliteConnectOptions) -> SqlitePool {
    let pool = pool.min_connections(0).max_connections(size);
    // A database in memory lasts only as long as a connection to it.
    let pool = pool.idle_timeout(None).max_lifetime(None);
    pool.test_before_acquire(false).connect_lazy_with(options)
}

async fn prepare(connection: &mut SqliteConnection, role: Role) -> sqlx::Result<Settings> {
    set(connection, "busy_timeout", lock::PATIENCE.as_millis()).await?;
    let settings = Settings::of(connection).await?;
    for (name, value) in PRAGMAS {
        set(connection, name, value).await?;
    }
    if role == Role::Writer && settings.is_wal() {
        let timeout = lock::WAL_BUSY_TIMEOUT.as_millis();
        set(connection, "busy_timeout", timeout).await?;
    }
    Ok(settings)
}

async fn set(
    connection: &mut SqliteConnection,
    name: &'static str,
    value: impl std::fmt::Display,
) -> sqlx::Result<()> {
    let pragma = sqlx::raw_sql(AssertSqlSafe(format!("PRAGMA {name} = {value}")));
    pragma.execute(connection).await.map(drop)
}
