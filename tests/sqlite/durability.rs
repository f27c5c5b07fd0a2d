//! What the application's pool may and may not change about the store's connections.

use std::{fs, sync::Arc};

use sqlx::{
    SqlitePool,
    sqlite::{SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous},
};
use tower_idempotency::SqliteStore;
use tracing::instrument::WithSubscriber;

use crate::{
    File, execute, select,
    sql::{assert_replays, claim, finish},
};

const LAX: &str = "PRAGMA synchronous = OFF; PRAGMA fullfsync = OFF; PRAGMA busy_timeout = 60000";

/// A trigger runs on the connection that writes, and so can report that connection's pragmas.
const WATCH: &str = "
    CREATE TABLE seen (pragmas);
    CREATE TRIGGER watch AFTER INSERT ON idempotency_records BEGIN
        INSERT INTO seen
        SELECT printf('synchronous=%d fullfsync=%d busy_timeout=%d cache_size=%d',
            synchronous, fullfsync, timeout, cache_size)
        FROM pragma_synchronous, pragma_fullfsync, pragma_busy_timeout, pragma_cache_size;
    END";

fn with_hook(file: &File, sql: &str) -> SqlitePool {
    let sql: Arc<str> = sql.into();
    let pool = SqlitePoolOptions::new().after_connect(move |connection, _| {
        let sql = sqlx::raw_sql(sqlx::AssertSqlSafe(Arc::clone(&sql)));
        Box::pin(async move { sql.execute(connection).await.map(drop) })
    });
    pool.connect_lazy_with((*file.pool().connect_options()).clone())
}

async fn pragmas_of_writes(file: &File, pool: SqlitePool) -> String {
    let store = SqliteStore::from_pool(pool).await.unwrap();
    execute(&file.pool(), WATCH).await;
    finish(&store, &claim("first")).await;
    finish(&store, &claim("second")).await;
    assert_replays(&store, "first").await;
    let seen = "SELECT group_concat(DISTINCT pragmas) FROM seen";
    select(&file.pool(), seen).await
}

async fn log_of_opening(pool: SqlitePool) -> String {
    let log = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt().with_writer(Arc::new(log.reopen().unwrap()));
    let open = SqliteStore::from_pool(pool).with_subscriber(subscriber.finish());
    finish(&open.await.unwrap(), &claim("key")).await;
    fs::read_to_string(log).unwrap()
}

#[tokio::test]
async fn the_pools_hook_runs_but_cannot_undo_the_stores_pragmas() {
    for (mode, busy_timeout) in [("WAL", 3), ("DELETE", 10_000)] {
        let file = File::new();
        let hook = format!("PRAGMA journal_mode = {mode}; {LAX}; PRAGMA cache_size = 123");
        assert_eq!(
            pragmas_of_writes(&file, with_hook(&file, &hook)).await,
            format!("synchronous=3 fullfsync=1 busy_timeout={busy_timeout} cache_size=123")
        );
    }
}

#[tokio::test]
async fn the_pools_other_hooks_cannot_undo_them_either() {
    let file = File::new();
    let pool = SqlitePoolOptions::new()
        .before_acquire(|connection, _| {
            Box::pin(async { sqlx::raw_sql(LAX).execute(connection).await.map(|_| true) })
        })
        .after_release(|connection, _| {
            Box::pin(async { sqlx::raw_sql(LAX).execute(connection).await.map(|_| true) })
        })
        .connect_lazy_with((*file.pool().connect_options()).clone());
    let seen = pragmas_of_writes(&file, pool).await;
    assert_eq!(
        seen,
        "synchronous=3 fullfsync=1 busy_timeout=10000 cache_size=-2000"
    );
}

#[tokio::test]
async fn a_hook_that_endangers_the_file_is_warned_of_once() {
    for setting in [
        "journal_mode = off",
        "journal_mode = memory",
        "synchronous = OFF",
    ] {
        let file = File::new();
        let log = log_of_opening(with_hook(&file, &format!("PRAGMA {setting}"))).await;
        assert!(log.contains("WARN") && log.contains(setting), "{log}");
        assert_eq!(log.lines().count(), 1, "{log}");
    }
}

#[tokio::test]
async fn connect_options_that_endanger_the_file_are_warned_of() {
    let file = File::new();
    let options = (*file.pool().connect_options()).clone();
    let options =
        (options.journal_mode(SqliteJournalMode::Off)).synchronous(SqliteSynchronous::Off);
    let log = log_of_opening(SqlitePool::connect_lazy_with(options)).await;
    assert!(log.contains("journal_mode = off"), "{log}");
    assert!(log.contains("synchronous = OFF"), "{log}");
}

#[tokio::test]
async fn a_safe_pool_on_the_bundled_sqlite_is_not_warned_of() {
    let file = File::new();
    let usual = with_hook(
        &file,
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL",
    );
    assert_eq!(log_of_opening(usual).await, "");
    let in_memory = SqlitePool::connect("sqlite::memory:").await.unwrap();
    assert_eq!(log_of_opening(in_memory).await, "");
}
