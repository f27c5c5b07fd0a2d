//! What `pg_dump` gives: the schema and the rows.

use std::{
    process::Command,
    sync::{Arc, LazyLock},
    time::Duration,
};

use sqlx::{AssertSqlSafe, Connection, PgConnection};
use test_servers::Postgres;
use tower_idempotency::{PostgresStore, store::async_trait};

use super::{SharedStore, Site};

static SERVER: LazyLock<Postgres> = LazyLock::new(Postgres::start_with_quick_logins);

pub(crate) struct Database {
    url: String,
}

impl Database {
    pub(crate) fn new() -> Self {
        let url = SERVER.create_database();
        Self { url }
    }
}

#[async_trait(?Send)]
impl Site for Database {
    async fn load(&self, fixture: &[u8]) {
        let mut connection = PgConnection::connect(&self.url).await.unwrap();
        let script = sqlx::raw_sql(AssertSqlSafe(str::from_utf8(fixture).unwrap()));
        script.execute(&mut connection).await.unwrap();
    }

    async fn dump(&self) -> Vec<u8> {
        let options = ["--inserts", "--no-owner", &self.url];
        let output = Command::new("pg_dump").args(options).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        let script = String::from_utf8(output.stdout).unwrap();
        // A line that starts with a backslash is for psql alone.
        let is_sql = |line: &&str| !line.starts_with(['\n', '\\']) && !line.starts_with("--");
        String::from_iter(script.split_inclusive('\n').filter(is_sql)).into()
    }

    async fn connect(&self, purge_interval: Duration) -> SharedStore {
        let builder = PostgresStore::builder().purge_interval(purge_interval);
        Arc::new(builder.connect(&self.url).await.unwrap())
    }

    async fn rows(&self) -> String {
        let each_table = "
            SELECT string_agg(format('SELECT t::text FROM %I t', tablename), ' UNION ALL ')
            FROM pg_tables WHERE schemaname = 'public'";
        SERVER.psql(&self.url, &SERVER.psql(&self.url, each_table))
    }

    fn postgres_url(&self) -> Option<&str> {
        Some(&self.url)
    }
}
