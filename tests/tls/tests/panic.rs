//! `redis` and `postgres`, in an application that has rustls's default provider and uses it first.

mod support;

use support::*;
use test_servers::Postgres;
use tower_idempotency::PostgresStore;

#[tokio::test]
async fn the_application_panics_as_the_manual_says_until_it_installs_its_provider() {
    let panic = std::panic::catch_unwind(own_provider).unwrap_err();
    let message = panic.downcast::<String>().unwrap();
    let symptom = message.trim().lines().next().unwrap();
    assert!(symptom.contains("CryptoProvider"), "{message}");
    assert!(
        include_str!("../../../docs/stores.md").contains(symptom),
        "{symptom}"
    );
    assert!(
        include_str!("../../../src/lib.rs").contains(symptom),
        "{symptom}"
    );

    // In this mode alone, sqlx asks rustls for the process's provider.
    let postgres = Postgres::start_tls();
    let authority = postgres.certificates().authority();
    let url = format!(
        "{}?sslmode=verify-ca&sslrootcert={}",
        postgres.url(),
        authority.display()
    );
    let connect = tokio::spawn(PostgresStore::connect(url.clone()));
    let panic = connect.await.unwrap_err().into_panic();
    assert_eq!(panic.downcast::<String>().unwrap(), message);

    let provider = rustls::crypto::aws_lc_rs::default_provider();
    provider.install_default().unwrap();
    assert_replays(PostgresStore::connect(url).await.unwrap()).await;
    assert_redis_has_tls().await;
    assert_eq!(own_provider(), "AwsLcRs");
}
