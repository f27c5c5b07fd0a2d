//! An application that turns on TLS in its own `redis` and `sqlx` dependencies.

mod support;

use support::*;

#[tokio::test]
async fn the_stores_use_the_applications_provider() {
    assert_eq!(own_provider(), "AwsLcRs");
    assert_postgres_has_tls().await;
    assert_redis_has_tls().await;
}
