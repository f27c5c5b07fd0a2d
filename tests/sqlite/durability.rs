//! What the application's pool may and may not change about the store's connections.

use std::sync::Arc;

use sqlx::{
    SqlitePool,
    sqlite::{SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous},
};
use tower_idempotency::{
    SqliteStore,
    store::{self, ConnectErrorKind},
};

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
    let store = SqliteStore::builder()
        .accept_loss(true)
        .open_pool(pool)
        .await
        .unwrap();
    execute(&file.pool(), WATCH).await;
    finish(&store, &claim("first")).await;
    finish(&store, &claim("second")).await;
    assert_replays(&store, "first").await;
    let seen = "SELECT group_concat(DISTINCT pragmas) FROM seen";
    select(&file.pool(), seen).await
}

async fn assert_refused_unless_loss_is_accepted(pool: SqlitePool, setting: &str) {
    let error = SqliteStore::from_pool(pool.clone()).await.unwrap_err();
    assert_eq!(error.kind(), ConnectErrorKind::Unusable);
    let text = error.to_string();
    assert!(
        text.contains(setting) && text.contains("accept_loss(true)"),
        "{text}"
    );
    let accepting = SqliteStore::builder().accept_loss(true);
    finish(&accepting.open_pool(pool).await.unwrap(), &claim("key")).await;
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
async fn a_hook_that_endangers_the_file_is_refused() {
    for setting in [
        "journal_mode = off",
        "journal_mode = memory",
        "synchronous = OFF",
    ] {
        let file = File::new();
        let pool = with_hook(&file, &format!("PRAGMA {setting}"));
        assert_refused_unless_loss_is_accepted(pool, setting).await;
    }
}

#[tokio::test]
async fn connect_options_that_endanger_the_file_are_refused() {
    let file = File::new();
    let options = (*file.pool().connect_options()).clone();
    let pool = SqlitePool::connect_lazy_with(options.clone().journal_mode(SqliteJournalMode::Off));
    assert_refused_unless_loss_is_accepted(pool, "journal_mode = off").await;
    let file = File::new();
    let options = options
        .filename(&file.path)
        .synchronous(SqliteSynchronous::Off);
    let pool = SqlitePool::connect_lazy_with(options);
    assert_refused_unless_loss_is_accepted(pool, "synchronous = OFF").await;
}

#[tokio::test]
async fn a_usual_pool_on_the_bundled_sqlite_is_accepted() {
    let file = File::new();
    let usual = with_hook(
        &file,
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL",
    );
    finish(&SqliteStore::from_pool(usual).await.unwrap(), &claim("key")).await;
}

#[tokio::test]
async fn a_url_takes_accept_loss_beside_the_options_of_sqlx() {
    let file = File::new();
    let url = |query| format!("sqlite:{}?{query}", file.path.display());
    let store = store::connect(url("mode=rwc&accept_loss=true")).await;
    finish(&store.unwrap(), &claim("key")).await;
    assert_replays(&file.store().await, "key").await;
    let error = store::connect(url("accept_loss")).await.unwrap_err();
    assert_eq!(error.kind(), ConnectErrorKind::InvalidOptions);
}
