//! Opens the store's connections, with the pragmas that it needs whatever the application's hook sets.

use sqlx::{
    AssertSqlSafe, SqliteConnection, SqlitePool,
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

impl Pools {
    /// `application` is the options of its pool, if the store is to use that one's database.
    pub(super) async fn connect(
        options: SqliteConnectOptions,
        application: Option<SqlitePoolOptions>,
    ) -> sqlx::Result<Self> {
        let options = options.busy_timeout(lock::PATIENCE);
        let factory = application.map(|pool| lazy_pool(pool, READERS + 1, options.clone()));
        let set = |options: SqliteConnectOptions, (name, value)| options.pragma(name, value);
        let options = PRAGMAS.into_iter().fold(options, set);
        let pool = |role, size| lazy_pool(hooked(role, factory.clone()), size, options.clone());

        let writes = pool(Role::Writer, 1);
        // Switching to WAL takes a lock that the busy timeout does not wait for.
        let settings = lock::patiently(lock::PATIENCE, || async {
            Settings::of(&mut *writes.acquire().await?).await
        });
        let reads = if settings.await?.is_wal() {
            pool(Role::Reader, READERS)
        } else {
            // In the other modes a reader and a writer shut each other out, so they take turns.
            writes.clone()
        };
        Ok(Self { reads, writes })
    }
}

/// `factory` is an empty copy of the application's pool, which runs its `after_connect` hook.
fn hooked(role: Role, factory: Option<SqlitePool>) -> SqlitePoolOptions {
    SqlitePoolOptions::new().after_connect(move |connection, _| {
        let factory = factory.clone();
        Box::pin(async move {
            // A pool has one hook, and sqlx gives no way to call another from it. So the
            // connection is swapped for one on which the application's has run.
            if let Some(factory) = factory {
                *connection = factory.acquire().await?.detach();
            }
            prepare(connection, role).await
        })
    })
}

fn lazy_pool(pool: SqlitePoolOptions, size: u32, options: SqliteConnectOptions) -> SqlitePool {
    let pool = pool.min_connections(0).max_connections(size);
    // A database in memory lasts only as long as a connection to it.
    let pool = pool.idle_timeout(None).max_lifetime(None);
    pool.test_before_acquire(false).connect_lazy_with(options)
}

async fn prepare(connection: &mut SqliteConnection, role: Role) -> sqlx::Result<()> {
    set(connection, "busy_timeout", lock::PATIENCE.as_millis()).await?;
    let settings = Settings::of(connection).await?;
    for (name, value) in PRAGMAS {
        set(connection, name, value).await?;
    }
    if role == Role::Writer {
        settings.warn();
        if settings.is_wal() {
            let timeout = lock::WAL_BUSY_TIMEOUT.as_millis();
            set(connection, "busy_timeout", timeout).await?;
        }
    }
    Ok(())
}

async fn set(
    connection: &mut SqliteConnection,
    name: &'static str,
    value: impl std::fmt::Display,
) -> sqlx::Result<()> {
    let pragma = sqlx::raw_sql(AssertSqlSafe(format!("PRAGMA {name} = {value}")));
    pragma.execute(connection).await.map(drop)
}
