use futures_util::future::join_all;
use sqlx::{Executor, postgres::PgPoolOptions};
use test_servers::{Port, Postgres};
use tower_idempotency::{
    PostgresStore,
    store::{ConnectErrorKind, Filter, StoreAdmin},
};

use crate::{
    SERVER, select, serializable_database,
    sql::{assert_replays, claim, finish, request, winners},
};

pub(crate) fn as_role(url: &str, role: &str, grant: &str) -> String {
    let password = Postgres::PASSWORD;
    let sql = format!(
        "CREATE ROLE {role} LOGIN PASSWORD '{password}'; \
         GRANT {grant} ON ALL TABLES IN SCHEMA public TO {role}"
    );
    SERVER.psql(url, &sql);
    url.replace("//postgres:", &format!("//{role}:"))
}

#[tokio::test(flavor = "multi_thread")]
async fn ten_instances_start_together_and_share_one_key() {
    for url in [SERVER.create_database(), serializable_database()] {
        let stores = join_all((0..10).map(async |_| {
            let builder = PostgresStore::builder().max_connections(2);
            builder.connect(&url).await.unwrap()
        }));
        assert_eq!(winners(&stores.await).await, 1);
    }
}

#[tokio::test]
async fn the_published_schema_serves_a_role_that_cannot_create_tables() {
    let url = SERVER.create_database();
    SERVER.psql(&url, &PostgresStore::builder().schema().unwrap());
    let url = as_role(&url, "application", "SELECT, INSERT, UPDATE, DELETE");
    let store = PostgresStore::connect(url).await.unwrap();
    finish(&store, &claim("key")).await;
    assert_replays(&store, "key").await;
}

#[tokio::test]
async fn a_role_that_can_only_read_may_list_but_not_serve() {
    let url = SERVER.create_database();
    request(&PostgresStore::connect(&url).await.unwrap(), "key").await;
    let url = as_role(&url, "auditor", "SELECT");

    let error = PostgresStore::connect(&url).await.unwrap_err();
    assert_eq!(error.kind(), ConnectErrorKind::Unusable);
    assert!(error.to_string().contains("INSERT"), "{error}");
    let builder = PostgresStore::builder().create_if_missing(false);
    let store = builder.connect(url).await.unwrap();
    let page = store.list(&Filter::new(), None).await.unwrap();
    assert_eq!(page.entries[0].key.key(), "key");
}

#[tokio::test]
async fn missing_tables_are_not_created_when_that_is_turned_off() {
    let url = SERVER.create_database();
    let builder = PostgresStore::builder().create_if_missing(false);
    let error = builder.connect(&url).await.unwrap_err();
    assert_eq!(error.kind(), ConnectErrorKind::Unusable);
    assert!(error.to_string().contains("does not exist"), "{error}");
    let tables = "SELECT count(*) FROM pg_tables WHERE schemaname = 'public'";
    assert_eq!(SERVER.psql(&url, tables), "0");
}

#[tokio::test]
async fn each_table_name_is_a_store_of_its_own() {
    let url = SERVER.create_database();
    SERVER.psql(&url, "CREATE SCHEMA billing");
    let longest = "x".repeat(56);
    for table in ["order", "billing.order", "idempotency_records_2", &longest] {
        let builder = PostgresStore::builder().table(table);
        finish(&builder.clone().connect(&url).await.unwrap(), &claim("key")).await;
        assert_replays(&builder.connect(&url).await.unwrap(), "key").await;
    }
}

#[tokio::test]
async fn a_bad_name_or_somebody_elses_table_is_refused() {
    let url = SERVER.create_database();
    let refusal = async |table: &str| {
        let builder = PostgresStore::builder().table(table);
        builder.connect(&url).await.unwrap_err().kind()
    };
    for table in ["", "a.b.c", "Keys", "a\"b", "a'b", "a b", &"x".repeat(57)] {
        assert_eq!(refusal(table).await, ConnectErrorKind::InvalidOptions);
    }
    SERVER.psql(&url, "CREATE TABLE orders (id int)");
    assert_eq!(refusal("orders").await, ConnectErrorKind::Unusable);
}

#[tokio::test]
async fn a_store_from_a_pool_runs_its_hook_and_works_while_the_pool_is_used_up() {
    let url = SERVER.create_database();
    SERVER.psql(&url, "CREATE SCHEMA tenant");
    let pool = PgPoolOptions::new()
        .max_connections(1)
        .after_connect(|connection, _| {
            Box::pin(async {
                connection
                    .execute("SET search_path = tenant")
                    .await
                    .map(drop)
            })
        });
    let pool = pool.connect(&url).await.unwrap();
    let busy = pool.acquire().await.unwrap();

    let store = PostgresStore::from_pool(pool.clone()).await.unwrap();
    finish(&store, &claim("key")).await;
    drop(busy);
    let records = "SELECT count(*) FROM tenant.idempotency_records";
    assert_eq!(select(&pool, records).await, "1");
}

#[tokio::test]
async fn a_failure_to_connect_names_its_cause_and_hides_the_password() {
    use ConnectErrorKind::{Authentication, InvalidOptions, Unreachable, Unusable};
    let (closed, good) = (Port::reserve(), SERVER.url());
    let server = format!("127.0.0.1:{}", SERVER.port());
    for (url, kind, cause) in [
        (
            format!("postgres://postgres:bad-s3cret@{server}"),
            Authentication,
            "password",
        ),
        (
            format!("postgres://u:s3cret@{}", closed.address()),
            Unreachable,
            "refused",
        ),
        (format!("{good}_typo"), Unusable, "postgres_typo"),
        (format!("{good}?sslmode=require"), Unreachable, "TLS"),
        (format!("{good}?sslmode=maybe"), InvalidOptions, "ssl_mode"),
        (
            format!("mysql://u:s3cret@{server}"),
            InvalidOptions,
            "postgres://",
        ),
        (format!("u:s3cret@{server}"), InvalidOptions, "postgres://"),
        (
            format!("postgres://u:s3cret/x@{server}"),
            InvalidOptions,
            "percent-encode",
        ),
        (
            format!("postgres://u:x@{server}/s3cret@{server}"),
            InvalidOptions,
            "percent-encode",
        ),
        (
            format!("postgres://u:x@{server}#s3cret@{server}"),
            InvalidOptions,
            "percent-encode",
        ),
    ] {
        let error = PostgresStore::connect(&url).await.unwrap_err();
        let text = format!("{error} {error:?}");
        assert_eq!(error.kind(), kind, "{text}");
        assert!(text.contains(cause) && !text.contains("s3cret"), "{text}");
    }
    let store = PostgresStore::connect(good).await.unwrap();
    assert!(!format!("{store:?}").contains("s3cret"));
}

#[tokio::test]
async fn tls_works_with_the_servers_authority_and_fails_without() {
    let server = Postgres::start_tls();
    let verified = format!("{}?sslmode=verify-full", server.url());
    let error = PostgresStore::connect(&verified).await.unwrap_err();
    assert_eq!(error.kind(), ConnectErrorKind::Unreachable);
    assert!(error.to_string().contains("certificate"), "{error}");

    let authority = server.certificates().authority();
    let url = format!("{verified}&sslrootcert={}", authority.display());
    let store = PostgresStore::connect(url).await.unwrap();
    finish(&store, &claim("key")).await;
    assert_replays(&store, "key").await;
}
