use tower_idempotency::{
    PostgresStore, Store,
    store::{Purpose, Written, testkit},
};

use crate::{
    fence::assert_the_fence_conforms,
    select, serializable_database,
    sql::{RESPONSE, RUNNING, acquire, assert_replays, claim, finish},
    store,
};

#[tokio::test(flavor = "multi_thread")]
async fn the_store_passes_the_conformance_suite() {
    let store = store().await;
    testkit::check_store(store.clone()).await.unwrap();
    assert_the_fence_conforms(&store).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_store_conforms_in_a_database_that_defaults_to_serializable() {
    let store = PostgresStore::connect(serializable_database()).await;
    let store = store.unwrap();
    testkit::check_store(store.clone()).await.unwrap();
    assert_the_fence_conforms(&store).await;
}

async fn assert_is_running(store: &PostgresStore, key: &str) {
    match claim(key).start(store).await.unwrap() {
        Written::Conflict(Some(row)) => assert_eq!(row.head, RUNNING),
        other => panic!("{key} gave {other:?}"),
    }
}

#[tokio::test]
async fn a_replay_takes_no_transaction_id_no_row_lock_and_no_log() {
    // The counters are the whole server's, so no other test may share it.
    let server = test_servers::Postgres::start_with(&[
        "autovacuum=off",
        "wal_level=minimal",
        "max_wal_senders=0",
    ]);
    let store = PostgresStore::connect(server.url()).await.unwrap();
    finish(&store, &claim("completed")).await;
    acquire(&store, &claim("running")).await;
    let replay = async || {
        assert_replays(&store, "completed").await;
        assert_is_running(&store, "running").await;
    };
    let traces = "SELECT (pg_snapshot_xmax(pg_current_snapshot()), pg_current_wal_insert_lsn(), \
        (SELECT array_agg(xmax::text) FROM idempotency_records))";

    // A session's first reads may tidy the catalogue, which writes to the log.
    crate::sql::eventually("twenty replays leave no trace", async || {
        let before = select(store.pool(), traces).await;
        for _ in 0..20 {
            replay().await;
        }
        select(store.pool(), traces).await == before
    })
    .await;
}

#[tokio::test]
async fn duplicates_and_an_earlier_owners_writes_do_not_wait_for_a_locked_row() {
    let store = store().await;
    let (earlier, owner) = (claim("key"), claim("key"));
    acquire(&store, &earlier).await;
    let takeover = owner.holding(Purpose::TakeOver);
    let taken = store.write(&owner.storage_key, earlier.version(), &takeover);
    assert_eq!(taken.await.unwrap(), Written::Yes);
    let mut holder = store.pool().begin().await.unwrap();
    let lock = sqlx::query("SELECT FROM idempotency_records FOR UPDATE");
    lock.execute(&mut *holder).await.unwrap();

    assert_is_running(&store, "key").await;
    for late in [
        earlier.write(&store, earlier.holding(Purpose::Renew)).await,
        earlier.complete(&store, RESPONSE).await,
    ] {
        assert!(matches!(late, Ok(Written::Conflict(Some(_)))), "{late:?}");
    }
}
