//! The base features, in an application with no TLS at all.

mod support;

use support::assert_replays;
use test_servers::{Postgres, Redis};
use tower_idempotency::{
    PostgresStore, RedisStore,
    store::{ConnectError, ConnectErrorKind},
};

#[track_caller]
fn assert_names(error: ConnectError, cures: [&str; 2]) {
    assert_eq!(error.kind(), ConnectErrorKind::InvalidOptions, "{error}");
    assert!(
        cures.iter().all(|cure| error.to_string().contains(cure)),
        "{error}"
    );
}

#[tokio::test]
async fn redis_works_and_a_url_with_tls_is_refused_with_the_cure() {
    let redis = Redis::start();
    assert_replays(RedisStore::connect(redis.url()).await.unwrap()).await;
    for scheme in ["rediss", "valkeys", "rediss+cluster", "rediss+sentinel"] {
        let url = redis.url().replace("redis", scheme);
        let error = RedisStore::connect(url).await.unwrap_err();
        assert_names(error, ["feature `redis`", "`tokio-rustls-comp`"]);
    }
}

#[tokio::test]
async fn postgres_works_and_a_url_with_tls_is_refused_with_the_cure() {
    let postgres = Postgres::start();
    assert_replays(PostgresStore::connect(postgres.url()).await.unwrap()).await;
    for mode in ["require", "verify-ca", "verify-full"] {
        let url = format!("{}?sslmode={mode}", postgres.url());
        let pool = sqlx::PgPool::connect_lazy(&url).unwrap();
        for store in [
            PostgresStore::connect(url).await,
            PostgresStore::from_pool(pool).await,
        ] {
            assert_names(
                store.unwrap_err(),
                ["feature `postgres`", "`tls-rustls-aws-lc-rs`"],
            );
        }
    }
}
