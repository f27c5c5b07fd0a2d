use std::{env, process::Stdio};

use futures_util::future::join_all;
use sqlx::sqlite::{SqliteConnectOptions, SqlitePoolOptions};
use tokio::process::Command;
use tower_idempotency::{SqliteStore, store::ConnectErrorKind};

use crate::{
    File, execute, select,
    sql::{fixture, winners},
};

const CATALOGUE: &str = "SELECT group_concat(sql, ';' ORDER BY name) FROM sqlite_schema";

async fn assert_is_up_to_date(file: &File) {
    let published = File::new();
    execute(&published.pool(), &SqliteStore::builder().schema().unwrap()).await;
    assert_eq!(
        select(&file.pool(), CATALOGUE).await,
        select(&published.pool(), CATALOGUE).await
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn eight_instances_start_at_once_on_an_old_file() {
    let file = File::of_version_1();
    let stores = join_all((0..8).map(|_| file.store())).await;
    assert_is_up_to_date(&file).await;
    assert_eq!(winners(&stores).await, 1);
    fixture::assert_replays(file.store().await).await;
}

/// The test runs itself as a process that dies inside its second commit, until one has none to make.
#[tokio::test]
async fn a_migration_that_is_killed_goes_on_at_the_next_start() {
    const KILLED: i32 = 9;
    if let Some(path) = env::var_os("OLD_DATABASE") {
        let pool = SqlitePoolOptions::new().after_connect(|connection, _| {
            Box::pin(async {
                let mut has_committed = false;
                connection.lock_handle().await?.set_commit_hook(move || {
                    if std::mem::replace(&mut has_committed, true) {
                        std::process::exit(KILLED);
                    }
                    true
                });
                Ok(())
            })
        });
        let pool = pool.connect_lazy_with(SqliteConnectOptions::new().filename(path));
        return drop(SqliteStore::from_pool(pool).await.unwrap());
    }

    let file = File::of_version_1();
    execute(&file.pool(), "PRAGMA journal_mode = WAL").await;
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([std::thread::current().name().unwrap(), "--exact"]);
    command
        .env("OLD_DATABASE", &file.path)
        .stdout(Stdio::null());
    for code in [KILLED, KILLED, KILLED, KILLED, KILLED, 0] {
        assert_eq!(command.status().await.unwrap().code(), Some(code));
    }
    assert_is_up_to_date(&file).await;
    fixture::assert_replays(file.store().await).await;
}

#[tokio::test]
async fn a_store_that_creates_nothing_names_the_missing_migration() {
    let file = File::of_version_1();
    let (pool, builder) = (file.pool(), SqliteStore::builder().create_if_missing(false));
    let migration = include_str!("../../src/store/sqlite/sql/schema-v3.sql");
    for statement in migration.trim().split_inclusive(';') {
        let error = builder.clone().open(&file.path).await.unwrap_err();
        assert_eq!(error.kind(), ConnectErrorKind::Unusable);
        let text = error.to_string();
        assert!(text.contains("schema-v3.sql") && text.contains("create_if_missing(true)"));
        execute(&pool, statement).await;
    }
    fixture::assert_replays(builder.open(&file.path).await.unwrap()).await;
}

#[tokio::test]
async fn opening_a_file_that_is_up_to_date_needs_no_write_lock() {
    let file = File::new();
    drop(file.store().await);
    let _other = file.pool().begin_with("BEGIN IMMEDIATE").await.unwrap();
    let opened = tokio::time::timeout(std::time::Duration::from_secs(60), file.store()).await;
    assert!(opened.is_ok());
}

#[tokio::test]
async fn what_is_the_applications_is_left_alone() {
    let file = File::of_version_1();
    let pool = file.pool();
    execute(&pool, "PRAGMA user_version = 7; CREATE TABLE orders (id)").await;

    let error = SqliteStore::builder().table("orders").open(&file.path);
    assert_eq!(error.await.unwrap_err().kind(), ConnectErrorKind::Unusable);
    drop(file.store().await);

    let left = "SELECT concat_ws(' ', user_version, group_concat(name)) \
        FROM pragma_user_version, pragma_table_info('orders')";
    assert_eq!(select(&pool, left).await, "7 id");
}
