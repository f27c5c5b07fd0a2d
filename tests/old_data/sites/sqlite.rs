//! The database's file.

use std::{fs, path::PathBuf, sync::Arc, time::Duration};

use sqlx::{AssertSqlSafe, Connection, SqliteConnection, sqlite::SqliteConnectOptions};
use test_servers::Folder;
use tower_idempotency::{SqliteStore, store::async_trait};

use super::{SharedStore, Site};

pub(crate) struct File(Folder);

impl File {
    pub(crate) fn new() -> Self {
        Self(Folder::create())
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("keys.db")
    }

    async fn connection(&self) -> SqliteConnection {
        let options = SqliteConnectOptions::new().filename(self.path());
        SqliteConnection::connect_with(&options).await.unwrap()
    }
}

#[async_trait(?Send)]
impl Site for File {
    async fn load(&self, fixture: &[u8]) {
        fs::write(self.path(), fixture).unwrap();
    }

    async fn dump(&self) -> Vec<u8> {
        let mut connection = self.connection().await;
        let checkpoint = sqlx::query_scalar("PRAGMA wal_checkpoint(TRUNCATE)");
        let was_blocked: bool = checkpoint.fetch_one(&mut connection).await.unwrap();
        assert!(!was_blocked);
        connection.close().await.unwrap();
        fs::read(self.path()).unwrap()
    }

    async fn connect(&self, purge_interval: Duration) -> SharedStore {
        let builder = SqliteStore::builder().purge_interval(purge_interval);
        Arc::new(builder.open(self.path()).await.unwrap())
    }

    async fn rows(&self) -> String {
        let each_table = "
            SELECT 'SELECT lower(' || group_concat('quote(' || c.name || ')', '||') || ') FROM ' || t.name
            FROM sqlite_schema t, pragma_table_info(t.name) c WHERE t.type = 'table' GROUP BY t.name";
        let mut connection = self.connection().await;
        let selects = sqlx::query_scalar(each_table).fetch_all(&mut connection);
        let selects: Vec<String> = selects.await.unwrap();
        let rows = sqlx::query_scalar(AssertSqlSafe(selects.join(" UNION ALL ")));
        let rows: Vec<String> = rows.fetch_all(&mut connection).await.unwrap();
        rows.join("\n")
    }
}
