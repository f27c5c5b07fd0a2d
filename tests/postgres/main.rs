//! The PostgreSQL store and the request transaction, on real servers.
#![cfg(all(feature = "postgres", feature = "testkit", feature = "axum"))]

mod batches;
mod contract;
mod credentials;
mod failover;
mod faults;
mod fixture;
mod handshakes;
mod pooler;
mod rows;
mod set_up;
#[path = "../sql/mod.rs"]
mod sql;
mod transaction;
mod version_2;

use std::sync::LazyLock;

use sqlx::{AssertSqlSafe, PgPool, postgres::PgConnectOptions};
use test_servers::Postgres;
use tower_idempotency::PostgresStore;

static SERVER: LazyLock<Postgres> = LazyLock::new(Postgres::start_with_quick_logins);

/// A store in a database of its own.
async fn store() -> PostgresStore {
    let url = SERVER.create_database();
    PostgresStore::connect(url).await.unwrap()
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

async fn execute(pool: &PgPool, sql: &str) {
    let sql = sqlx::raw_sql(AssertSqlSafe(sql));
    sql.execute(pool).await.unwrap();
}

/// The one value that `query` selects, as text.
async fn select(pool: &PgPool, query: &str) -> String {
    let text = sqlx::query_scalar(AssertSqlSafe(format!("SELECT ({query})::text")));
    text.fetch_one(pool).await.unwrap()
}
