//! The PostgreSQL store and the request transaction, on real servers.
#![cfg(all(feature = "postgres", feature = "testkit", feature = "axum"))]

mod batches;
mod contract;
mod costs;
mod credentials;
mod durability;
mod failover;
mod faults;
mod fence;
mod fixtures;
mod handshakes;
mod limits;
mod migrations;
mod parking;
mod pooler;
mod rows;
mod schemas;
mod set_up;
#[path = "../sql/mod.rs"]
mod sql;
mod standby;
mod transaction;

use std::sync::LazyLock;

use sqlx::{AssertSqlSafe, PgPool, postgres::PgConnectOptions};
use test_servers::{Postgres, Proxy};
use tower::BoxError;
use tower_idempotency::{PostgresStore, Step, StepResult};

static SERVER: LazyLock<Postgres> = LazyLock::new(Postgres::start_with_quick_logins);

/// A store in a database of its own.
async fn store() -> PostgresStore {
    let url = SERVER.create_database();
    PostgresStore::connect(url).await.unwrap()
}

/// A store with one connection, whose purge runs only at its first claim.
async fn store_behind(proxy: &Proxy, url: &str) -> PostgresStore {
    let builder = PostgresStore::builder().max_connections(1);
    let builder = builder.purge_interval(sql::HOUR);
    builder.connect(proxy.reroute(url)).await.unwrap()
}

/// The URL of a new database whose transactions are SERIALIZABLE unless they say otherwise.
fn serializable_database() -> String {
    let url = SERVER.create_database();
    let name = url.rsplit('/').next().unwrap();
    let sql = format!("ALTER DATABASE {name} SET default_transaction_isolation = serializable");
    SERVER.psql(&url, &sql);
    url
}

/// The options for an application's own pool, which PgBouncer would refuse as sqlx makes them.
fn options(url: &str) -> PgConnectOptions {
    let options: PgConnectOptions = url.parse().unwrap();
    options.extra_float_digits(None)
}

/// Ends a transaction step with `value` as its result.
async fn commit_step(
    mut transaction: sqlx::PgTransaction<'_>,
    step: &Step,
    value: String,
) -> Result<StepResult<String>, BoxError> {
    let result = step.result(value)?;
    let record = sqlx::query(AssertSqlSafe(result.sql())).bind(result.parameter());
    record.execute(&mut *transaction).await?;
    transaction.commit().await?;
    Ok(result)
}

/// Ends every lease, and changes no version, as the passing of time does.
async fn let_leases_lapse(pool: &PgPool) {
    let lapse = "UPDATE idempotency_records SET lease_end = now() WHERE lease_end IS NOT NULL";
    execute(pool, lapse).await;
}

/// Waits until each lease has been renewed.
async fn until_all_are_renewed(pool: &PgPool) {
    let latest = select(pool, "SELECT max(lease_end) FROM idempotency_records").await;
    let renewed = format!("SELECT min(lease_end) > '{latest}' FROM idempotency_records");
    let renewed = async || select(pool, &renewed).await == "true";
    sql::eventually("every lease is renewed", renewed).await;
}

async fn execute(pool: &PgPool, sql: &str) {
    let sql = sqlx::raw_sql(AssertSqlSafe(sql));
    sql.execute(pool).await.unwrap();
}

/// The one value that `query` selects, as text.
async fn select(pool: &PgPool, query: &str) -> String {
    let text = sqlx::query_scalar(AssertSqlSafe(format!("SELECT ({query})::text")));
    text.fetch_one(pool).await.unwrap()
}
