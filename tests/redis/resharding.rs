use futures_util::future::join_all;
use test_servers::{RedisCluster, RedisConfig};
use tower_idempotency::{Store, store::Written};

use crate::support::{
    RUNNING, assert_replays, claim, completion, conflict, connect, eventually, keys, name, place,
    put, renewal, resumable, run_first, start, steady_cluster, step,
};

#[tokio::test(flavor = "multi_thread")]
async fn a_claim_is_followed_through_each_step_of_a_slot_migration() {
    let cluster = RedisCluster::start();
    let store = connect(&cluster.url()).await;
    let (key, name) = (place("order"), name("order"));
    put(&store, "order", &resumable(claim())).await.unwrap();
    let mut version = put(&store, "order", &step()).await.unwrap();
    let with_size = |size| {
        cluster.nodes[..3]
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

#[tokio::test(flavor = "multi_thread")]
async fn a_redirect_refuses_no_key_of_its_batch_and_waits_for_the_targets_replica() {
    let cluster = steady_cluster();
    let store = connect(&cluster.url()).await;
    let (source, target) = (&cluster.nodes[0], &cluster.nodes[1]);
    let [from, to] = [source, target].map(|node| node.cli(&["CLUSTER", "MYID"]));
    let on_source = keys("a").chain(keys("b")).chain(keys("c"));
    let on_source: Vec<_> = on_source
        .filter(|key| source.cli(&["EXISTS", &name(key)]) == "0")
        .collect();
    let (unawaited, batch) = on_source.split_first().unwrap();
    let slot = |key| source.cli(&["CLUSTER", "KEYSLOT", &name(key)]);
    // Two slots are on their way, one has arrived, and the rest stay.
    for slot in [unawaited, &batch[0], &batch[1]].map(|key| slot(key)) {
        target.cli(&["CLUSTER", "SETSLOT", &slot, "IMPORTING", &from]);
        source.cli(&["CLUSTER", "SETSLOT", &slot, "MIGRATING", &to]);
    }
    for node in [target, source] {
        assert_eq!(
            node.cli(&["CLUSTER", "SETSLOT", &slot(&batch[1]), "NODE", &to]),
            "OK"
        );
    }

    for written in join_all(batch.iter().map(|key| start(&store, key))).await {
        assert_eq!(written.unwrap(), Written::Yes);
    }
    assert_eq!(cluster.nodes[4].cli(&["DBSIZE"]), "2");
    assert_eq!(source.cli(&["DBSIZE"]), (batch.len() - 2).to_string());

    cluster.nodes[4].pause();
    let error = start(&store, unawaited).await.unwrap_err();
    assert!(error.to_string().contains("needs 1"), "{error}");
}

#[tokio::test(flavor = "multi_thread")]
async fn nodes_that_announce_no_host_are_found_at_the_urls() {
    let config = RedisConfig::new().line("cluster-preferred-endpoint-type unknown-endpoint");
    let cluster = RedisCluster::start_with(&config);
    let store = connect(&cluster.url()).await;
    for key in keys("order") {
        run_first(&store, &key).await;
    }
}

#[tokio::test]
async fn a_crowd_of_keys_all_reach_a_slot_that_is_moving() {
    let cluster = steady_cluster();
    let (source, target) = (&cluster.nodes[0], &cluster.nodes[1]);
    let [from, to] = [source, target].map(|node| node.cli(&["CLUSTER", "MYID"]));
    // With this prefix, every key is in one slot of the first primary.
    let store = connect(&(cluster.url() + "?prefix={b}")).await;
    let slot = source.cli(&["CLUSTER", "KEYSLOT", "{b}"]);
    target.cli(&["CLUSTER", "SETSLOT", &slot, "IMPORTING", &from]);
    source.cli(&["CLUSTER", "SETSLOT", &slot, "MIGRATING", &to]);

    for (stem, store) in [
        ("awaited", store.clone()),
        ("unawaited", store.wait_for_replicas(0)),
    ] {
        let keys: Vec<_> = (0..100).map(|number| format!("{stem}-{number}")).collect();
        for written in join_all(keys.iter().map(|key| start(&store, key))).await {
            assert_eq!(written.unwrap(), Written::Yes);
        }
    }
    assert_eq!(target.cli(&["DBSIZE"]), "200");
}
