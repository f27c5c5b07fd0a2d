use std::time::Duration;

use futures_util::FutureExt;
use test_servers::{Proxy, ProxyMode, Redis, RedisCluster, RedisConfig, RedisSentinel, wait_until};
use tower_idempotency::{
    RedisStore, Store,
    store::{StoreErrorKind, Written},
};

use crate::support::{
    RUNNING, assert_replays, claim, completion, conflict, connect, eventually, keys, name, place,
    put, renewal, resumable, run_first, start, step,
};

#[tokio::test]
async fn the_first_request_after_a_restart_succeeds() {
    let mut redis = Redis::start_with(RedisConfig::new().append_only());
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

async fn fill_and_replicate(store: &RedisStore, nodes: &[Redis]) {
    for key in keys("before") {
        run_first(store, &key).await;
    }
    let size = |node: &Redis| node.cli(&["DBSIZE"]).parse::<usize>().unwrap();
    wait_until("the replicas have every record", || {
        nodes.iter().map(size).sum::<usize>() == 2 * keys("before").count()
    });
}

async fn assert_healed(store: &RedisStore) {
    for (before, after) in keys("before").zip(keys("after")) {
        assert_replays(store, &before).await;
        run_first(store, &after).await;
    }
}

async fn survives_sentinel_failover(fault: impl FnOnce(&mut Redis)) {
    let mut servers = RedisSentinel::start();
    servers.wait_until_healthy();
    let store = connect(&servers.url()).await;
    fill_and_replicate(&store, &servers.nodes).await;
    let primary = servers.primary();
    fault(&mut servers.nodes[primary]);
    assert_healed(&store).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn sentinels_lead_away_from_a_killed_primary() {
    survives_sentinel_failover(Redis::kill).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn sentinels_lead_away_from_a_frozen_primary() {
    survives_sentinel_failover(|primary| primary.pause()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_deposed_primary_is_left_though_it_still_accepts_writes() {
    let mut servers = RedisSentinel::start();
    servers.wait_until_healthy();
    let store = connect(&servers.url()).await;
    let (old, new) = (servers.primary(), 1 - servers.primary());
    // Without these commands the sentinels can neither demote it nor close its connections.
    let forbid = "ACL SETUSER default -slaveof -replicaof -client|kill".split(' ');
    assert_eq!(servers.nodes[old].cli(&Vec::from_iter(forbid)), "OK");
    wait_until("the failover starts", || {
        servers.sentinels[0].cli(&["SENTINEL", "FAILOVER", RedisSentinel::SERVICE]) == "OK"
    });
    wait_until("the replica is promoted", || {
        servers.nodes[new].is_primary()
    });

    for key in (0..3000).map(|number| number.to_string()) {
        run_first(&store, &key).await;
        if servers.nodes[old].cli(&["EXISTS", &name(&key)]) == "0" {
            assert!(servers.nodes[old].is_primary());
            return servers.nodes[old].kill();
        }
    }
    panic!("the store stayed with the deposed primary");
}

async fn survives_cluster_failover(fault: impl FnOnce(&mut Redis)) {
    let mut cluster = RedisCluster::start_with_replicas(&RedisConfig::new());
    let store = connect(&cluster.url()).await;
    fill_and_replicate(&store, &cluster.nodes).await;
    fault(&mut cluster.nodes[0]);
    assert_healed(&store).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cluster_is_followed_away_from_a_killed_primary() {
    survives_cluster_failover(Redis::kill).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cluster_is_followed_away_from_a_frozen_primary() {
    survives_cluster_failover(|primary| primary.pause()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_claim_is_followed_through_each_step_of_a_slot_migration() {
    let cluster = RedisCluster::start();
    let store = connect(&cluster.url()).await;
    let (key, name) = (place("order"), name("order"));
    put(&store, "order", &resumable(claim())).await.unwrap();
    let mut version = put(&store, "order", &step()).await.unwrap();
    let with_size = |size| {
        cluster
            .nodes
            .iter()
            .find(|node| node.cli(&["DBSIZE"]) == size)
    };
    let (source, target) = (with_size("1").unwrap(), with_size("0").unwrap());
    let [from, to] = [source, target].map(|node| node.cli(&["CLUSTER", "MYID"]));
    let slot = source.cli(&["CLUSTER", "KEYSLOT", &name]);

    for (node, step) in [
        (target, format!("CLUSTER SETSLOT {slot} IMPORTING {from}")),
        (source, format!("CLUSTER SETSLOT {slot} MIGRATING {to}")),
        (
            source,
            format!("MIGRATE 127.0.0.1 {} {name} 0 60000", target.port()),
        ),
        (target, format!("CLUSTER SETSLOT {slot} NODE {to}")),
        (source, format!("CLUSTER SETSLOT {slot} NODE {to}")),
    ] {
        assert_eq!(node.cli(&Vec::from_iter(step.split(' '))), "OK", "{step}");
        let renewal = renewal();
        let renewed = eventually(async || store.write(&key, Some(version), &renewal).await).await;
        assert_eq!(renewed, Written::Yes, "{step}");
        version = renewal.version;
        let duplicate = conflict(Ok(eventually(async || start(&store, "order").await).await));
        assert_eq!((duplicate.head, duplicate.entries), (RUNNING, 1), "{step}");
    }
    put(&store, "order", &completion()).await.unwrap();
    assert_replays(&store, "order").await;
    assert_eq!(target.cli(&["KEYS", "*"]), name);
}
