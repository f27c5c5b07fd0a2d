use std::time::Duration;

use tower_idempotency::{
    PostgresStore,
    store::{Holder, Purpose, Queue, Queued, StoreAdmin, Version, Written},
};

use crate::{
    SERVER, execute, select,
    sql::{
        GOLDEN_STORAGE_KEY, HOUR, RESPONSE, acquire, assert_replays, assert_unreadable, claim,
        eventually, leave_expired_and_live_keys, request,
    },
    store,
};

const COUNTS: &str = "SELECT concat_ws(' ', (SELECT count(*) FROM idempotency_records), \
    (SELECT count(*) FROM idempotency_records_entries), \
    (SELECT count(*) FROM idempotency_records_leases), \
    (SELECT count(*) FROM idempotency_records_steps))";

/// A running record of format 1 or 2 at `claim(key)`. One of format 2 has a step.
fn old_record(key: &str, format: u8) -> String {
    let key = claim(key);
    let no_steps = if format == 2 { "00000000" } else { "" };
    let scoped_key = hex::encode(key.key.as_bytes());
    let (key, owner, digest) = (key.storage_key, "09".repeat(16), "07".repeat(32));
    format!(
        r"INSERT INTO idempotency_records
            (storage_key, format, attempt, claimed_at, fingerprint, owner, scoped_key)
        VALUES ('\x{key}', {format}, 1, now(), '\x01{digest}', '\x{owner}', '\x{no_steps}{scoped_key}');
        INSERT INTO idempotency_records_leases
        VALUES (now() + '1 hour', now() + '2 hours', {format}, '\x{key}', '\x{owner}', '');
        INSERT INTO idempotency_records_steps SELECT now(), now(), '\x{key}', '>a', '' WHERE {format} = 2"
    )
}

#[tokio::test]
async fn rows_keep_their_format() {
    let (store, owner) = (store().await, claim("key"));
    let mut start = owner.holding(Purpose::Start);
    (start.version, start.holder) = (Version(u64::MAX), Some(Holder(7)));
    start.queue = Some(Queued {
        queue: Queue(8),
        delay: 2 * HOUR,
    });
    start.appends = vec!["one".into(), "two".into()];
    assert_eq!(owner.write(&store, start).await.unwrap(), Written::Yes);

    let record = "SELECT concat_ws(' ', format, storage_key, version, encode(head, 'escape'), \
            held_by, queue, queue_delay, date_trunc('minute', lease_end - claimed_at + '1s'), \
            date_trunc('minute', expires_at - claimed_at + '30s'), \
            attempt, fingerprint, owner, previous_owner, scoped_key, response) \
        FROM idempotency_records";
    let key = GOLDEN_STORAGE_KEY;
    let running = format!(r"3 \x{key} -1 running 7 8 02:00:00 01:00:00 02:00:00");
    assert_eq!(select(store.pool(), record).await, running);

    owner.complete(&store, RESPONSE).await.unwrap();
    let version = owner.version().unwrap().0.cast_signed();
    let completed = format!(r"3 \x{key} {version} response 01:00:00");
    assert_eq!(select(store.pool(), record).await, completed);
    let entries = "SELECT string_agg(storage_key::text || ' ' || encode(value, 'escape'), ' ' \
        ORDER BY position) FROM idempotency_records_entries";
    let expected = format!(r"\x{key} one \x{key} two");
    assert_eq!(select(store.pool(), entries).await, expected);
    assert_eq!(select(store.pool(), COUNTS).await, "1 2 0 0");
}

#[tokio::test]
async fn a_damaged_or_newer_row_is_unreadable() {
    let store = store().await;
    for damage in [
        "format = 0",
        "format = 2",
        "format = 4",
        "version = NULL",
        "expires_at = NULL",
        "head = NULL",
        "head = ''",
        "head = substr(head, 1, length(head) - 1)",
        "head = set_byte(head, 0, 4)",
        "head = set_byte(head, 20, get_byte(head, 20) # 1)",
    ] {
        assert_eq!(request(&store, "key").await.0, 201);
        let sql = format!("UPDATE idempotency_records SET {damage}");
        execute(store.pool(), &sql).await;
        assert_unreadable(&store, "key", damage).await;
    }
}

