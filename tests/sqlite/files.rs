//! The files at the store's path: who may read them, and what happens when they are not its own any more.
#![cfg(unix)]

use std::{
    env,
    fs::{self, Permissions},
    os::unix::fs::{PermissionsExt, symlink},
    path::Path,
    process::Command,
    time::Duration,
};

use tower_idempotency::{SqliteStore, Store, store::StoreErrorKind};

use crate::{
    File, execute, select,
    sql::{RESPONSE, acquire, assert_replays, claim, eventually, finish},
};

async fn assert_takes_no_new_key(store: &SqliteStore) {
    let error = claim("later").start(store).await.unwrap_err();
    assert_eq!(error.kind(), StoreErrorKind::Refused, "{error}");
    assert!(error.to_string().contains("deleted or replaced"), "{error}");
    assert!(store.check_health().await.is_err());
}

#[tokio::test]
async fn a_store_whose_file_or_log_has_gone_writes_nothing() {
    for name in ["keys.db", "keys.db-wal", "keys.db-shm"] {
        let file = File::new();
        let (store, running) = (file.store().await, claim("running"));
        finish(&store, &claim("done")).await;
        acquire(&store, &running).await;
        fs::remove_file(file.path.with_file_name(name)).unwrap();
        assert_takes_no_new_key(&store).await;
        running.complete(&store, RESPONSE).await.unwrap_err();
    }
}

#[tokio::test]
async fn a_store_whose_file_was_replaced_by_a_backup_takes_no_new_key() {
    for has_log in [true, false] {
        let file = File::new();
        let store = match has_log {
            true => file.store().await,
            false => SqliteStore::from_pool(file.pool()).await.unwrap(),
        };
        let (backup, pool) = (file.path.with_file_name("backup.db"), file.pool());
        execute(&pool, &format!("VACUUM INTO '{}'", backup.display())).await;
        finish(&store, &claim("done")).await;
        assert_replays(&store, "done").await;
        fs::rename(backup, &file.path).unwrap();
        assert_takes_no_new_key(&store).await;
    }
}

#[tokio::test]
async fn a_log_that_the_application_turned_on_later_is_watched_too() {
    let file = File::new();
    let store = SqliteStore::from_pool(file.pool()).await.unwrap();
    execute(&file.pool(), "PRAGMA journal_mode = WAL").await;
    finish(&store, &claim("done")).await;
    fs::remove_file(file.log()).unwrap();
    assert_takes_no_new_key(&store).await;
}

#[tokio::test]
async fn a_link_that_leads_to_another_file_now_stops_new_keys() {
    let (file, other) = (File::new(), File::of_version_1());
    let link = file.path.with_file_name("current.db");
    symlink(&file.path, &link).unwrap();
    let store = SqliteStore::open(&link).await.unwrap();
    finish(&store, &claim("done")).await;
    fs::remove_file(&link).unwrap();
    symlink(&other.path, &link).unwrap();
    assert_takes_no_new_key(&store).await;
}

#[tokio::test]
async fn a_write_is_not_acknowledged_if_the_file_went_while_it_waited() {
    let file = File::new();
    let (store, owner) = (file.store().await, claim("key"));
    acquire(&store, &owner).await;
    let other = file.pool().begin_with("BEGIN IMMEDIATE").await.unwrap();
    let (written, ()) = tokio::join!(owner.complete(&store, RESPONSE), async {
        tokio::time::sleep(Duration::from_millis(50)).await;
        fs::remove_file(&file.path).unwrap();
        other.rollback().await.unwrap();
    });
    assert_eq!(written.unwrap_err().kind(), StoreErrorKind::Unavailable);
}

