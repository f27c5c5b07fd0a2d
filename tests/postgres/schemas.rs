//! One bare name never stands for two tables.

use futures_util::future::join_all;
use test_servers::Postgres;
use tower_idempotency::{
    PostgresStore,
    store::{ConnectError, ConnectErrorKind},
};

use crate::{
    SERVER,
    sql::{assert_replays, claim, finish},
};

const TABLES: &str = "SELECT count(*) FROM pg_tables WHERE tablename = 'idempotency_records'";

/// The URL of a new role, which owns a schema of its name.
fn owner_of_a_schema(url: &str, role: &str) -> String {
    let password = Postgres::PASSWORD;
    let sql = format!(
        "CREATE ROLE {role} LOGIN PASSWORD '{password}'; CREATE SCHEMA AUTHORIZATION {role}"
    );
    SERVER.psql(url, &sql);
    url.replace("//postgres:", &format!("//{role}:"))
}

#[track_caller]
fn assert_ambiguous(store: Result<PostgresStore, ConnectError>, other_schema: &str) {
    let error = store.unwrap_err();
    assert_eq!(error.kind(), ConnectErrorKind::Unusable, "{error}");
    let text = error.to_string();
    assert!(
        text.contains(&format!("schema \"{other_schema}\"")),
        "{text}"
    );
    assert!(text.contains("schema.idempotency_records"), "{text}");
}

#[tokio::test]
async fn a_second_role_gets_a_table_of_its_own_only_by_naming_its_schema() {
    let url = SERVER.create_database();
    let [blue, green] = ["blue", "green"].map(|role| owner_of_a_schema(&url, role));
    finish(&PostgresStore::connect(&blue).await.unwrap(), &claim("key")).await;
    assert_ambiguous(PostgresStore::connect(&green).await, "blue");
    assert_eq!(SERVER.psql(&url, TABLES), "1");

    let named = PostgresStore::builder().table("green.idempotency_records");
    finish(&named.connect(green).await.unwrap(), &claim("key")).await;
    assert_replays(&PostgresStore::connect(blue).await.unwrap(), "key").await;
}

#[tokio::test]
async fn a_search_path_that_has_changed_neither_makes_a_second_table_nor_picks_one() {
    let url = SERVER.create_database();
    finish(&PostgresStore::connect(&url).await.unwrap(), &claim("key")).await;
    SERVER.psql(&url, "CREATE SCHEMA shop");
    let with_path = |path| PostgresStore::connect(format!("{url}?options[search_path]={path}"));
    assert_ambiguous(with_path("shop").await, "public");
    assert_replays(&with_path("shop,public").await.unwrap(), "key").await;
    assert_eq!(SERVER.psql(&url, TABLES), "1");

    let second = PostgresStore::builder().table("shop.idempotency_records");
    SERVER.psql(&url, &second.schema().unwrap());
    assert_ambiguous(with_path("shop,public").await, "public");
    assert_ambiguous(with_path("public").await, "shop");
}

#[tokio::test(flavor = "multi_thread")]
async fn instances_that_start_together_on_different_paths_make_one_table() {
    let url = SERVER.create_database();
    SERVER.psql(&url, "CREATE SCHEMA a; CREATE SCHEMA b; CREATE SCHEMA c");
    let start = |path| PostgresStore::connect(format!("{url}?options[search_path]={path}"));
    let stores = join_all(["a", "b", "c"].map(start)).await;
    assert_eq!(stores.iter().flatten().count(), 1);
    assert_eq!(SERVER.psql(&url, TABLES), "1");
}