#[tokio::test]
async fn a_damaged_row_of_format_1_is_unreadable() {
    let store = store().await;
    for damage in [
        "UPDATE idempotency_records SET format = 2",
        "UPDATE idempotency_records_leases SET format = 2",
        "UPDATE idempotency_records SET attempt = 0",
        "UPDATE idempotency_records SET attempt = -1",
        "UPDATE idempotency_records SET fingerprint = 'short'",
        "UPDATE idempotency_records SET owner = 'short'",
        "UPDATE idempotency_records SET expires_at = now() + '1 hour'",
        "UPDATE idempotency_records_leases SET settled_owners = 'short'",
        "UPDATE idempotency_records_leases SET lease_ends_at = NULL",
        "DELETE FROM idempotency_records_leases",
    ] {
        execute(store.pool(), "DELETE FROM idempotency_records").await;
        execute(store.pool(), &old_record("key", 1)).await;
        store.get(&claim("key").storage_key).await.unwrap().unwrap();
        execute(store.pool(), damage).await;
        assert_unreadable(&store, "key", damage).await;
        assert_eq!(select(store.pool(), COUNTS).await, "1 0 0 0", "{damage}");
    }
}

async fn purging_store() -> PostgresStore {
    let builder = PostgresStore::builder().purge_interval(Duration::from_millis(20));
    builder.connect(SERVER.create_database()).await.unwrap()
}

async fn until_rows_are(store: &PostgresStore, counts: &str) {
    eventually(counts, async || {
        select(store.pool(), COUNTS).await == counts
    })
    .await;
}

#[tokio::test]
async fn expired_rows_are_purged_with_their_entries_and_live_ones_stay() {
    let store = purging_store().await;
    leave_expired_and_live_keys(&store).await;
    until_rows_are(&store, "2 1 0 0").await;
    assert_replays(&store, "completed").await;
}

#[tokio::test]
async fn an_open_record_of_format_2_is_purged_with_its_lease_and_only_then_its_steps() {
    let store = purging_store().await;
    execute(store.pool(), &old_record("old", 2)).await;
    let orphan = "INSERT INTO idempotency_records_steps VALUES (now(), now(), 'orphan', '', '')";
    execute(store.pool(), orphan).await;
    acquire(&store, &claim("starts the purge")).await;
    until_rows_are(&store, "2 0 1 1").await;
    let expire = "UPDATE idempotency_records_leases SET expires_at = now()";
    execute(store.pool(), expire).await;
    until_rows_are(&store, "1 0 0 0").await;
}

#[tokio::test]
async fn a_backlog_is_purged_in_batches_without_waiting_for_the_next_interval() {
    let builder = PostgresStore::builder().purge_interval(HOUR);
    let store = builder.connect(SERVER.create_database()).await.unwrap();
    let backlog = "
        INSERT INTO idempotency_records (storage_key, format, version, head, claimed_at, expires_at)
        SELECT sha256(int4send(n)), 3, 1, '', now(), now() FROM generate_series(1, 2500) n;
        CREATE TABLE batches (size bigint);
        CREATE FUNCTION count_batch() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN INSERT INTO batches SELECT count(*) FROM gone; RETURN NULL; END';
        CREATE TRIGGER counted AFTER DELETE ON idempotency_records REFERENCING OLD TABLE AS gone
            EXECUTE FUNCTION count_batch()";
    execute(store.pool(), backlog).await;

    acquire(&store, &claim("starts the purge")).await;
    let left = "SELECT count(*) FROM idempotency_records";
    eventually("it is purged", async || {
        select(store.pool(), left).await == "1"
    })
    .await;
    let largest = "SELECT max(size) FROM batches";
    assert_eq!(select(store.pool(), largest).await, "1000");
}
