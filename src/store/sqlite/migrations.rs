//! Brings the schema up to date. The catalogue tells what is missing, since the application may
//! have applied the files itself, and `user_version` may be its own.

use std::time::{Duration, Instant};

use sqlx::{AssertSqlSafe, SqliteExecutor};

use super::{connections::Pools, lock};
use crate::store::sql::Table;

const V1: &str = include_str!("sql/schema-v1.sql");
const V3: &str = include_str!("sql/schema-v3.sql");

/// Another instance may hold the write lock for a migration that reads every row.
const PATIENCE: Duration = Duration::from_mins(5);

const CATALOGUE: &str = "
    SELECT 'column ' || lower(name) FROM pragma_table_info(?1)
    UNION ALL SELECT lower(name) FROM sqlite_schema";

pub(super) fn schema(table: &Table) -> String {
    table.rename(&[V1, V3].join("\n"))
}

/// What one transaction adds.
struct Part {
    file: &'static str,
    sql: String,
    /// What [`CATALOGUE`] lists once it is there.
    adds: String,
}

pub(super) struct Migrations<'a> {
    table: &'a str,
    parts: Vec<Part>,
}

impl<'a> Migrations<'a> {
    pub(super) fn new(name: &'a str, table: &Table) -> Self {
        let mut parts = vec![Part {
            file: "schema-v1.sql",
            sql: table.rename(V1),
            // By a column, so that somebody else's table of this name fails here, and is not altered.
            adds: "column settled_owners".to_owned(),
        }];
        // One at a time, since most of them read every row while they hold the write lock.
        parts.extend(table.rename(V3).split(';').filter_map(|statement| {
            Some(Part {
                file: "schema-v3.sql",
                sql: statement.to_owned(),
                adds: added_by(statement)?,
            })
        }));
        Self { table: name, parts }
    }

    /// The first file that is not wholly applied.
    pub(super) async fn missing(&self, pools: &Pools) -> sqlx::Result<Option<&'static str>> {
        Ok(self.next(&pools.reads).await?.map(|part| part.file))
    }

    /// It takes no lock if nothing is missing.
    pub(super) async fn apply(&self, pools: &Pools) -> sqlx::Result<()> {
        while self.missing(pools).await?.is_some() {
            let mut transaction = lock::begin(&pools.writes, PATIENCE).await?;
            let locked = Instant::now();
            if let Some(part) = self.next(&mut *transaction).await? {
                let sql = sqlx::raw_sql(AssertSqlSafe(part.sql.as_str()));
                sql.execute(&mut *transaction).await?;
            }
            transaction.commit().await?;
            // Instances that are serving requests get their turn.
            tokio::time::sleep(locked.elapsed() / 20).await;
        }
        Ok(())
    }

    async fn next(&self, from: impl SqliteExecutor<'_>) -> sqlx::Result<Option<&Part>> {
        let catalogue = sqlx::query_scalar(CATALOGUE).bind(self.table);
        let there: Vec<String> = catalogue.fetch_all(from).await?;
        Ok(self.parts.iter().find(|part| !there.contains(&part.adds)))
    }
}

/// The column that a statement adds, or else the first name that it quotes.
fn added_by(statement: &str) -> Option<String> {
    match statement.split_once("ADD COLUMN ") {
        Some((_, column)) => Some(format!("column {}", column.split(' ').next()?)),
        None => statement.split('"').nth(1).map(str::to_owned),
    }
}
