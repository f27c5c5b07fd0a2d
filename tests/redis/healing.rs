use std::time::Duration;

use futures_util::FutureExt;
use test_servers::{Proxy, ProxyMode, Redis, RedisCluster, RedisConfig, RedisSentinel};
use tower_idempotency::{
    RedisStore, Store,
    store::{StoreErrorKind, Written},
};

use crate::support::{
    assert_replays, claim, completion, conflict, connect, keys, name, own_connection, place, put,
    renewal, replica_of, run_first, start, until_refused,
};

#[tokio::test]
async fn the_first_request_after_a_restart_succeeds() {
    let mut redis = Redis::start();
    let store = connect(&redis.url()).await;
    run_first(&store, "done").await;
    let running = put(&store, "running", &claim()).await.ok();

    redis.kill();
    redis.restart();
    let renewed = store.write(&place("running"), running, &renewal()).await;
    assert_eq!(renewed.unwrap(), Written::Yes);
    assert_replays(&store, "done").await;
}

#[tokio::test]
async fn an_outage_is_an_error_and_ends_with_the_outage() {
    let mut redis = Redis::start();
    let store = connect(&redis.url()).await;
    redis.kill();
    let error = start(&store, "order").await.unwrap_err();
    assert_eq!(error.kind(), StoreErrorKind::Unavailable);
    redis.restart();
    run_first(&store, "order").await;
}

#[tokio::test]
async fn a_script_flush_costs_no_request() {
    let redis = Redis::start();
    let store = connect(&redis.url()).await;
    run_first(&store, "before").await;
    assert_eq!(redis.cli(&["SCRIPT", "FLUSH"]), "OK");
    put(&store, "after", &completion()).await.unwrap();
    assert_replays(&store, "after").await;
}

#[tokio::test]
async fn a_claim_whose_reply_was_cut_off_is_sent_again_and_finds_itself() {
    let redis = Redis::start();
    let proxy = Proxy::start(redis.port());
    let store = connect(&proxy.reroute(&redis.url())).await;
    proxy.set_mode(ProxyMode::SwallowReplies);
    let cut_once_landed = async {
        while redis.cli(&["EXISTS", &name("order")]) != "1" {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        proxy.set_mode(ProxyMode::Forward);
    };
    let (key, claim) = (place("order"), claim());
    let (written, ()) = tokio::join!(store.write(&key, None, &claim), cut_once_landed);
    assert_eq!(conflict(written).version, claim.version);
}

#[tokio::test]
async fn a_call_that_is_parked_while_it_connects_holds_up_no_other() {
    let mut redis = Redis::start();
    let store = connect(&redis.url()).await;
    redis.kill();
    start(&store, "order").await.unwrap_err();
    redis.restart();
    // Past the pause after a failed dial, and with no task run that could dial first.
    std::thread::sleep(Duration::from_millis(150));
    let mut parked = Box::pin(start(&store, "parked"));
    assert!(parked.as_mut().now_or_never().is_none());
    run_first(&store, "order").await;
}

#[tokio::test]
async fn an_address_is_followed_from_a_silent_or_demoted_server_to_the_next() {
    let [silent, demoted, last] = [(); 3].map(|()| Redis::start());
    let proxy = Proxy::start(silent.port());
    let store = connect(&proxy.reroute(&silent.url())).await;

    silent.pause();
    proxy.set_upstream(demoted.port());
    run_first(&store, "first").await;

    demoted.cli(&["REPLICAOF", "127.0.0.1", &last.port().to_string()]);
    proxy.set_upstream(last.port());
    run_first(&store, "second").await;
    assert_eq!(last.cli(&["KEYS", "*"]), name("second"));
}

async fn fill(url: &str) -> RedisStore {
    let store = connect(url).await;
    for key in keys("before") {
        run_first(&store, &key).await;
    }
    store
}

/// New keys wait for `add_replica`, and replays do not.
async fn assert_healed<T>(store: &RedisStore, add_replica: impl FnOnce() -> T) {
    for key in keys("before") {
        assert_replays(store, &key).await;
    }
    until_refused(store, "needs 1").await;
    let _replica = add_replica();
    for key in keys("after") {
        run_first(store, &key).await;
    }
}

async fn survives_sentinel_failover(fault: impl FnOnce(&mut Redis)) {
    let mut servers = RedisSentinel::start();
    servers.wait_until_healthy();
    let store = fill(&servers.url()).await;
    let primary = servers.primary();
    fault(&mut servers.nodes[primary]);
    assert_healed(&store, || replica_of(&servers.nodes[1 - primary], 1)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn sentinels_lead_away_from_a_killed_primary() {
    survives_sentinel_failover(Redis::kill).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn sentinels_lead_away_from_a_frozen_primary() {
    survives_sentinel_failover(|primary| primary.pause()).await;
}

async fn survives_cluster_failover(fault: impl FnOnce(&mut Redis)) {
    let mut cluster = RedisCluster::start_with_replicas(&RedisConfig::new());
    let store = fill(&cluster.url()).await;
    fault(&mut cluster.nodes[0]);
    assert_healed(&store, || {
        cluster.nodes[0].kill();
        cluster.nodes[0].restart();
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cluster_is_followed_away_from_a_killed_primary() {
    survives_cluster_failover(Redis::kill).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cluster_is_followed_away_from_a_frozen_primary() {
    survives_cluster_failover(|primary| primary.pause()).await;
}

#[tokio::test]
async fn parked_calls_do_not_fill_the_queue_of_the_applications_connection() {
    let redis = Redis::start();
    let store = RedisStore::from_connection(own_connection(&redis.url()).await);
    let store = store.await.unwrap();
    // The driver queues 50, and keeps the next free places for those that wait for one.
    let mut parked: Vec<_> = (0..150)
        .map(|_| Box::pin(start(&store, "parked")))
        .collect();
    for call in &mut parked {
        assert!(tokio::task::unconstrained(call).now_or_never().is_none());
    }
    let other = tokio::time::timeout(Duration::from_secs(20), start(&store, "order"));
    assert_eq!(other.await.unwrap().unwrap(), Written::Yes);
}
