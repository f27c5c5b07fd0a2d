//! The SQLite store, on real files.
#![cfg(all(feature = "sqlite", feature = "testkit", feature = "axum"))]

mod contract;
mod durability;
mod files;
mod migrations;
mod old_rows;
mod rows;
mod set_up;
#[path = "../sql/mod.rs"]
mod sql;

use std::path::PathBuf;

use sqlx::{AssertSqlSafe, SqlitePool, sqlite::SqliteConnectOptions};
use tempfile::TempDir;
use tower_idempotency::SqliteStore;

/// The path of a database, in a folder that goes when this is dropped.
struct File {
    path: PathBuf,
    _folder: TempDir,
}

impl File {
    fn new() -> Self {
        let folder = TempDir::new().unwrap();
        Self {
            path: folder.path().join("keys.db"),
            _folder: folder,
        }
    }

    fn of_version_1() -> Self {
        Self::holding(include_bytes!("fixtures/v1.db"))
    }

    fn of_version_2() -> Self {
        Self::holding(include_bytes!("fixtures/v2.db"))
    }

    fn holding(database: &[u8]) -> Self {
        let file = Self::new();
        std::fs::write(&file.path, database).unwrap();
        file
    }

    /// The write-ahead log.
    fn log(&self) -> PathBuf {
        self.path.with_extension("db-wal")
    }

    async fn store(&self) -> SqliteStore {
        SqliteStore::open(&self.path).await.unwrap()
    }

    fn pool(&self) -> SqlitePool {
        let options = SqliteConnectOptions::new().filename(&self.path);
        SqlitePool::connect_lazy_with(options.create_if_missing(true))
    }
}

async fn execute(pool: &SqlitePool, sql: &str) {
    let sql = sqlx::raw_sql(AssertSqlSafe(sql));
    sql.execute(pool).await.unwrap();
}

/// The one value that `query` selects, as text.
async fn select(pool: &SqlitePool, query: &str) -> String {
    let text = sqlx::query_scalar(AssertSqlSafe(format!("SELECT CAST(({query}) AS TEXT)")));
    text.fetch_one(pool).await.unwrap()
}
