//! An application that chose the system's TLS.

mod support;

use support::*;
use test_servers::{RedisCluster, RedisConfig};
use tower_idempotency::{RedisStore, store::ConnectErrorKind};

#[tokio::test]
async fn redis_has_tls() {
    assert_redis_has_tls().await;
}

#[tokio::test]
async fn postgres_has_tls() {
    assert_postgres_has_tls().await;
}

#[tokio::test]
async fn a_cluster_refuses_an_authority_that_its_driver_cannot_take() {
    let cluster = RedisCluster::start_with(&RedisConfig::new().tls());
    let url = trusting(&cluster.url(), cluster.nodes[0].certificates());
    let error = RedisStore::connect(url).await.unwrap_err();
    assert_eq!(error.kind(), ConnectErrorKind::InvalidOptions, "{error}");
    assert!(error.to_string().contains("tls-rustls-ring"), "{error}");
}
