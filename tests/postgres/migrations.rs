//! Starting on the tables of an earlier version.

use std::time::Instant;

use futures_util::future::join_all;
use sqlx::PgPool;
use test_servers::{PgBouncer, PoolMode, Postgres};
use tower_idempotency::{
    PostgresStore,
    job::{Job, Jobs},
    store::ConnectErrorKind,
};

use crate::{
    SERVER, commit_step,
    fixtures::{V1, V2, assert_has_v1, assert_has_v2},
    set_up::as_role,
    sql::{HOUR, assert_replays, claim, finish, winners},
};

const ALL_RIGHTS: &str = "SELECT, INSERT, UPDATE, DELETE";

/// Every column, index and constraint.
const SCHEMA: &str = "
    SELECT concat_ws(' ', table_name, column_name, data_type, is_nullable, is_identity)
    FROM information_schema.columns WHERE table_schema = 'public'
    UNION ALL SELECT indexdef FROM pg_indexes WHERE schemaname = 'public'
    UNION ALL SELECT pg_get_constraintdef(oid) FROM pg_constraint
    WHERE connamespace = 'public'::regnamespace
    ORDER BY 1";

/// A database with the fixture of this version, or for 0 an empty one.
fn database(version: usize) -> String {
    let url = SERVER.create_database();
    SERVER.psql(&url, ["SELECT", V1, V2][version]);
    url
}

fn current_schema() -> String {
    let url = SERVER.create_database();
    SERVER.psql(&url, &PostgresStore::builder().schema().unwrap());
    SERVER.psql(&url, SCHEMA)
}

/// Checks the data of a [`database`], and that new keys work.
async fn assert_works(store: PostgresStore, version: usize) {
    match version {
        0 => {}
        1 => assert_has_v1(store.clone()).await,
        _ => assert_has_v2(store.clone()).await,
    }
    finish(&store, &claim("new")).await;
    assert_replays(&store, "new").await;
}

/// Has the server run `action` after each statement that changes the schema.
fn after_each_change(url: &str, action: &str) {
    let trigger = format!(
        "CREATE SEQUENCE changes;
        CREATE FUNCTION changed() RETURNS event_trigger LANGUAGE plpgsql
            AS $$ BEGIN PERFORM {action}; END $$;
        CREATE EVENT TRIGGER changed ON ddl_command_end EXECUTE FUNCTION changed()"
    );
    SERVER.psql(url, &trigger);
}

#[test]
fn the_released_migrations_never_change() {
    let migrations = PostgresStore::builder().migrations().unwrap();
    assert!(V1.starts_with(&migrations[0]));
    assert!(V2.starts_with(&migrations[..2].join("\n")));
}

#[tokio::test]
async fn an_earlier_version_gains_the_current_schema_and_loses_no_column() {
    let current = current_schema();
    for version in [1, 2] {
        let url = database(version);
        let columns = "SELECT table_name, column_name, data_type \
            FROM information_schema.columns WHERE table_schema = 'public'";
        let before = SERVER.psql(&url, columns);
        PostgresStore::connect(&url).await.unwrap();
        assert_eq!(SERVER.psql(&url, SCHEMA), current);
        let after = SERVER.psql(&url, columns);
        assert!(before.lines().all(|old| after.lines().any(|it| it == old)));
    }
}

#[tokio::test]
async fn a_migration_that_is_killed_after_any_statement_goes_on_at_the_next_start() {
    let current = current_schema();
    for version in [1, 2] {
        for killed_after in 1.. {
            let url = database(version);
            let kill = "pg_terminate_backend(pg_backend_pid()), pg_sleep(60)";
            after_each_change(
                &url,
                &format!("{kill} WHERE nextval('changes') = {killed_after}"),
            );
            let Err(error) = PostgresStore::connect(&url).await else {
                assert!(killed_after > 2, "it was never killed half-way");
                break;
            };
            assert_eq!(error.kind(), ConnectErrorKind::Unreachable, "{error}");
            let store = PostgresStore::connect(&url).await.unwrap();
            assert_eq!(SERVER.psql(&url, SCHEMA), current);
            assert_works(store, version).await;
        }
    }
}

