use std::time::Duration;

use axum::{Router, body::Body, http::Request, routing::post};
use futures_util::future::join_all;
use tower::{BoxError, ServiceExt};
use tower_idempotency::{
    IdempotencyLayer, Scope, SqliteStore, Steps,
    store::{Purpose, Queue, Queued, Version},
};

use crate::{
    File, execute, select,
    sql::{
        GOLDEN_STORAGE_KEY, HOUR, RESPONSE, acquire, assert_replays, assert_unreadable, claim,
        eventually, leave_expired_and_live_keys, request,
    },
};

const COUNT: &str = "SELECT count(*) FROM idempotency_records";

#[tokio::test]
async fn rows_keep_their_format() {
    let file = File::new();
    let (store, pool, owner) = (file.store().await, file.pool(), claim("key"));
    let mut start = owner.holding(Purpose::Start);
    start.version = Version(u64::MAX);
    start.appends = vec!["one".into(), "two".into()];
    start.queue = Some(Queued {
        queue: Queue(7),
        delay: Duration::from_secs(1),
    });
    owner.write(&store, start).await.unwrap();

    let row = "SELECT concat_ws(' ', format, lower(hex(storage_key)), version, head, queue, \
        lease_ends_at - claimed_at, due_at - lease_ends_at, expires_at - lease_ends_at) \
        FROM idempotency_records";
    let expected = format!("3 {GOLDEN_STORAGE_KEY} -1 running 7 3600000000 1000000 3600000000");
    assert_eq!(select(&pool, row).await, expected);

    owner.complete(&store, RESPONSE).await.unwrap();
    let row = "SELECT concat_ws(' ', head, queue, due_at, lease_ends_at) FROM idempotency_records";
    assert_eq!(select(&pool, row).await, "response");
    let entries = "SELECT group_concat(concat(position, entry) ORDER BY position) \
        FROM idempotency_records_entries";
    assert_eq!(select(&pool, entries).await, "1one,2two");
}

#[tokio::test]
async fn a_damaged_or_newer_row_is_unreadable() {
    let file = File::new();
    let (store, pool) = (file.store().await, file.pool());
    for damage in [
        "format = 0",
        "format = 4",
        "version = NULL",
        "head = NULL",
        "head = x''",
        "head = x'04'",
        "head = substr(head, 1, 9)",
    ] {
        assert_eq!(request(&store, "key").await.0, 201);
        execute(&pool, &format!("UPDATE idempotency_records SET {damage}")).await;
        assert_unreadable(&store, "key", damage).await;
    }
}

#[tokio::test]
async fn a_value_of_the_wrong_type_fails_only_its_own_key() {
    let file = File::new();
    let lax = SqliteStore::builder()
        .schema()
        .unwrap()
        .replace("STRICT", "");
    execute(&file.pool(), &lax).await;
    let store = file.store().await;
    request(&store, "0").await;
    let damage = "UPDATE idempotency_records SET expires_at = 'soon'";
    execute(&file.pool(), damage).await;

    let answers = join_all(["1", "2", "0", "3"].map(|key| request(&store, key))).await;

    let statuses = Vec::from_iter(answers.iter().map(|(status, _)| status.as_u16()));
    assert_eq!(statuses, [201, 201, 503, 201]);
    assert_unreadable(&store, "0", damage).await;
}

async fn bytes_logged_by(count: usize) -> u64 {
    let file = File::new();
    let (store, pool) = (file.store().await, file.pool());
    execute(&pool, "PRAGMA wal_checkpoint(TRUNCATE)").await;
    // While this reads, the log only grows.
    let mut reader = pool.begin().await.unwrap();
    sqlx::query(COUNT).execute(&mut *reader).await.unwrap();

    let handler = async move |steps: Steps| {
        for n in 0..count {
            let work = async |_| Ok::<_, BoxError>("x".repeat(10_000));
            steps.run(&n.to_string(), work).await.unwrap();
        }
    };
    let layer = IdempotencyLayer::new(store.clone(), Scope::global()).store_timeout(HOUR);
    let layer = layer.max_response_body(2 << 20).resumable();
    let app = Router::new().route("/", post(handler).layer(layer.clone()));
    let request = Request::post("/").header("idempotency-key", "key");
    let response = app.oneshot(request.body(Body::empty()).unwrap()).await;
    assert_eq!(response.unwrap().status(), 200);
    layer.drain().await;
    file.log().metadata().unwrap().len()
}

#[tokio::test]
async fn a_step_costs_its_own_size() {
    let (ten, hundred) = (bytes_logged_by(10).await, bytes_logged_by(100).await);
    assert!(
        (100 * 10_000..=15 * ten).contains(&hundred),
        "{hundred} bytes against {ten}"
    );
}

#[tokio::test]
async fn expired_rows_are_purged_and_live_ones_stay() {
    let file = File::new();
    let builder = SqliteStore::builder().purge_interval(Duration::from_millis(20));
    let (store, pool) = (builder.open(&file.path).await.unwrap(), file.pool());
    leave_expired_and_live_keys(&store).await;
    eventually("two are left", async || select(&pool, COUNT).await == "2").await;
    assert_replays(&store, "completed").await;
    let entries = "SELECT count(*) FROM idempotency_records_entries";
    assert_eq!(select(&pool, entries).await, "1");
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

#[tokio::test]
async fn a_standing_reader_does_not_hold_the_purge_back() {
    let file = File::new();
    let builder = SqliteStore::builder().purge_interval(HOUR);
    let (store, pool) = (builder.open(&file.path).await.unwrap(), file.pool());
    let backlog = "
        WITH RECURSIVE numbers (n) AS (SELECT 1 UNION SELECT n + 1 FROM numbers WHERE n < 5000)
        INSERT INTO idempotency_records (storage_key, format, expires_at, settled_owners)
        SELECT randomblob(32), 1, n, x'' FROM numbers";
    execute(&pool, backlog).await;
    let reader = pool.begin_with("BEGIN; SELECT count(*) FROM idempotency_records");
    let _reader = reader.await.unwrap();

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
    let log = file.log();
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
