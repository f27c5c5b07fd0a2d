use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use sqlx::{
    SqlitePool,
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions},
};

use super::{
    SqliteStore,
    connections::{Connector, Pools},
    database::{Database, SCHEMA},
    lock,
};
use crate::store::{
    ConnectError, ConnectErrorKind, StorageKey,
    sql::{DEFAULT_TABLE, PURGE_INTERVAL, Purger, Table},
};

/// Sets up a [`SqliteStore`] with other than the default options.
///
/// ```no_run
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let store = tower_idempotency::SqliteStore::builder()
///     .table("idempotency")
///     .open("shop.db")
///     .await?;
/// # Ok(()) }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct SqliteStoreBuilder {
    table: String,
    create: bool,
    purge_interval: Duration,
}

impl Default for SqliteStoreBuilder {
    fn default() -> Self {
        Self {
            table: DEFAULT_TABLE.to_owned(),
            create: true,
            purge_interval: PURGE_INTERVAL,
        }
    }
}

impl SqliteStoreBuilder {
    /// The table's name; by default `idempotency_records`.
    ///
    /// It is up to 56 lowercase letters, digits and underscores. Opening refuses others.
    pub fn table(mut self, name: &str) -> Self {
        name.clone_into(&mut self.table);
        self
    }

    /// Whether to create the file and the table if they are missing; by default true.
    ///
    /// With false, opening changes nothing, not even the journal mode, which suits an operator's
    /// tools.
    pub fn create_if_missing(mut self, create: bool) -> Self {
        self.create = create;
        self
    }

    /// How often to look for expired rows; by default every 10 seconds.
    ///
    /// # Panics
    ///
    /// If `interval` is zero.
    #[track_caller]
    pub fn purge_interval(mut self, interval: Duration) -> Self {
        assert!(!interval.is_zero(), "purge_interval must not be zero");
        self.purge_interval = interval;
        self
    }

    /// The statements that create the table, for an application's own migrations.
    ///
    /// # Errors
    ///
    /// If the table's name is invalid.
    pub fn schema(&self) -> Result<String, ConnectError> {
        Ok(self.parse_table()?.rename(SCHEMA))
    }

    /// Opens the database file at `path`, as [`SqliteStore::open`] does.
    ///
    /// # Errors
    ///
    /// As for [`SqliteStore::open`], or if the table's name is invalid.
    pub async fn open(self, path: impl AsRef<Path>) -> Result<SqliteStore, ConnectError> {
        let path = path.as_ref();
        check_path(path)?;
        let mut options = SqliteConnectOptions::new().filename(path);
        if self.create {
            options = options.create_if_missing(true);
            options = options.journal_mode(SqliteJournalMode::Wal);
        }
        self.set_up(options, None).await
    }

    /// Uses the database of the application's pool, as [`SqliteStore::from_pool`] does.
    ///
    /// # Errors
    ///
    /// As for [`SqliteStore::open`], or if the table's name is invalid.
    pub async fn open_pool(self, pool: SqlitePool) -> Result<SqliteStore, ConnectError> {
        let options = (*pool.connect_options()).clone();
        self.set_up(options, Some(pool.options().clone())).await
    }

    /// The path in a URL of sqlx's, from what follows `sqlite:`. Its options are the application's, and
    /// are left out. It finds the mistakes that need no file to be found.
    pub(in crate::store) fn path_in(&self, after_scheme: &str) -> Result<PathBuf, ConnectError> {
        self.parse_table()?;
        if after_scheme.contains(":memory:") || after_scheme.contains("mode=memory") {
            return Err(invalid(
                "expected a file; for a store in memory, use `memory:`",
            ));
        }
        let options: SqliteConnectOptions =
            format!("sqlite:{after_scheme}").parse().map_err(invalid)?;
        let path = options.get_filename();
        check_path(path).map(|()| path.to_owned())
    }

    fn parse_table(&self) -> Result<Table, ConnectError> {
        Table::new(None, &self.table).map_err(invalid)
    }

    async fn set_up(
        self,
        options: SqliteConnectOptions,
        pool: Option<SqlitePoolOptions>,
    ) -> Result<SqliteStore, ConnectError> {
        const CANNOT_OPEN: u8 = 14;
        let table = self.parse_table()?;
        let target = format!("SQLite at {}", options.get_filename().display());
        let connector = Connector::new(options, pool);
        let database = self.connect(&connector, &table).await.map_err(|error| {
            let kind = match lock::result_code(&error) {
                Some(CANNOT_OPEN) | None => ConnectErrorKind::Unreachable,
                Some(_) => ConnectErrorKind::Unusable,
            };
            match error {
                sqlx::Error::Database(error) => ConnectError::new(kind, target, error.message()),
                other => ConnectError::new(kind, target, other),
            }
        })?;
        let purger = Purger::new(self.purge_interval);
        Ok(SqliteStore::start(database, purger, &self.table))
    }

    async fn connect(&self, connector: &Connector, table: &Table) -> sqlx::Result<Database> {
        let Pools { reads, writes } = connector.connect().await?;
        let exists = || {
            let exists = "SELECT EXISTS (SELECT 1 FROM pragma_table_info(?1))";
            sqlx::query_scalar::<_, bool>(exists).bind(&self.table)
        };
        if self.create && !exists().fetch_one(&reads).await? {
            let mut transaction = lock::begin(&writes).await?;
            if !exists().fetch_one(&mut *transaction).await? {
                let schema = sqlx::raw_sql(table.statement(SCHEMA));
                schema.execute(&mut *transaction).await?;
            }
            transaction.commit().await?;
        }
        let database = Database::new(reads, writes, table);
        // It names every column, so it fails on a table that is somebody else's.
        drop(database.get(&StorageKey::from_bytes([0; 32])).await?);
        Ok(database)
    }
}

fn check_path(path: &Path) -> Result<(), ConnectError> {
    let text = path.to_string_lossy();
    if text.is_empty() || text == ":memory:" || text.starts_with("sqlite:") {
        return Err(invalid("expected the path of a file, such as data/keys.db"));
    }
    Ok(())
}

fn invalid(cause: impl Into<tower::BoxError>) -> ConnectError {
    ConnectError::new(ConnectErrorKind::InvalidOptions, "SQLite", cause)
}