async fn eight_instances_start_at_once(reroute: impl Fn(&str) -> String) {
    let current = current_schema();
    for version in 0..3 {
        let url = database(version);
        // So that the others find the migration missing, and then wait for the first.
        after_each_change(&url, "pg_sleep(0.1)");
        let builder = PostgresStore::builder().max_connections(2);
        let stores = join_all((0..8).map(|_| builder.clone().connect(reroute(&url)))).await;
        let stores = Vec::from_iter(stores.into_iter().map(Result::unwrap));
        assert_eq!(SERVER.psql(&url, SCHEMA), current);
        assert_works(stores[0].clone(), version).await;
        assert_eq!(winners(&stores).await, 1);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn eight_instances_migrate_at_once() {
    eight_instances_start_at_once(str::to_owned).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn eight_instances_migrate_at_once_through_pgbouncer() {
    for (mode, connections) in [(PoolMode::Session, 20), (PoolMode::Transaction, 5)] {
        let pooler = PgBouncer::start(&SERVER, mode, connections);
        eight_instances_start_at_once(|url| pooler.reroute(url)).await;
    }
}

#[tokio::test]
async fn a_migration_does_not_wait_long_for_an_open_transaction() {
    let url = database(2);
    let pool = PgPool::connect_lazy(&url).unwrap();
    let open = pool.begin_with("BEGIN; SELECT FROM idempotency_records");
    let open = open.await.unwrap();
    let error = PostgresStore::connect(&url).await.unwrap_err();
    assert_eq!(error.kind(), ConnectErrorKind::Unreachable, "{error}");
    assert!(error.to_string().contains("lock"), "{error}");

    open.rollback().await.unwrap();
    assert_works(PostgresStore::connect(&url).await.unwrap(), 2).await;
}

#[tokio::test]
async fn a_role_that_may_not_migrate_is_told_the_cure_and_works_after_it() {
    for version in [1, 2] {
        let (url, role) = (database(version), format!("of_version_{version}"));
        let application = as_role(&url, &role, ALL_RIGHTS);
        let assert_is_told = async |cure: &str| {
            let error = PostgresStore::connect(&application).await.unwrap_err();
            assert_eq!(error.kind(), ConnectErrorKind::Unusable, "{error}");
            assert!(error.to_string().contains(cure), "{error}");
        };
        assert_is_told("PostgresStoreBuilder::migrations").await;
        for migration in &PostgresStore::builder().migrations().unwrap()[version..] {
            SERVER.psql(&url, migration);
        }
        assert_is_told("idempotency_records_entries").await;
        SERVER.psql(
            &url,
            &grant_in_the_manual().replace("TO app", &format!("TO {role}")),
        );
        assert_works(PostgresStore::connect(&application).await.unwrap(), version).await;
    }
}

fn grant_in_the_manual() -> &'static str {
    let (_, grant) = include_str!("../../docs/postgres.md")
        .split_once("```sql")
        .unwrap();
    grant.split_once("```").unwrap().0
}

#[tokio::test]
async fn nothing_is_migrated_when_creating_is_turned_off() {
    let url = database(2);
    let before = SERVER.psql(&url, SCHEMA);
    let builder = PostgresStore::builder().create_if_missing(false);
    let error = builder.connect(&url).await.unwrap_err();
    assert_eq!(error.kind(), ConnectErrorKind::Unusable);
    assert!(error.to_string().contains("migration 3"), "{error}");
    assert_eq!(SERVER.psql(&url, SCHEMA), before);
}

/// The server cuts the name of its table of entries short.
#[tokio::test]
async fn a_table_with_the_longest_name_is_migrated_once_and_has_a_fence() {
    let builder = PostgresStore::builder().table(&"x".repeat(56));
    for version in 0..3 {
        let url = SERVER.create_database();
        for migration in &builder.migrations().unwrap()[..version] {
            SERVER.psql(&url, migration);
        }
        for is_replay in [false, true] {
            let store = builder.clone().connect(&url).await.unwrap();
            let jobs = Jobs::new(store.clone(), "").resumable().store_timeout(HOUR);
            let ran = jobs.run("key", [], async |job: Job| {
                let work =
                    async |it| commit_step(store.pool().begin().await?, &it, "7".into()).await;
                job.steps().transaction("order", work).await
            });
            assert_eq!(ran.await.unwrap().replayed(), is_replay);
        }
    }
}

#[tokio::test]
#[ignore = "a measurement, which writes a gigabyte"]
async fn time_to_start_on_two_million_old_rows() {
    let server = Postgres::start_with(&["shared_buffers=128MB"]);
    let url = server.url();
    server.psql(&url, V1);
    let copies = "
        INSERT INTO idempotency_records
        SELECT claimed_at, expires_at, attempt, format, sha256(int4send(n)), fingerprint, owner,
            NULL, scoped_key, response || repeat('x', 130)::bytea
        FROM (SELECT * FROM idempotency_records ORDER BY claimed_at LIMIT 1) AS first,
            generate_series(1, 2000000) AS n";
    server.psql(&url, copies);
    server.psql(&url, "VACUUM ANALYZE");
    server.psql(&url, "CHECKPOINT");

    let started = Instant::now();
    let store = PostgresStore::connect(&url).await.unwrap();
    println!("started in {:?}", started.elapsed());
    assert_works(store, 1).await;
}