/// Runs the current test again in a process that notes `key` in the file. It then closes the
/// file, unless that is `crash`.
fn in_another_process(path: &Path, key: &str) {
    let test = std::thread::current().name().unwrap().to_owned();
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([&test, "--exact"]).env("OTHER_PATH", path);
    let output = command.env("OTHER_KEY", key).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

/// Whether this is [that process](in_another_process), which has then done its part.
async fn is_the_other_process() -> bool {
    let (Ok(path), Ok(key)) = (env::var("OTHER_PATH"), env::var("OTHER_KEY")) else {
        return false;
    };
    let options = sqlx::sqlite::SqliteConnectOptions::new().filename(path);
    let pool = sqlx::SqlitePool::connect_lazy_with(options);
    let note =
        format!("CREATE TABLE IF NOT EXISTS notes (key); INSERT INTO notes VALUES ('{key}')");
    execute(&pool, &note).await;
    if key == "crash" {
        std::process::exit(0);
    }
    pool.close().await;
    true
}

#[tokio::test]
async fn after_a_copy_has_dropped_its_locks_a_store_neither_takes_keys_nor_harms_the_file() {
    if is_the_other_process().await {
        return;
    }
    let file = File::new();
    let store = file.store().await;
    finish(&store, &claim("done")).await;
    // Opening a store must not drop the locks itself.
    let second = file.store().await;
    in_another_process(&file.path, "a");
    finish(&second, &claim("still safe")).await;

    let backup = File::new();
    for name in ["keys.db", "keys.db-wal", "keys.db-shm"] {
        fs::copy(
            file.path.with_file_name(name),
            backup.path.with_file_name(name),
        )
        .unwrap();
    }
    in_another_process(&file.path, "b");
    assert!(
        !file.log().exists(),
        "the other process took itself for the last"
    );
    assert_takes_no_new_key(&store).await;
    assert_replays(&store, "done").await;

    // Closing the stores must not delete this one's log.
    in_another_process(&file.path, "crash");
    drop((store, second));
    tokio::time::sleep(Duration::from_millis(300)).await;
    let after = File::holding(&fs::read(&file.path).unwrap());
    fs::copy(file.log(), after.log()).unwrap();
    let notes = select(&after.pool(), "SELECT group_concat(key) FROM notes").await;
    assert_eq!(notes, "a,b,crash");
    assert_replays(&after.store().await, "still safe").await;
}

fn modes(file: &File) -> [u32; 3] {
    let mode = |name| {
        file.path
            .with_file_name(name)
            .metadata()
            .unwrap()
            .permissions()
            .mode()
    };
    ["keys.db", "keys.db-wal", "keys.db-shm"].map(|name| mode(name) & 0o777)
}

fn with_mode(mode: u32) -> File {
    let file = File::of_version_1();
    fs::set_permissions(&file.path, Permissions::from_mode(mode)).unwrap();
    file
}

fn wal_pool(file: &File) -> sqlx::SqlitePool {
    let options = (*file.pool().connect_options()).clone();
    sqlx::SqlitePool::connect_lazy_with(options.pragma("journal_mode", "WAL"))
}

#[tokio::test]
async fn the_stores_files_are_private_unless_somebody_chose_their_mode() {
    for (file, expected) in [
        (File::new(), 0o600),
        (with_mode(0o644), 0o600),
        (with_mode(0o660), 0o660),
    ] {
        let store = file.store().await;
        finish(&store, &claim("new")).await;
        assert_eq!(modes(&file), [expected; 3]);
    }
    for (file, expected) in [(File::new(), 0o600), (with_mode(0o644), 0o644)] {
        let store = SqliteStore::from_pool(wal_pool(&file)).await.unwrap();
        finish(&store, &claim("new")).await;
        assert_eq!(modes(&file), [expected; 3]);
    }
}

#[tokio::test]
async fn a_store_that_is_dropped_closes_its_file() {
    let file = File::new();
    finish(&file.store().await, &claim("key")).await;
    // Only a connection that has the file to itself can leave WAL mode.
    eventually("it is closed", async || {
        let pool = file.pool();
        let left = sqlx::raw_sql("PRAGMA journal_mode = DELETE")
            .execute(&pool)
            .await;
        pool.close().await;
        left.is_ok()
    })
    .await;
}
