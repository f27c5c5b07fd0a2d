//! The work that a store does for a sweep that finds nothing, counted by the store itself.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use sqlx::{
    AssertSqlSafe,
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions},
};
use test_servers::{Folder, Postgres, Redis, RedisConfig};
use tower_idempotency::{PostgresStore, RedisStore, SqliteStore};

use super::{Orders, Shop};
use crate::MACHINE;

#[tokio::test]
async fn an_idle_sweep_costs_the_same_beside_finished_records() {
    beside(20_000).await;
}

#[tokio::test]
#[ignore = "takes a few minutes"]
async fn an_idle_sweep_costs_the_same_beside_two_million_records() {
    beside(2_000_000).await;
}

async fn beside(records: usize) {
    let _alone = MACHINE.lock().await;
    on_redis(records).await;
    on_sqlite(records).await;
    on_postgres(records).await;
}

/// The least of several, since a store also has work of its own, such as purging.
async fn cost(shop: &Shop, counter: impl AsyncFn() -> usize) -> usize {
    let mut least = usize::MAX;
    for _ in 0..8 {
        let before = counter().await;
        assert_eq!(shop.resumer().run_once().await.unwrap(), 0);
        least = least.min(counter().await - before);
    }
    assert!(least > 0, "the counter misses the sweep");
    least
}

async fn on_redis(records: usize) {
    const COPY: &str = "for n = ARGV[1], ARGV[2] do
        redis.call('COPY', KEYS[1], string.format('idempotency:%064x', n)) end";
    const INDEX: &str = "idempotency:queues";
    let redis = Redis::start_with(RedisConfig::new().in_memory());
    let store = RedisStore::connect(redis.url() + "?accept_loss=true").await;
    let shop = Shop::new(store.unwrap(), Orders::new(0));
    let commands = async || {
        let statistics = redis.cli(&["INFO", "stats"]);
        let count =
            (statistics.lines()).find_map(|it| it.strip_prefix("total_commands_processed:"));
        count.unwrap().trim().parse().unwrap()
    };
    let none = cost(&shop, commands).await;

    shop.finish_one().await;
    let original = redis.cli(&["KEYS", &format!("idempotency:{}", "?".repeat(64))]);
    for from in (0..records).step_by(20_000) {
        let [from, to] = [from + 1, from + 20_000].map(|it| it.to_string());
        redis.cli(&["EVAL", COPY, "1", &original, &from, &to]);
    }
    assert_eq!(redis.cli(&["DBSIZE"]), (records + 2).to_string());
    // A finished record leaves the index in the first sweep after ten seconds. This spares the wait.
    redis.cli(&["ZUNIONSTORE", INDEX, "1", INDEX, "WEIGHTS", "0"]);
    let many = cost(&shop, commands).await;
    println!("Redis: {none} commands beside no record, and {many} beside {records}");
    assert_eq!(many, none);
}

async fn on_sqlite(records: usize) {
    let (folder, instructions) = (Folder::create(), Arc::<AtomicUsize>::default());
    let counter = instructions.clone();
    let pool = SqlitePoolOptions::new().after_connect(move |connection, _| {
        let counter = counter.clone();
        Box::pin(async move {
            let mut handle = connection.lock_handle().await?;
            handle.set_progress_handler(1, move || {
                counter.fetch_add(1, Relaxed);
                true
            });
            Ok(())
        })
    });
    let options = (SqliteConnectOptions::new().filename(folder.path().join("records.db")))
        .create_if_missing(true)
        .journal_mode(SqliteJournalMode::Wal);
    let pool = pool.connect_with(options).await.unwrap();
    let shop = Shop::new(
        SqliteStore::from_pool(pool.clone()).await.unwrap(),
        Orders::new(0),
    );
    let instructions = async || instructions.load(Relaxed);
    let none = cost(&shop, instructions).await;

    shop.finish_one().await;
    let copy = format!(
        "WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < {records})
        INSERT INTO idempotency_records
            (storage_key, format, expires_at, claimed_at, version, queue, due_at, head, settled_owners)
        SELECT CAST(format('%032d', n) AS BLOB), format, expires_at, claimed_at, n, queue, due_at, head, x''
        FROM numbers, idempotency_records"
    );
    let copied = sqlx::query(AssertSqlSafe(copy)).execute(&pool).await;
    assert_eq!(copied.unwrap().rows_affected(), records as u64);
    let many = cost(&shop, instructions).await;
    println!("SQLite: {none} instructions beside no record, and {many} beside {records}");
    assert_eq!(many, none);
}

async fn on_postgres(records: usize) {
    let server = Postgres::start_with(&[
        "shared_preload_libraries=pg_stat_statements",
        "autovacuum=off",
        "max_wal_size=4GB",
    ]);
    let sql = |sql: &str| server.psql(&server.url(), sql);
    let shop = Shop::new(
        PostgresStore::connect(server.url()).await.unwrap(),
        Orders::new(0),
    );
    sql("CREATE EXTENSION pg_stat_statements");
    let buffers = async || {
        let buffers = sql("SELECT coalesce(sum(shared_blks_hit + shared_blks_read), 0)
            FROM pg_stat_statements WHERE query LIKE '%queue_delay <=%'");
        buffers.trim().parse().unwrap()
    };
    let none = cost(&shop, buffers).await;

    shop.finish_one().await;
    // The last tenth pass through the queue, and leave dead entries in its index until a vacuum.
    sql(&format!(
        "INSERT INTO idempotency_records (storage_key, format, expires_at, claimed_at, version, queue, head)
        SELECT sha256(int8send(n)) AS key, format, expires_at, claimed_at, n,
            CASE WHEN n > {records} * 0.9 THEN 1 ELSE queue END, head
        FROM generate_series(1, {records}::bigint) AS n, idempotency_records ORDER BY key;
        UPDATE idempotency_records SET queue = NULL WHERE queue = 1"
    ));
    assert_eq!(
        sql("SELECT count(*) FROM idempotency_records").trim(),
        (records + 1).to_string()
    );
    let dead = cost(&shop, buffers).await;
    sql("VACUUM ANALYZE idempotency_records");
    let many = cost(&shop, buffers).await;
    println!(
        "PostgreSQL: {none} buffers beside no record, and {many} beside {records}, or {dead} before a vacuum"
    );
    // An index keeps its levels when it is emptied, and a page of it holds about a hundred entries.
    assert!(many <= none + 2 && dead <= none + 2 + records / 10 / 50);
}
