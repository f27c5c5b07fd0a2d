//! `redis` and `postgres`, in an application that has rustls's default provider and installs none.

mod support;

use support::*;

#[tokio::test]
async fn the_stores_have_tls_and_redis_installs_ring() {
    assert_postgres_has_tls().await;
    assert_redis_has_tls().await;
    assert_eq!(own_provider(), "Ring");
}
