//! Rows of formats 1 and 2, and what the versions that write them do to a newer row. A fixture is
//! never rewritten.

#[path = "../sql/resumable.rs"]
mod resumable;

use std::time::Duration;

use resumable::Checkout;
use tower_idempotency::{
    SqliteStore, Store,
    store::{Bytes, Purpose, Queue, Queued, Row, Scan, StoreAdmin, Written},
};

use crate::{
    File, execute, select,
    sql::{GOLDEN_STORAGE_KEY, RESPONSE, acquire, assert_unreadable, claim, eventually, fixture},
};

const SCOPED_KEY: &[u8] = b"4:shop4:user6:al\0ice3:key";
const ONE_STEP: &[u8] = b"\0\0\0\x01\0\0\0\x02=b\0\0\0\x03one";
const ENTRIES: &str = "SELECT count(*) FROM idempotency_records_entries";

/// Claims `key` with the statement of the released versions, which names only their columns.
async fn old_claim(file: &File, format: u8, scoped_key: &[u8]) {
    let columns = "(format, expires_at, attempt, claimed_at, lease_ends_at, fingerprint, owner, \
        previous_owner, settled_owners, scoped_key, response";
    let values = format!(
        "({format}, (unixepoch() + 7200) * 1000000, 1, unixepoch() * 1000000, \
        (unixepoch() + 3600) * 1000000, x'01{}', randomblob(16), NULL, x'', x'{}', NULL",
        "07".repeat(32),
        hex::encode(scoped_key),
    );
    let write = format!(
        "INSERT INTO idempotency_records {columns}, storage_key) \
        VALUES {values}, x'{GOLDEN_STORAGE_KEY}') \
        ON CONFLICT (storage_key) DO UPDATE SET {columns}) = {values})"
    );
    execute(&file.pool(), &write).await;
}

async fn read(store: &SqliteStore) -> (Row, Vec<Bytes>) {
    let found = store.read(&claim("key").storage_key).await;
    found.unwrap().unwrap()
}

/// Leaves a row that has an entry and is in a queue.
async fn new_claim(store: &SqliteStore, key: &str) {
    let claim = claim(key);
    let mut start = claim.holding(Purpose::Start);
    start.appends.push("step".into());
    start.queue = Some(Queued {
        queue: Queue(7),
        delay: Duration::ZERO,
    });
    assert_eq!(claim.write(store, start).await.unwrap(), Written::Yes);
}

#[tokio::test]
async fn data_stored_in_format_1_replays() {
    let file = File::of_version_1();
    fixture::assert_replays(file.store().await).await;
}

#[tokio::test]
async fn data_stored_in_format_2_lists_its_routes_and_steps() {
    let file = File::of_version_2();
    Checkout::new(None).assert_lists(file.store().await).await;
}

#[tokio::test]
async fn data_stored_in_format_2_resumes_and_replays() {
    let file = File::of_version_2();
    Checkout::new(None).assert_resumes(file.store().await).await;
}

#[tokio::test]
async fn the_fixtures_requests_do_the_same_in_the_present_format() {
    let file = File::new();
    fixture::write(file.store().await).await;
    fixture::assert_replays(file.store().await).await;

    let file = File::new();
    Checkout::new(None).write(file.store().await).await;
    Checkout::new(None).assert_lists(file.store().await).await;
    Checkout::new(None).assert_resumes(file.store().await).await;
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
        old_claim(&file, 1, SCOPED_KEY).await;
        assert!(
            store
                .get(&claim("key").storage_key)
                .await
                .unwrap()
                .is_some()
        );
        execute(&pool, &format!("UPDATE idempotency_records SET {damage}")).await;
        assert_unreadable(&store, "key", damage).await;
    }
}

#[tokio::test]
async fn a_row_whose_steps_are_cut_short_is_unreadable() {
    let file = File::new();
    let store = file.store().await;
    for length in 0..ONE_STEP.len() {
        old_claim(&file, 2, &ONE_STEP[..length]).await;
        assert_unreadable(&store, "key", &format!("{length} bytes")).await;
    }
}

