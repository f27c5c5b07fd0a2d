use std::{path::Path, time::Duration};

use sqlx::{
    Connection, SqliteConnection, SqlitePool,
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous},
};

use super::{
    SqliteStore,
    database::{Database, SCHEMA},
    lock,
};
use crate::store::{
    ConnectError, ConnectErrorKind, StorageKey,
    sql::{DEFAULT_TABLE, PURGE_INTERVAL, Purger, Table},
};

const READERS: u32 = 4;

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
        let text = path.to_string_lossy();
        if text.is_empty() || text == ":memory:" || text.starts_with("sqlite:") {
            return Err(invalid("expected the path of a file, such as data/keys.db"));
        }
        let mut options = SqliteConnectOptions::new().filename(path);
        if self.create {
            options = options.create_if_missing(true);
            options = options.journal_mode(SqliteJournalMode::Wal);
        }
        self.set_up(SqlitePoolOptions::new(), options).await
    }

    /// Uses the database of the application's pool, as [`SqliteStore::from_pool`] does.
    ///
    /// # Errors
    ///
    /// As for [`SqliteStore::open`], or if the table's name is invalid.
    pub async fn open_pool(self, pool: SqlitePool) -> Result<SqliteStore, ConnectError> {
        let options = (*pool.connect_options()).clone();
        self.set_up(pool.options().clone(), options).await
    }

    fn parse_table(&self) -> Result<Table, ConnectError> {
        Table::new(None, &self.table).map_err(invalid)
    }

    async fn set_up(
        self,
        pool: SqlitePoolOptions,
        options: SqliteConnectOptions,
    ) -> Result<SqliteStore, ConnectError> {
        const CANNOT_OPEN: u8 = 14;
        let table = self.parse_table()?;
        let target = format!("SQLite at {}", options.get_filename().display());
        let database = self.connect(pool, options, &table).await.map_err(|error| {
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

    async fn connect(
        &self,
        pool: SqlitePoolOptions,
        options: SqliteConnectOptions,
        table: &Table,
    ) -> sqlx::Result<Database> {
        // A claim must be on disk before its handler starts, whatever the application settles for.
        let options = options
            .synchronous(SqliteSynchronous::Extra)
            .pragma("fullfsync", "ON")
            .busy_timeout(lock::PATIENCE);
        // A log that has grown shrinks to this when it starts again.
        let options = options.pragma("journal_size_limit", (64 << 20).to_string());
        // Switching to WAL takes a lock that the busy timeout does not wait for.
        let mut first = lock::patiently(|| SqliteConnection::connect_with(&options)).await?;
        let journal = sqlx::query_scalar::<_, String>("PRAGMA journal_mode");
        let journal = journal.fetch_one(&mut first).await?;

        let pool = pool.min_connections(0).test_before_acquire(false);
        // A database in memory lasts only as long as a connection to it.
        let pool = pool.idle_timeout(None).max_lifetime(None);
        let writes = pool.clone().max_connections(1);
        let (writes, reads) = if journal == "wal" {
            let impatient = options.clone().busy_timeout(lock::WAL_BUSY_TIMEOUT);
            let reads = pool.max_connections(READERS).connect_lazy_with(options);
            (writes.connect_lazy_with(impatient), reads)
        } else {
            // In the other modes a reader and a writer shut each other out, so they take turns.
            let both = writes.connect_lazy_with(options);
            (both.clone(), both)
        };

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
        first.close().await?;
        Ok(database)
    }
}

fn invalid(cause: impl Into<tower::BoxError>) -> ConnectError {
    ConnectError::new(ConnectErrorKind::InvalidOptions, "SQLite", cause)
}
