//! The store behind PgBouncer, with fewer server connections than clients.

use axum::{Router, http::StatusCode};
use futures_util::{StreamExt, stream};
use sqlx::{Executor, PgPool, postgres::PgPoolOptions};
use test_servers::{PgBouncer, PoolMode, Postgres, Proxy};
use tower_idempotency::{
    IdempotencyLayer, PostgresStore, Scope, Steps,
    store::{ConnectErrorKind, testkit},
};

use crate::{
    SERVER, commit_step,
    fence::assert_the_fence_conforms,
    options, serializable_database,
    sql::{HOUR, assert_replays, claim, finish},
    store_behind,
    transaction::{Books, create, send},
};

const MODES: [PoolMode; 2] = [PoolMode::Session, PoolMode::Transaction];
const SERVER_CONNECTIONS: u32 = 5;
const KEYS: u32 = 100;

/// What most installations add, so that sqlx and JDBC can connect.
const LENIENT: &[&str] = &["ignore_startup_parameters=extra_float_digits,options"];

fn pgbouncer(mode: PoolMode, settings: &[&str]) -> PgBouncer {
    PgBouncer::start_with(&SERVER, mode, SERVER_CONNECTIONS, settings)
}

/// Gives named statements other names, as a pooler that keeps track of them does.
fn rename(request: &mut [u8]) {
    for at in 0..request.len() {
        if let [name @ .., b'0'..=b'9'] = request.get_mut(at..at + 8).unwrap_or_default()
            && name == b"sqlx_s_"
        {
            name.copy_from_slice(b"pooled_");
        }
    }
}

fn plain(books: &Books) -> IdempotencyLayer {
    let layer = IdempotencyLayer::new(books.store.clone(), Scope::global());
    layer.lock_timeout(HOUR).store_timeout(HOUR)
}