#[tokio::test]
async fn a_row_whose_count_of_steps_is_too_low_is_unreadable() {
    let file = File::new();
    let store = file.store().await;
    old_claim(&file, 2, &[&[0; 4], &ONE_STEP[4..], SCOPED_KEY].concat()).await;
    assert_unreadable(&store, "key", "no steps").await;
}

#[tokio::test]
async fn an_old_row_is_rewritten_whole_and_only_as_it_was_read() {
    let file = File::new();
    let (store, pool, claim) = (file.store().await, file.pool(), claim("key"));
    old_claim(&file, 1, SCOPED_KEY).await;
    let take_over = async |seen: Row| {
        let write = claim.holding(Purpose::TakeOver);
        let written = store.write(&claim.storage_key, Some(seen.version), &write);
        written.await.unwrap()
    };

    let (before, _) = read(&store).await;
    let renew = "UPDATE idempotency_records SET lease_ends_at = lease_ends_at + 1";
    execute(&pool, renew).await;
    let Written::Conflict(Some(renewed)) = take_over(before.clone()).await else {
        panic!("the renewal went unnoticed");
    };
    assert_eq!(take_over(renewed).await, Written::Yes);

    let (after, _) = read(&store).await;
    assert_eq!(after.times.unwrap().began, before.times.unwrap().began);
    let row = "SELECT concat(format, attempt, fingerprint, owner, previous_owner, settled_owners, \
        scoped_key, response) FROM idempotency_records";
    assert_eq!(select(&pool, row).await, "3");
}

#[tokio::test]
async fn an_expired_row_of_any_format_is_absent() {
    let file = File::new();
    let (store, pool) = (file.store().await, file.pool());
    for format in 0..5 {
        old_claim(&file, format, SCOPED_KEY).await;
        execute(&pool, "UPDATE idempotency_records SET expires_at = 1").await;
        let scanned = store.scan(Scan::All, None, 10).await.unwrap();
        assert!(scanned.rows.is_empty());
        acquire(&store, &claim("key")).await;
    }
}

#[tokio::test]
async fn a_row_that_an_old_version_overwrites_keeps_nothing_of_the_new_one() {
    let file = File::new();
    let store = file.store().await;
    new_claim(&store, "key").await;
    let (new, _) = read(&store).await;
    old_claim(&file, 1, SCOPED_KEY).await;

    let (old, entries) = read(&store).await;
    assert!(old.version != new.version && old.head != new.head);
    assert_eq!((old.entries, entries.len()), (0, 0));
    let queued = store.scan(Scan::Queued, None, 10).await.unwrap();
    assert!(queued.rows.is_empty());

    let claim = claim("key");
    let mut write = claim.holding(Purpose::TakeOver);
    write.appends.push("own".into());
    let written = store.write(&claim.storage_key, Some(old.version), &write);
    assert_eq!(written.await.unwrap(), Written::Yes);
    assert_eq!(read(&store).await.1, ["own"]);
}

#[tokio::test]
async fn a_key_whose_row_an_old_version_deleted_starts_without_its_entries() {
    let file = File::new();
    let (store, claim) = (file.store().await, claim("key"));
    new_claim(&store, "key").await;
    execute(&file.pool(), "DELETE FROM idempotency_records").await;

    let written = claim.complete(&store, RESPONSE).await;

    assert_eq!(written.unwrap(), Written::Yes);
    assert_eq!(read(&store).await.0.entries, 0);
}

#[tokio::test]
async fn entries_that_an_old_version_left_behind_are_purged() {
    let file = File::new();
    let builder = SqliteStore::builder().purge_interval(Duration::from_millis(20));
    let (store, pool) = (builder.open(&file.path).await.unwrap(), file.pool());
    new_claim(&store, "live").await;
    new_claim(&store, "key").await;
    old_claim(&file, 1, SCOPED_KEY).await;
    let without_rows = "
        WITH RECURSIVE numbers (n) AS (SELECT 1 UNION SELECT n + 1 FROM numbers WHERE n < 2500)
        INSERT INTO idempotency_records_entries SELECT randomblob(32), 1, x'00' FROM numbers";
    execute(&pool, without_rows).await;

    eventually("one is left", async || select(&pool, ENTRIES).await == "1").await;

    let live = store.read(&claim("live").storage_key).await.unwrap();
    assert_eq!(live.unwrap().1, ["step"]);
}
