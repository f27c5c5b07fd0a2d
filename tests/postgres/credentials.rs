//! Credentials that are rotated while the store runs.

use std::time::Duration;

use futures_util::future::join_all;
use sqlx::postgres::PgPoolOptions;
use test_servers::Postgres;
use tower_idempotency::{
    PostgresStore,
    store::{Forget, StoreAdmin},
};

use crate::{
    SERVER, execute, options, select,
    sql::{HOUR, claim, eventually, finish},
    transaction::{Books, create, send},
};

/// A database with the store's tables, in which each record notes who claimed it.
fn database() -> String {
    let url = SERVER.create_database();
    SERVER.psql(&url, &PostgresStore::builder().schema().unwrap());
    let notes = "ALTER TABLE idempotency_records \
        ADD claimed_by name DEFAULT current_user, ADD backend int DEFAULT pg_backend_pid()";
    SERVER.psql(&url, notes);
    url
}

/// Makes a role that may use every table, and returns its URL.
fn issue(url: &str, role: &str) -> String {
    let password = Postgres::PASSWORD;
    let rights = "IN ROLE pg_read_all_data, pg_write_all_data";
    SERVER.psql(
        url,
        &format!("CREATE ROLE {role} LOGIN PASSWORD '{password}' {rights}"),
    );
    url.replace("//postgres:", &format!("//{role}:"))
}

#[tokio::test]
async fn the_store_follows_new_options_on_the_applications_pool() {
    let url = database();
    let pool = PgPoolOptions::new().connect_lazy_with(options(&issue(&url, "monday")));
    let store = PostgresStore::from_pool(pool.clone()).await.unwrap();
    finish(&store, &claim("before")).await;
    pool.set_connect_options(options(&issue(&url, "tuesday")));
    finish(&store, &claim("after")).await;

    let roles = "SELECT claimed_by FROM idempotency_records ORDER BY claimed_at";
    assert_eq!(SERVER.psql(&url, roles), "monday\ntuesday");
}

#[tokio::test]
async fn no_request_fails_when_the_old_role_is_dropped_under_open_connections() {
    for (old, new, from_pool) in [("old_1", "new_1", false), ("old_2", "new_2", true)] {
        let url = database();
        let first = issue(&url, old);
        let endless = PgPoolOptions::new().max_lifetime(None).idle_timeout(None);
        let store = match from_pool {
            true => PostgresStore::from_pool(endless.connect_lazy(&first).unwrap()).await,
            false => PostgresStore::connect(&first).await,
        };
        let books = Books::with_store(store.unwrap(), &url).await;
        let app = books.app(books.layer(), create);
        let burst = async |name: &str| {
            let answers = join_all((0..5).map(async |n| send(&app, &format!("{name}{n}")).await));
            for answer in answers.await {
                assert!(answer.starts_with("201"), "{answer}");
            }
        };
        burst("before").await;
        (books.store.pool()).set_connect_options(options(&issue(&url, new)));
        execute(&books.pool, &format!("DROP ROLE {old}")).await;
        burst("after").await;
        assert_eq!(books.starts_and_entries().await, (10, 10));
    }
}

#[tokio::test]
async fn a_connection_whose_role_lost_its_rights_is_replaced_though_the_options_stay() {
    let url = database();
    let store = PostgresStore::connect(issue(&url, "reissued"))
        .await
        .unwrap();
    finish(&store, &claim("before")).await;
    SERVER.psql(&url, "DROP ROLE reissued");
    issue(&url, "reissued");
    finish(&store, &claim("after")).await;
}

#[tokio::test]
async fn a_role_that_stays_without_rights_gets_the_servers_reason() {
    let url = database();
    let store = PostgresStore::connect(issue(&url, "demoted"))
        .await
        .unwrap();
    let key = claim("key");
    finish(&store, &key).await;
    SERVER.psql(&url, "REVOKE pg_write_all_data FROM demoted");
    let forgetting = store.forget(&key.storage_key, Forget::Always).await;
    for error in [
        forgetting.unwrap_err(),
        claim("key").start(&store).await.unwrap_err(),
    ] {
        assert!(error.to_string().contains("permission denied"), "{error}");
    }
}

#[tokio::test]
async fn a_busy_connection_lives_no_longer_than_the_pools() {
    let pool = PgPoolOptions::new().max_lifetime(Duration::from_millis(200));
    let pool = pool.connect_lazy(&database()).unwrap();
    let builder = PostgresStore::builder()
        .max_connections(1)
        .purge_interval(HOUR);
    let store = builder.connect_pool(pool).await.unwrap();
    let (backends, mut keys) = (
        "SELECT count(DISTINCT backend) > 1 FROM idempotency_records",
        0..,
    );
    eventually("another connection is used", async || {
        finish(&store, &claim(&keys.next().unwrap().to_string())).await;
        select(store.pool(), backends).await == "true"
    })
    .await;
}
