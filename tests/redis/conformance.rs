use redis::{aio::ConnectionManagerConfig, cluster::ClusterClient};
use test_servers::{Redis, RedisCluster, RedisSentinel};
use tower_idempotency::{RedisStore, Store, store::testkit};

use crate::support::connect;

pub(crate) async fn conforms(store: RedisStore) {
    assert!(store.keeps_steps());
    let admin = testkit::check_admin(store.clone().prefix("admin:"));
    let resolve = testkit::check_resolve(store.clone().prefix("resolve:"));
    let erase = testkit::check_erase(store.clone().prefix("erase:"));
    let (requests, admin, resolve, erase) =
        tokio::join!(testkit::check_store(store), admin, resolve, erase);
    erase.unwrap();
    requests.unwrap();
    admin.unwrap();
    resolve.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn one_server_keeps_every_rule() {
    let redis = Redis::start();
    conforms(connect(&redis.url()).await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cluster_keeps_every_rule() {
    let cluster = RedisCluster::start();
    conforms(connect(&cluster.url()).await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_primary_under_sentinels_keeps_every_rule() {
    let mut servers = RedisSentinel::start();
    // With no replica to promote, a stalled test machine cannot cause a failover.
    servers.nodes[1].kill();
    conforms(connect(&servers.url()).await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_applications_resp3_connection_keeps_every_rule() {
    let redis = Redis::start();
    let client = redis::Client::open(format!("{}?protocol=resp3", redis.url())).unwrap();
    let config = ConnectionManagerConfig::new().set_response_timeout(None);
    let connection = client.get_connection_manager_with_config(config).await;
    conforms(
        RedisStore::from_connection(connection.unwrap())
            .await
            .unwrap(),
    )
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_applications_cluster_connection_keeps_the_operators_rules() {
    let cluster = RedisCluster::start();
    let client = ClusterClient::new([cluster.nodes[0].url()]).unwrap();
    let store = RedisStore::from_connection(client.get_async_connection().await.unwrap()).await;
    let store = store.unwrap();
    assert!(store.keeps_steps());
    testkit::check_admin(store.clone()).await.unwrap();
    testkit::check_resolve(store).await.unwrap();
}

#[tokio::test]
async fn newer_damaged_and_wrong_typed_values_are_reported_and_left_alone() {
    let redis = Redis::start();
    let store = connect(&redis.url()).await;
    for damage in [
        "redis.call('SETRANGE', KEYS[1], 0, '\\2')",
        "redis.call('SET', KEYS[1], '', 'KEEPTTL')",
        "redis.call('SET', KEYS[1], redis.call('GETRANGE', KEYS[1], 0, 90), 'KEEPTTL')",
        "redis.call('SET', KEYS[1], '\\1Released, or so it says', 'KEEPTTL')",
        "redis.call('DEL', KEYS[1]); redis.call('HSET', KEYS[1], 'a', 'b')",
    ] {
        let apply = async |key| {
            let reply = redis.cli(&["EVAL", damage, "1", &format!("idempotency:{key}")]);
            assert_eq!(reply, "");
        };
        let verdict = testkit::check_unreadable(store.clone(), apply).await;
        verdict.unwrap_or_else(|violations| panic!("after {damage}: {violations}"));
    }
}
