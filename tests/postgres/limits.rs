//! The limits that an administrator puts on a role.

use std::time::Instant;

use futures_util::future::join_all;
use test_servers::Postgres;
use tower_idempotency::{IdempotencyLayer, PostgresStore, Scope};

use crate::{
    SERVER, execute, select,
    sql::{HOUR, acquire, claim, eventually},
    transaction::{Books, create, send},
};

/// A store whose role may have so many connections, and whose writes are slow enough to want more.
async fn limited_to(connections: u32, role: &str) -> Books {
    let (url, password) = (SERVER.create_database(), Postgres::PASSWORD);
    let set_up = format!(
        "CREATE ROLE {role} LOGIN PASSWORD '{password}' CONNECTION LIMIT {connections};
        GRANT ALL ON SCHEMA public TO {role};
        ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO {role};
        ALTER DEFAULT PRIVILEGES GRANT ALL ON SEQUENCES TO {role}"
    );
    SERVER.psql(&url, &set_up);
    let store = PostgresStore::connect(url.replace("//postgres:", &format!("//{role}:"))).await;
    let books = Books::with_store(store.unwrap(), &url).await;
    let slow = "CREATE FUNCTION slow() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_sleep(0.05); RETURN NULL; END';
        CREATE TRIGGER slow BEFORE INSERT OR UPDATE ON idempotency_records EXECUTE FUNCTION slow()";
    execute(&books.pool, slow).await;
    books
}

fn refused_dials(role: &str) -> usize {
    let refusal = format!("too many connections for role \"{role}\"");
    SERVER.log().matches(&refusal).count()
}

#[tokio::test(flavor = "multi_thread")]
async fn requests_wait_for_the_connections_that_a_role_may_have() {
    let books = limited_to(2, "limited").await;
    let layer = IdempotencyLayer::new(books.store.clone(), Scope::global());
    let app = books.app(layer.store_timeout(HOUR).lock_timeout(HOUR), async || ());
    let (started, mut rounds) = (Instant::now(), 0);
    // More than one call of each kind is under way only if they come at different times.
    while rounds < 2 || refused_dials("limited") < 12 {
        assert!(rounds < 100, "the limit was never met");
        let client = async |client: u64| {
            tokio::time::sleep(std::time::Duration::from_millis(5 * client)).await;
            for n in 0..3 {
                assert_eq!(send(&app, &format!("{rounds} {client} {n}")).await, "200");
            }
        };
        join_all((0..20).map(client)).await;
        rounds += 1;
    }
    assert_eq!(books.starts_and_entries().await.0, 60 * rounds);
    // Until the first has failed, it may dial once for each connection that it could have.
    let most = 20 + started.elapsed().as_millis() as usize / 250;
    assert!(
        refused_dials("limited") <= most,
        "{}",
        refused_dials("limited")
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn the_store_and_request_transactions_share_a_roles_connections() {
    let books = limited_to(3, "sharing").await;
    let open = "SELECT count(*) FROM pg_stat_activity WHERE usename = 'sharing'";
    eventually("the store has them all", async || {
        let start = async |n: u64| {
            tokio::time::sleep(std::time::Duration::from_millis(5 * n)).await;
            acquire(&books.store, &claim(&rand::random::<u64>().to_string())).await;
        };
        join_all((0..5).map(start)).await;
        select(&books.pool, open).await == "3"
    })
    .await;

    let app = books.app(books.layer(), create);
    for answer in join_all((0..12).map(async |n| send(&app, &n.to_string()).await)).await {
        assert!(answer.starts_with("201"), "{answer}");
    }
    assert_eq!(books.starts_and_entries().await, (12, 12));
}

#[tokio::test]
async fn a_store_with_no_connection_takes_the_place_of_an_idle_one_of_the_pools() {
    let books = limited_to(1, "crowded").await;
    let end = "SELECT bool_and(pg_terminate_backend(pid, 60000)) FROM pg_stat_activity \
        WHERE usename = 'crowded'";
    assert_eq!(select(&books.pool, end).await, "true");
    execute(books.store.pool(), "SELECT").await;
    let is_back = async || books.store.pool().num_idle() == 1;
    eventually("the connection is back in the pool", is_back).await;
    acquire(&books.store, &claim("key")).await;
}

#[tokio::test]
async fn the_purge_shrinks_its_batch_until_it_fits_the_statement_timeout() {
    let url = SERVER.create_database();
    let builder = PostgresStore::builder().purge_interval(HOUR);
    SERVER.psql(&url, &builder.schema().unwrap());
    // It stands for large rows: no batch of more than 100 ends in time, on any machine.
    let backlog = "
        INSERT INTO idempotency_records (storage_key, format, version, head, claimed_at, expires_at)
        SELECT sha256(int4send(n)), 3, 1, '', now(), now() FROM generate_series(1, 500) n;
        CREATE FUNCTION time_out() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            PERFORM pg_cancel_backend(pg_backend_pid()), pg_sleep(60) FROM gone HAVING count(*) > 100;
            RETURN NULL;
        END $$;
        CREATE TRIGGER timed AFTER DELETE ON idempotency_records REFERENCING OLD TABLE AS gone
            EXECUTE FUNCTION time_out()";
    SERVER.psql(&url, backlog);
    let store = builder.connect(url).await.unwrap();
    acquire(&store, &claim("starts the purge")).await;
    let left = "SELECT count(*) FROM idempotency_records";
    eventually("it is purged", async || {
        select(store.pool(), left).await == "1"
    })
    .await;
}
