//! Servers that can lose a record are refused, at the start and later.

use redis::cluster::ClusterClient;
use test_servers::{Redis, RedisCluster, RedisConfig};
use tower_idempotency::{
    RedisStore, Store,
    store::{ConnectError, ConnectErrorKind},
};

use crate::{
    shop::Shop,
    support::{
        assert_replays, claim, completion, connect, documented_rules, keys, log_of, own_connection,
        put, replica_of, run_first, statistic, until, until_refused,
    },
};

/// What makes a lone server unsafe, the words that name it, and what undoes it.
const HAZARDS: [[&str; 3]; 6] = [
    [
        "CONFIG SET maxmemory 1gb maxmemory-policy volatile-lru",
        "`maxmemory-policy volatile-lru`",
        "CONFIG SET maxmemory 0",
    ],
    [
        "CONFIG SET maxmemory 1gb maxmemory-policy allkeys-lfu",
        "`maxmemory-policy allkeys-lfu`",
        "CONFIG SET maxmemory-policy noeviction",
    ],
    [
        "CONFIG SET appendfsync everysec",
        "`appendfsync everysec`",
        "CONFIG SET appendfsync always",
    ],
    [
        "CONFIG SET no-appendfsync-on-rewrite yes",
        "`no-appendfsync-on-rewrite yes`",
        "CONFIG SET no-appendfsync-on-rewrite no",
    ],
    [
        "CONFIG SET appendonly no",
        "`appendonly no`",
        "CONFIG SET appendonly yes",
    ],
    [
        "ACL SETUSER default -info",
        "`+info`",
        "ACL SETUSER default +info",
    ],
];

fn order(redis: &Redis, command: &str) {
    assert_eq!(redis.cli(&Vec::from_iter(command.split(' '))), "OK");
}

