use futures_util::future::join_all;
use test_servers::Proxy;
use tower_idempotency::{
    PostgresStore, Store,
    store::{ClaimOutcome, KeyState, Ownership, StoreAdmin, testkit},
};

use crate::{
    SERVER, execute, select, serializable_database,
    sql::{RESPONSE, acquire, assert_replays, claim, finish},
    store,
    transaction::{Books, create, send},
};

#[tokio::test(flavor = "multi_thread")]
async fn the_store_passes_the_conformance_suite() {
    let store = store().await;
    assert!(store.keeps_steps());
    testkit::check_store(store.clone()).await.unwrap();
    testkit::check_admin(store.clone()).await.unwrap();
    testkit::check_erase(store.clone()).await.unwrap();
    testkit::check_resolve(store.clone()).await.unwrap();
    let newer = async |key| {
        let sql =
            format!("UPDATE idempotency_records SET format = 2 WHERE storage_key = '\\x{key}'");
        execute(store.pool(), &sql).await;
    };
    testkit::check_unreadable(store.clone(), newer)
        .await
        .unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn the_store_conforms_in_a_database_that_defaults_to_serializable() {
    let store = PostgresStore::connect(serializable_database())
        .await
        .unwrap();
    assert!(store.keeps_steps());
    testkit::check_store(store.clone()).await.unwrap();
    testkit::check_admin(store.clone()).await.unwrap();
    testkit::check_resolve(store).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_release_that_races_its_own_claim_always_wins() {
    let store = store().await;
    let races = (0..300).map(async |n| {
        let claim = claim(&n.to_string());
        let (claimed, released) = match n % 2 {
            0 => tokio::join!(store.claim(&claim), store.release(&claim)),
            _ => {
                let (released, claimed) = tokio::join!(store.release(&claim), store.claim(&claim));
                (claimed, released)
            }
        };
        claimed.unwrap();
        released.unwrap();
        assert!(store.get(claim.storage_key()).await.unwrap().is_none());
    });
    join_all(races).await;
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
        let duplicate = store.claim(&claim("running")).await.unwrap();
        assert!(matches!(duplicate, ClaimOutcome::Held(_)));
    };
    let traces = "SELECT (pg_snapshot_xmax(pg_current_snapshot()), pg_current_wal_insert_lsn(), \
        (SELECT array_agg(xmax::text) FROM idempotency_records), \
        (SELECT array_agg(xmax::text) FROM idempotency_records_leases))";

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
async fn each_common_operation_is_one_round_trip() {
    let proxy = Proxy::start(SERVER.port());
    let url = proxy.reroute(&SERVER.create_database());
    let builder = PostgresStore::builder().max_connections(1);
    let store = builder
        .purge_interval(crate::sql::HOUR)
        .connect(url)
        .await
        .unwrap();
    let five_operations = async |key| {
        let owner = claim(key);
        acquire(&store, &owner).await;
        store.renew(&owner).await.unwrap();
        store.release(&claim(key)).await.unwrap();
        store.complete(&owner, RESPONSE).await.unwrap();
        assert_replays(&store, key).await;
    };
    five_operations("prepares the statements").await;

    let before = proxy.round_trips();
    five_operations("counted").await;
    assert_eq!(proxy.round_trips() - before, 5);
}

#[tokio::test]
async fn a_request_transaction_adds_six_round_trips_to_its_handlers() {
    let proxy = Proxy::start(SERVER.port());
    let url = SERVER.create_database();
    let builder = PostgresStore::builder().max_connections(1);
    let store = builder
        .purge_interval(crate::sql::HOUR)
        .connect(proxy.reroute(&url));
    let books = Books::with_store(store.await.unwrap(), &url).await;
    let app = books.app(books.layer(), create);
    let round_trips = async |key| {
        let before = proxy.round_trips();
        assert!(send(&app, key).await.starts_with("201"));
        let is_back = async || books.store.pool().num_idle() == 1;
        crate::sql::eventually("the connection is back in the pool", is_back).await;
        proxy.round_trips() - before
    };
    // By then the statements are prepared, and the first purge has had its turns.
    for key in ["a", "b", "c", "d"] {
        round_trips(key).await;
    }
    // The claim and the handler's statement are the other two.
    assert_eq!(round_trips("counted").await, 8);
}

#[tokio::test]
async fn renewals_and_refused_duplicates_neither_touch_nor_wait_for_the_record() {
    let store = store().await;
    let owner = claim("key");
    acquire(&store, &owner).await;
    let mut holder = store.pool().begin().await.unwrap();
    let lock = sqlx::query("SELECT FROM idempotency_records FOR UPDATE");
    lock.execute(&mut *holder).await.unwrap();

    let duplicate = claim("key");
    let ClaimOutcome::Held(record) = store.claim(&duplicate).await.unwrap() else {
        panic!("the duplicate was not refused");
    };
    assert_eq!(record.state(), KeyState::Running);
    store.release(&duplicate).await.unwrap();
    store.release(&duplicate).await.unwrap();
    let late = store.complete(&claim("key"), RESPONSE).await.unwrap();
    assert_eq!(late, Ownership::Lost);
    assert_eq!(store.renew(&owner).await.unwrap(), Ownership::Held);
}
