use redis::{aio::ConnectionManagerConfig, cluster::ClusterClient};
use test_servers::{Redis, RedisCluster, RedisConfig, RedisSentinel};
use tower_idempotency::{RedisStore, store::testkit};

use crate::support::connect;

pub(crate) async fn conforms(store: RedisStore) {
    testkit::check_store(store).await.unwrap();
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
    // With no replica to promote, a stalled test machine cannot cause a failover.
    let servers = RedisSentinel::start_with(&RedisConfig::new().line("replica-priority 0"));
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
async fn the_applications_cluster_connection_keeps_every_rule() {
    let cluster = RedisCluster::start();
    let client = ClusterClient::new([cluster.nodes[0].url()]).unwrap();
    let store = RedisStore::from_connection(client.get_async_connection().await.unwrap()).await;
    conforms(store.unwrap()).await;
}