#[track_caller]
fn assert_unsafe(connected: Result<RedisStore, ConnectError>, words: &str) {
    let error = connected.unwrap_err();
    assert_eq!(error.kind(), ConnectErrorKind::Unusable, "{error}");
    for words in [
        words,
        "`accept_loss=true`",
        "from_connection_accepting_loss",
    ] {
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[tokio::test]
async fn an_unsafe_server_is_refused_by_its_setting_unless_the_loss_is_accepted() {
    let redis = Redis::start();
    let own = own_connection(&redis.url()).await;
    for [spoil, words, mend] in HAZARDS {
        order(&redis, spoil);
        assert_unsafe(RedisStore::connect(redis.url()).await, words);
        assert_unsafe(RedisStore::from_connection(own.clone()).await, words);
        run_first(&connect(&(redis.url() + "?accept_loss=true")).await, spoil).await;
        let accepting = RedisStore::from_connection_accepting_loss(own.clone()).await;
        run_first(&accepting.unwrap(), words).await;
        order(&redis, mend);
        connect(&redis.url()).await;
    }
}

#[tokio::test]
async fn a_server_that_becomes_unsafe_gets_no_new_keys_until_it_is_mended() {
    let redis = Redis::start();
    let borrowed = RedisStore::from_connection(own_connection(&redis.url()).await).await;
    let stores = [connect(&redis.url()).await, borrowed.unwrap()];
    run_first(&stores[0], "done").await;
    for [spoil, words, mend] in HAZARDS {
        put(&stores[0], "finishing", &claim()).await.unwrap();
        order(&redis, spoil);
        for store in &stores {
            until_refused(store, words).await;
            assert!(store.check_health().await.is_err());
            assert_replays(store, "done").await;
            put(store, "finishing", &completion()).await.unwrap();
        }
        order(&redis, mend);
        for store in &stores {
            until(async || store.check_health().await.is_ok()).await;
        }
    }
}

#[tokio::test]
async fn the_change_is_logged_once() {
    let redis = Redis::start();
    let log = log_of(async {
        let store = connect(&redis.url()).await;
        order(&redis, HAZARDS[0][0]);
        until_refused(&store, HAZARDS[0][1]).await;
    });
    let log = log.await;
    assert_eq!(log.matches("ERROR").count(), 1, "{log}");
    assert!(log.contains("volatile-lru"), "{log}");
}

#[tokio::test]
async fn the_manuals_server_keeps_every_answered_key_through_a_kill() {
    let mut lines = include_str!("../../docs/redis.md").lines();
    let flags = lines.find_map(|line| line.strip_prefix("redis-server --"));
    let stock = RedisConfig::new().in_memory().line("appendfsync everysec");
    assert_unsafe(
        RedisStore::connect(Redis::start_with(stock.clone()).url()).await,
        "appendonly",
    );

    let mut redis = Redis::start_with(stock.line(flags.unwrap().replace(" --", "\n")));
    let shop = Shop::new(connect(&redis.url()).await);
    for _ in 0..2 {
        for key in keys("order") {
            until(async || shop.another().send("/plain", &key).await == 200).await;
        }
        redis.kill();
        redis.restart();
    }
    assert_eq!(shop.starts(), keys("order").count());
}

#[tokio::test]
async fn a_server_that_hides_its_settings_is_asked_once_and_needs_only_its_log() {
    let config = RedisConfig::new().line(format!("user app {}", documented_rules()));
    let redis = Redis::start_with(config.line("appendfsync everysec"));
    let store = connect(&redis.url().replace("://", "://app:s3cret@")).await;
    run_first(&store, "order").await;
    order(&redis, HAZARDS[0][0]);
    until_refused(&store, HAZARDS[0][1]).await;
    assert!(redis.cli(&["ACL", "LOG"]).starts_with("count\n1\n"));
}

#[tokio::test]
async fn each_primary_of_a_cluster_is_checked() {
    let cluster = RedisCluster::start();
    let (store, node) = (connect(&cluster.url()).await, &cluster.nodes[2]);
    let [spoil, words, _] = HAZARDS[0];
    order(node, spoil);
    until_refused(&store, words).await;
    let named = format!("at 127.0.0.1:{}, it can evict", node.port());
    assert_unsafe(RedisStore::connect(cluster.nodes[0].url()).await, &named);
    let client = ClusterClient::new([cluster.nodes[0].url()]).unwrap();
    let own = client.get_async_connection().await.unwrap();
    assert_unsafe(RedisStore::from_connection(own).await, words);
}

#[tokio::test]
async fn a_replica_stands_in_for_the_log_only_while_it_is_there_or_waited_for() {
    let primary = Redis::start_with(RedisConfig::new().in_memory());
    let replica = replica_of(&primary, 1);
    let unwaiting = connect(&primary.url()).await.wait_for_replicas(0);
    run_first(&unwaiting, "order").await;
    drop(replica);
    until_refused(&unwaiting, "`appendonly no`").await;
    assert_replays(&connect(&primary.url()).await, "order").await;
}

#[tokio::test]
async fn the_applications_connection_is_refused_where_a_failover_could_lose_records() {
    let primary = Redis::start();
    let own = own_connection(&primary.url()).await;
    let store = RedisStore::from_connection(own.clone()).await.unwrap();
    let _replica = replica_of(&primary, 1);
    until_refused(&store, "RedisStore::connect").await;
    assert_unsafe(RedisStore::from_connection(own).await, "replicas");
}

#[tokio::test]
async fn a_primary_that_comes_back_with_less_than_it_had_runs_no_key_again() {
    for has_old_snapshot in [false, true] {
        let mut primary = Redis::start_with(RedisConfig::new().in_memory());
        let _replica = replica_of(&primary, 1);
        let store = connect(&primary.url()).await;
        if has_old_snapshot {
            order(&primary, "SAVE");
        }
        let shop = Shop::new(store.clone());
        until(async || shop.send("/plain", "order").await == 200).await;
        until_seen(&primary).await;

        primary.kill();
        primary.restart();
        primary.wait_for_replicas(1);
        assert_eq!(shop.another().send("/plain", "order").await, 503);
        until_refused(&store, "restarted without an append-only file").await;
        assert_eq!(shop.starts(), 1);
    }
}

#[tokio::test]
async fn a_primary_that_comes_back_with_all_that_it_had_is_used() {
    let mut primary = Redis::start_with(RedisConfig::new().in_memory().line("save 3600 1"));
    let _replica = replica_of(&primary, 1);
    let store = connect(&primary.url()).await;
    run_first(&store, "before").await;
    until_seen(&primary).await;
    primary.restart();
    assert_replays(&store, "before").await;
    run_first(&store, "after").await;
}

/// Waits until the store has looked at the server again.
async fn until_seen(primary: &Redis) {
    order(primary, "CONFIG RESETSTAT");
    // Each of this test's own questions counts in the next.
    let mut own = 0;
    until(async || {
        own += 1;
        statistic(primary, "cmdstat_info:calls=") >= own
    })
    .await;
}