/// Sends each key and then its retry, twenty keys at a time.
async fn assert_each_key_replays(app: &Router) {
    let twice = async |key: u32| {
        let first = send(app, &key.to_string()).await;
        assert!(first.starts_with("20"), "{first}");
        assert_eq!(
            send(app, &key.to_string()).await,
            format!("{first} replayed")
        );
    };
    stream::iter(0..KEYS).for_each_concurrent(20, twice).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_store_passes_the_conformance_suite_in_both_modes() {
    let conforms = async |mode| {
        let pooler = pgbouncer(mode, &[]);
        let url = pooler.reroute(&SERVER.create_database());
        let store = PostgresStore::connect(url).await.unwrap();
        testkit::check_store(store.clone()).await.unwrap();
        assert_the_fence_conforms(&store).await;
    };
    futures_util::future::join_all(MODES.map(conforms)).await;
}

#[test]
fn request_transactions_pass_their_tests_in_session_mode() {
    PoolMode::Session.rerun(&["transaction::"]);
}

#[test]
fn request_transactions_pass_their_tests_in_transaction_mode() {
    PoolMode::Transaction.rerun(&["transaction::"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn no_setting_or_url_option_makes_a_key_run_twice() {
    for (settings, query) in [
        (&[][..], "?statement-cache-capacity=0"),
        (LENIENT, ""),
        (LENIENT, "?statement-cache-capacity=0"),
        (
            LENIENT,
            "?statement-cache-capacity=1&options[search_path]=public",
        ),
    ] {
        let (pooler, url) = (
            pgbouncer(PoolMode::Transaction, settings),
            SERVER.create_database(),
        );
        let store = PostgresStore::connect(pooler.reroute(&url) + query).await;
        let books = Books::with_store(store.unwrap(), &url).await;
        assert_each_key_replays(&books.app(plain(&books), async || "done")).await;
        assert_eq!(
            books.starts_and_entries().await.0,
            KEYS,
            "{settings:?} {query}"
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_store_that_is_moved_behind_a_pooler_notices() {
    let (pooler, url) = (
        pgbouncer(PoolMode::Transaction, LENIENT),
        SERVER.create_database(),
    );
    let books = Books::with_store(PostgresStore::connect(&url).await.unwrap(), &url).await;
    (books.store.pool()).set_connect_options(pooler.reroute(&url).parse().unwrap());
    assert_each_key_replays(&books.app(books.layer(), create)).await;
    assert_eq!(books.starts_and_entries().await, (KEYS, KEYS));
}

#[tokio::test(flavor = "multi_thread")]
async fn ten_request_transactions_share_five_server_connections() {
    for (mode, from_pool) in MODES.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let (pooler, url) = (pgbouncer(mode, &[]), SERVER.create_database());
        let pooled = pooler.reroute(&url);
        let store = match from_pool {
            // With sqlx's cache of named statements left on.
            true => PostgresStore::from_pool(PgPool::connect_lazy_with(options(&pooled))).await,
            false => PostgresStore::connect(pooled).await,
        };
        let books = Books::with_store(store.unwrap(), &url).await;
        assert_each_key_replays(&books.app(books.layer(), create)).await;
        assert_eq!(books.starts_and_entries().await, (KEYS, KEYS), "{mode:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn transaction_steps_on_the_stores_pool_share_five_server_connections() {
    for mode in MODES {
        steps_commit_once(&pgbouncer(mode, &[])).await;
    }
}

async fn steps_commit_once(pooler: &PgBouncer) {
    let url = SERVER.create_database();
    let store = PostgresStore::connect(pooler.reroute(&url)).await.unwrap();
    let (pool, books) = (store.pool().clone(), Books::with_store(store, &url).await);
    let app = books.app(plain(&books).resumable(), async move |steps: Steps| {
        let entry = steps.transaction("entry", async |step| {
            let mut transaction = pool.begin().await?;
            let insert =
                sqlx::query_scalar("INSERT INTO entries DEFAULT VALUES RETURNING id::text");
            let id = insert.fetch_one(&mut *transaction).await?;
            commit_step(transaction, &step, id).await
        });
        entry
            .await
            .map_err(|error| (StatusCode::BAD_GATEWAY, error.to_string()))
    });
    assert_each_key_replays(&app).await;
    assert_eq!(books.starts_and_entries().await, (KEYS, KEYS));
}

/// From version 1.21 PgBouncer can keep track of statements, under names of its own. Here a proxy
/// renames them, and session mode keeps them valid.
#[tokio::test]
async fn a_replay_takes_four_round_trips_unless_the_pooler_keeps_named_statements() {
    for (renames, query, round_trips) in [
        (false, "", 4),
        (true, "", 1),
        (true, "?statement-cache-capacity=0", 4),
    ] {
        let pooler = pgbouncer(PoolMode::Session, &[]);
        let proxy = Proxy::start(pooler.port());
        if renames {
            proxy.edit_requests(rename);
        }
        let url = pooler.reroute(&SERVER.create_database()) + query;
        let store = store_behind(&proxy, &url).await;
        // By then the first purge has had its turns.
        for key in ["a", "b", "c"] {
            finish(&store, &claim(key)).await;
        }
        let before = proxy.round_trips();
        assert_replays(&store, "a").await;
        assert_eq!(
            proxy.round_trips() - before,
            round_trips,
            "{renames} {query}"
        );
    }
}

#[tokio::test]
async fn what_pgbouncer_cannot_serve_is_refused_at_connect_with_its_cure() {
    use ConnectErrorKind::{Authentication, Unusable};
    let url = SERVER.create_database();
    let with_options = format!("{url}?options[search_path]=public");
    let wrong_password = url.replace(Postgres::PASSWORD, "wrong");
    for (mode, url, kind, cure) in [
        (PoolMode::Statement, &url, Unusable, "pool_mode"),
        (PoolMode::Session, &with_options, Unusable, "ALTER ROLE"),
        (
            PoolMode::Session,
            &wrong_password,
            Authentication,
            "password",
        ),
    ] {
        let pooler = pgbouncer(mode, &[]);
        let error = PostgresStore::connect(pooler.reroute(url))
            .await
            .unwrap_err();
        assert_eq!(error.kind(), kind, "{error}");
        assert!(error.to_string().contains(cure), "{error}");
    }
}

#[tokio::test]
async fn a_search_path_that_a_pooler_loses_never_gives_a_second_table() {
    let url = SERVER.create_database();
    SERVER.psql(&url, "CREATE SCHEMA tenant");
    let hooked = PgPoolOptions::new().after_connect(|connection, _| {
        Box::pin(async {
            connection
                .execute("SET search_path = tenant")
                .await
                .map(drop)
        })
    });
    let first = PostgresStore::from_pool(hooked.connect_lazy(&url).unwrap()).await;
    finish(&first.unwrap(), &claim("key")).await;

    let pooler = pgbouncer(PoolMode::Transaction, LENIENT);
    let pooled = pooler.reroute(&url) + "?options[search_path]=tenant";
    let error = PostgresStore::connect(&pooled).await.unwrap_err();
    assert!(
        error.to_string().contains("schema.idempotency_records"),
        "{error}"
    );
    let tables = "SELECT count(*) FROM pg_tables WHERE schemaname = 'public'";
    assert_eq!(SERVER.psql(&url, tables), "0");
    let named = PostgresStore::builder().table("tenant.idempotency_records");
    assert_replays(&named.connect(pooled).await.unwrap(), "key").await;
}

/// At SERIALIZABLE, a batch's reads would make request transactions for other keys fail.
#[tokio::test]
async fn batches_run_at_read_committed_and_only_a_direct_connection_gets_settings() {
    let pooler = pgbouncer(PoolMode::Session, &[]);
    let renamer = Proxy::start(pooler.port());
    renamer.edit_requests(rename);
    let [direct, pooled, renamed] = [(); 3].map(|()| serializable_database());
    for (url, route, expected) in [
        (&direct, direct.clone(), "read committed|off"),
        (&pooled, pooler.reroute(&pooled), "read committed|on"),
        (
            &renamed,
            renamer.reroute(&pooler.reroute(&renamed)),
            "read committed|on",
        ),
    ] {
        let store = PostgresStore::connect(route).await.unwrap();
        let note = "
            CREATE TABLE settings (isolation text, scans text);
            CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
                INSERT INTO settings
                VALUES (current_setting('transaction_isolation'), current_setting('enable_seqscan'));
                RETURN NULL;
            END $$;
            CREATE TRIGGER noted AFTER INSERT OR UPDATE ON idempotency_records EXECUTE FUNCTION note()";
        SERVER.psql(url, note);
        finish(&store, &claim("key")).await;
        assert_eq!(
            SERVER.psql(url, "SELECT DISTINCT * FROM settings"),
            expected
        );
    }
}
