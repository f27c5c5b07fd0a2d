use std::{collections::BTreeSet, time::Duration};

use futures_util::{FutureExt, future::join_all};
use redis::Commands;
use test_servers::{Redis, RedisCluster, RedisConfig};
use tower_idempotency::{
    RedisStore, Store,
    store::{Queue, Queued, Scan, StorageKey, StoreErrorKind, Write, Written},
};

use crate::support::{
    HOUR, claim, completion, conflict, connect, documented_rules, keys, place, put, raw, run_first,
    statistic, suspension,
};

const INDEX: &str = "idempotency:queues";
const DUE: Scan = Scan::Due(Queue(1));

fn queued(mut write: Write, queue: u64, delay: Duration) -> Write {
    let queue = Queue(queue);
    write.queue = Some(Queued { queue, delay });
    write
}

fn due() -> Write {
    queued(suspension(), 1, Duration::ZERO)
}

async fn scan(store: &RedisStore, scan: Scan) -> BTreeSet<StorageKey> {
    let (mut found, mut cursor) = (BTreeSet::new(), None);
    loop {
        let page = store.scan(scan, cursor.as_ref(), 5).await.unwrap();
        found.extend(page.rows.iter().map(|(key, _)| *key));
        cursor = page.next;
        if cursor.is_none() {
            return found;
        }
    }
}

/// As if every member had been added long ago.
fn age_the_index(redis: &Redis) {
    redis.cli(&["ZUNIONSTORE", INDEX, "1", INDEX, "WEIGHTS", "0"]);
}

#[tokio::test]
async fn a_clusters_user_with_the_documented_rules_finds_just_the_rows_asked_for() {
    let user = format!("user app {}", documented_rules());
    let cluster = RedisCluster::start_with(&RedisConfig::new().line(user));
    let store = connect(&cluster.url().replace("://", "://app:s3cret@")).await;
    let waiting = [
        ("running", queued(claim(), 1, Duration::ZERO)),
        ("delayed", queued(suspension(), 1, HOUR)),
        ("unleased", queued(completion(), 1, Duration::ZERO)),
        ("moved", queued(suspension(), 2, Duration::ZERO)),
    ];
    for (key, write) in waiting.iter().chain([&("left", suspension())]) {
        put(&store, key, &due()).await.unwrap();
        put(&store, key, write).await.unwrap();
    }
    for key in keys("due") {
        put(&store, &key, &due()).await.unwrap();
    }

    let mut expected: BTreeSet<_> = keys("due").map(|key| place(&key)).collect();
    assert_eq!(scan(&store, DUE).await, expected);
    expected.extend(waiting.map(|(key, _)| place(key)));
    assert_eq!(scan(&store, Scan::Queued).await, expected);
    expected.insert(place("left"));
    assert_eq!(scan(&store, Scan::All).await, expected);
}

#[tokio::test]
async fn finished_rows_cost_a_scan_nothing_once_one_has_passed_them() {
    let redis = Redis::start();
    let store = connect(&redis.url()).await;
    put(&store, "due", &due()).await.unwrap();
    let cost = async || {
        let before = statistic(&redis, "cmdstat_evalsha:calls=");
        assert_eq!(scan(&store, DUE).await, [place("due")].into());
        statistic(&redis, "cmdstat_evalsha:calls=") - before
    };
    let alone = cost().await;

    let finish = async |number: u32| {
        put(&store, &number.to_string(), &due()).await.unwrap();
        put(&store, &number.to_string(), &completion())
            .await
            .unwrap();
    };
    join_all((0..1000).map(finish)).await;
    age_the_index(&redis);
    assert!(cost().await > 1000);
    assert_eq!(redis.cli(&["ZCARD", INDEX]), "1");
    // The set's table shrinks within a moment.
    test_servers::wait_until("the index is small again", || {
        redis
            .cli(&["ZSCAN", INDEX, "0", "COUNT", "5"])
            .starts_with("0\n")
    });
    assert_eq!(cost().await, alone);
}

#[tokio::test]
async fn a_row_with_no_queue_never_touches_the_index() {
    let redis = Redis::start();
    run_first(&connect(&redis.url()).await, "order").await;
    assert_eq!(redis.cli(&["DBSIZE"]), "1");
    assert!(!redis.cli(&["INFO", "commandstats"]).contains("cmdstat_z"));
}

#[tokio::test]
async fn a_scan_leaves_the_member_of_a_row_that_may_be_on_its_way() {
    let redis = Redis::start();
    let store = connect(&redis.url()).await;
    put(&store, "order", &due()).await.unwrap();
    put(&store, "order", &completion()).await.unwrap();
    age_the_index(&redis);
    // The member is added again, and its row is not written.
    conflict(store.write(&place("order"), None, &due()).await);
    assert_eq!(scan(&store, DUE).await, [].into());
    assert_eq!(redis.cli(&["ZCARD", INDEX]), "1");
}

#[tokio::test]
async fn a_write_that_was_slow_adds_its_member_again() {
    let redis = Redis::start();
    let store = connect(&redis.url()).await;
    put(&store, "caches the scripts", &due()).await.unwrap();

    let (key, write) = (place("order"), due());
    let mut slow = store.write(&key, None, &write);
    assert!(slow.as_mut().now_or_never().is_none());
    // Its commands went ahead of this one, and a scan may have come between the two.
    store.read(&key).await.unwrap().unwrap();
    assert_eq!(redis.cli(&["DEL", INDEX]), "1");
    tokio::time::pause();
    tokio::time::advance(Duration::from_secs(10)).await;
    tokio::time::resume();
    assert_eq!(slow.await.unwrap(), Written::Yes);
    assert_eq!(scan(&store, DUE).await, [key].into());
}

#[tokio::test]
async fn a_write_is_not_acknowledged_without_its_member_but_a_conflict_is_answered() {
    let redis = Redis::start();
    let store = connect(&redis.url()).await;
    let () = raw(&redis.url()).set(INDEX, "not a sorted set").unwrap();
    let error = put(&store, "order", &due()).await.unwrap_err();
    assert_eq!(error.kind(), StoreErrorKind::Unavailable);
    conflict(store.write(&place("order"), None, &due()).await);
}

#[tokio::test]
async fn a_full_server_queues_only_what_has_started() {
    let redis = Redis::start();
    let store = connect(&redis.url()).await;
    put(&store, "started", &claim()).await.unwrap();
    redis.cli(&["CONFIG", "SET", "maxmemory", "1"]);
    let refusal = put(&store, "new", &queued(claim(), 1, HOUR)).await;
    assert_eq!(refusal.unwrap_err().kind(), StoreErrorKind::Full);
    put(&store, "started", &due()).await.unwrap();
    assert_eq!(scan(&store, DUE).await, [place("started")].into());
    assert_eq!(redis.cli(&["ZCARD", INDEX]), "1");
}
