use std::time::Duration;

use tower_idempotency::{SqliteStore, Store, store::Claim};

use crate::{
    File, execute, select,
    sql::{
        GOLDEN_STORAGE_KEY, HOUR, acquire, assert_replays, assert_unreadable, claim, eventually,
        finish, leave_expired_and_live_keys,
    },
};

const COUNT: &str = "SELECT count(*) FROM idempotency_records";

#[tokio::test]
async fn rows_keep_their_format() {
    let file = File::new();
    let (store, pool) = (file.store().await, file.pool());
    let (owner, refused) = (claim("key"), claim("key"));
    let hex = |claim: &Claim| hex::encode(claim.owner().as_bytes());
    acquire(&store, &owner).await;
    store.release(&refused).await.unwrap();

    let lease = "SELECT lower(hex(settled_owners)) || ' ' || (expires_at - lease_ends_at) \
        FROM idempotency_records";
    let expected = format!("{} 3600000000", hex(&refused));
    assert_eq!(select(&pool, lease).await, expected);

    finish(&store, &owner).await;
    let record = "SELECT lower(concat_ws(' ', format, hex(storage_key), attempt, hex(fingerprint), \
        hex(owner), hex(scoped_key), response)) FROM idempotency_records";
    let expected = format!(
        "1 {GOLDEN_STORAGE_KEY} 1 01{} {} {} response",
        "07".repeat(32),
        hex(&owner),
        hex::encode("4:shop4:user6:al\0ice3:key"),
    );
    assert_eq!(select(&pool, record).await, expected);
}

#[tokio::test]
async fn a_damaged_or_newer_row_is_unreadable() {
    let file = File::new();
    let (store, pool) = (file.store().await, file.pool());
    for damage in [
        "format = 0",
        "format = 2",
        "format = 1000000",
        "attempt = 0",
        "attempt = NULL",
        "attempt = 5000000000",
        "fingerprint = x'00'",
        "owner = x'00'",
        "settled_owners = x'00'",
        "lease_ends_at = NULL",
        "scoped_key = NULL",
    ] {
        acquire(&store, &claim("key")).await;
        execute(&pool, &format!("UPDATE idempotency_records SET {damage}")).await;
        assert_unreadable(&store, "key", damage).await;
    }
}

#[tokio::test]
async fn expired_rows_are_purged_and_live_ones_stay() {
    let file = File::new();
    let builder = SqliteStore::builder().purge_interval(Duration::from_millis(20));
    let (store, pool) = (builder.open(&file.path).await.unwrap(), file.pool());
    leave_expired_and_live_keys(&store).await;
    eventually("two are left", async || select(&pool, COUNT).await == "2").await;
    assert_replays(&store, "completed").await;
}

#[tokio::test]
async fn a_backlog_is_purged_without_waiting_for_the_next_interval() {
    let file = File::new();
    let builder = SqliteStore::builder().purge_interval(HOUR);
    let (store, pool) = (builder.open(&file.path).await.unwrap(), file.pool());
    let backlog = "
        WITH RECURSIVE numbers (n) AS (SELECT 1 UNION SELECT n + 1 FROM numbers WHERE n < 2500)
        INSERT INTO idempotency_records (storage_key, format, expires_at, settled_owners)
        SELECT randomblob(32), 1, n, x'' FROM numbers";
    execute(&pool, backlog).await;

    acquire(&store, &claim("starts the purge")).await;
    eventually("one is left", async || select(&pool, COUNT).await == "1").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn two_stores_that_purge_one_file_keep_its_log_short() {
    let file = File::new();
    let (stores, pool) = ([file.store().await, file.store().await], file.pool());
    let backlog = "
        WITH RECURSIVE numbers (n) AS (SELECT 1 UNION SELECT n + 1 FROM numbers WHERE n < 40000)
        INSERT INTO idempotency_records (storage_key, format, expires_at, settled_owners)
        SELECT randomblob(32), 1, abs(random() % 1000000), x'' FROM numbers;
        PRAGMA wal_checkpoint(TRUNCATE)";
    execute(&pool, backlog).await;
    let log = file.path.with_extension("db-wal");
    let (database, mut longest) = (file.path.metadata().unwrap().len(), 0);

    for (store, key) in stores.iter().zip(["a", "b"]) {
        acquire(store, &claim(key)).await;
    }
    eventually("two are left", async || {
        longest = longest.max(log.metadata().unwrap().len());
        select(&pool, COUNT).await == "2"
    })
    .await;
    // Each of the 40 batches rewrites about half of the file's pages.
    assert!(longest < 6 * database, "{longest} bytes beside {database}");
}
