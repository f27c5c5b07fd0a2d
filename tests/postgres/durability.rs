//! Settings under which the server can lose records.

use std::time::Duration;

use axum::http::StatusCode;
use sqlx::PgPool;
use test_servers::{PgBouncer, PoolMode, Postgres};
use tower::BoxError;
use tower_idempotency::{
    IdempotencyLayer, PostgresStore, Scope, Steps, Store,
    store::{self, ConnectError, ConnectErrorKind, Filter, StoreAdmin, StoreErrorKind},
};

use crate::{
    SERVER, commit_step, select,
    sql::{HOUR, RESPONSE, acquire, assert_replays, claim, eventually, finish},
    transaction::{Books, create, send},
};

#[track_caller]
pub(crate) fn assert_refused<T: std::fmt::Debug>(store: Result<T, ConnectError>, setting: &str) {
    let error = store.unwrap_err();
    assert_eq!(error.kind(), ConnectErrorKind::Unusable, "{error}");
    let text = error.to_string();
    assert!(
        text.contains(setting) && text.contains("accept_loss=true"),
        "{text}"
    );
}

/// Notes in `commits` the setting under which each write of the store's tables commits.
const NOTE: &str = "
    CREATE TABLE commits (setting text, of_table text);
    CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO commits VALUES (current_setting('synchronous_commit'), TG_TABLE_NAME);
        RETURN NULL;
    END $$;
    CREATE CONSTRAINT TRIGGER noted AFTER INSERT OR UPDATE ON idempotency_records
        INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION note();
    CREATE CONSTRAINT TRIGGER noted AFTER INSERT ON idempotency_records_entries
        INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION note()";

#[tokio::test]
async fn every_commit_of_a_record_is_synchronous_and_the_applications_are_left_alone() {
    let pooler = PgBouncer::start(&SERVER, PoolMode::Transaction, 3);
    for (setting, expected, is_pooled) in [
        ("off", "on", false),
        ("off", "on", true),
        ("local", "on", false),
        ("remote_apply", "remote_apply", false),
    ] {
        let url = SERVER.create_database();
        let name = url.rsplit('/').next().unwrap();
        let lax = format!("ALTER DATABASE {name} SET synchronous_commit = {setting}");
        SERVER.psql(&url, &lax);
        let store = match is_pooled {
            true => PostgresStore::connect(pooler.reroute(&url)).await,
            false => PostgresStore::from_pool(PgPool::connect_lazy(&url).unwrap()).await,
        };
        let books = Books::with_store(store.unwrap(), &url).await;
        SERVER.psql(&url, NOTE);

        assert_eq!(send(&books.app(books.layer(), create), "a").await, "201 1");
        let layer = IdempotencyLayer::new(books.store.clone(), Scope::global()).resumable();
        let pool = books.pool.clone();
        let stepped = books.app(layer.store_timeout(HOUR), async move |steps: Steps| {
            let step = steps.transaction("step", async |step| {
                commit_step(pool.begin().await?, &step, String::new()).await
            });
            step.await.map_err(|_: BoxError| StatusCode::BAD_GATEWAY)
        });
        assert_eq!(send(&stepped, "b").await, "200");
        assert_eq!(books.store.erase_all(&Filter::new()).await.unwrap(), 2);

        let seen = "SELECT setting, count(DISTINCT of_table) FROM commits GROUP BY 1";
        assert_eq!(
            SERVER.psql(&url, seen),
            format!("{expected}|2"),
            "{setting}"
        );
        let mut own = books.store.pool().begin().await.unwrap();
        let left = sqlx::query_scalar::<_, String>("SHOW synchronous_commit").persistent(false);
        assert_eq!(left.fetch_one(&mut *own).await.unwrap(), setting);
    }
}

#[tokio::test]
async fn a_crash_loses_no_record_although_the_server_commits_asynchronously() {
    let mut server = Postgres::start_with(&["synchronous_commit=off", "wal_writer_delay=10s"]);
    let store = PostgresStore::connect(server.url()).await.unwrap();
    server.psql(&server.url(), "CHECKPOINT");
    for key in ["a", "b", "c"] {
        finish(&store, &claim(key)).await;
    }
    server.kill();
    server.restart();
    for key in ["a", "b", "c"] {
        assert_replays(&store, key).await;
    }
}

#[tokio::test]
async fn fsync_off_is_refused_on_every_way_in_and_stops_new_keys_unless_loss_is_accepted() {
    let server = Postgres::start_with_quick_logins();
    let (url, builder) = (server.url(), PostgresStore::builder());
    let set_fsync = |value| {
        server.psql(&url, &format!("ALTER SYSTEM SET fsync = {value}"));
        server.psql(&url, "SELECT pg_reload_conf()");
    };
    let watchful = builder.clone().purge_interval(Duration::from_millis(20));
    let store = watchful.clone().connect(&url).await.unwrap();
    let running = claim("running");
    finish(&store, &claim("done")).await;
    acquire(&store, &running).await;

    set_fsync("off");
    eventually("it notices", async || store.check_health().await.is_err()).await;
    let error = claim("new").start(&store).await.unwrap_err();
    assert_eq!(error.kind(), StoreErrorKind::Refused);
    assert!(error.to_string().contains("`fsync` is off"), "{error}");
    assert_replays(&store, "done").await;
    running.complete(&store, RESPONSE).await.unwrap();
    assert_replays(&store, "running").await;

    let pooler = PgBouncer::start(&server, PoolMode::Transaction, 2);
    let pool = || PgPool::connect_lazy(&url).unwrap();
    assert_refused(PostgresStore::connect(&url).await, "fsync");
    assert_refused(PostgresStore::connect(pooler.reroute(&url)).await, "fsync");
    assert_refused(PostgresStore::from_pool(pool()).await, "fsync");
    let migrated = builder.clone().create_if_missing(false);
    assert_refused(migrated.connect(&url).await, "fsync");
    assert_refused(
        store::connect(format!("{url}?accept_loss=false")).await,
        "fsync",
    );
    let error = store::connect_lazy(format!("{url}?accept_loss=yes")).unwrap_err();
    assert_eq!(error.kind(), ConnectErrorKind::InvalidOptions);

    let accepting = format!("{url}?accept_loss=true&application_name=shop");
    let by_url = watchful.connect(accepting).await.unwrap();
    let name = select(by_url.pool(), "current_setting('application_name')").await;
    assert_eq!(name, "shop");
    finish(&by_url, &claim("by URL")).await;
    let by_builder = builder.accept_loss(true).connect_pool(pool()).await;
    finish(&by_builder.unwrap(), &claim("by builder")).await;

    set_fsync("on");
    eventually("it recovers", async || store.check_health().await.is_ok()).await;
    finish(&store, &claim("new")).await;
}

#[tokio::test]
async fn an_unlogged_table_is_refused() {
    let url = SERVER.create_database();
    PostgresStore::connect(&url).await.unwrap();
    SERVER.psql(&url, "ALTER TABLE idempotency_records_entries SET UNLOGGED");
    assert_refused(PostgresStore::connect(&url).await, "SET LOGGED");
}
