//! `tls-rustls-ring`, in an application where another crate adds aws-lc-rs and none is installed.

mod support;

use support::*;
use test_servers::Postgres;
use tower_idempotency::PostgresStore;

#[tokio::test]
async fn verify_ca_installs_the_chosen_provider() {
    let postgres = Postgres::start_tls();
    let (url, authority) = (postgres.url(), postgres.certificates().authority());
    let url = format!(
        "{url}?sslmode=verify-ca&sslrootcert={}",
        authority.display()
    );
    assert_replays(PostgresStore::connect(url).await.unwrap()).await;
    assert_eq!(own_provider(), "Ring");
}
