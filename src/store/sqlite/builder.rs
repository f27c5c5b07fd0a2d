use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use sqlx::{
    SqlitePool,
    sqlite::{SqliteConnectOptions, SqlitePoolOptions},
};

use super::{
    SqliteStore,
    connections::{Journal, Opener, Pools},
    database::Database,
    files::Files,
    lock,
    migrations::{self, Migrations},
    permissions,
};
use crate::store::{
    ConnectError, ConnectErrorKind, StorageKey,
    sql::{DEFAULT_TABLE, PURGE_INTERVAL, Purger, Table, take_accept_loss},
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
    accepts_loss: bool,
    purge_interval: Duration,
}

impl Default for SqliteStoreBuilder {
    fn default() -> Self {
        Self {
            table: DEFAULT_TABLE.to_owned(),
            create: true,
            accepts_loss: false,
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

    /// Whether to create the file and apply the migrations that it lacks; by default true.
    ///
    /// With false, opening changes nothing, not even the journal mode, which suits an operator's
    /// tools. A missing migration is then an error.
    pub fn create_if_missing(mut self, create: bool) -> Self {
        self.create = create;
        self
    }

    /// Whether to use a file that can lose records, whose retries then run again; by default false.
    /// `accept_loss=true` in a URL does the same.
    ///
    /// Otherwise opening refuses a pool with no journal on disk or with `synchronous = OFF`, a network
    /// file system, and WAL mode on a version of SQLite that can corrupt a file in it.
    pub fn accept_loss(mut self, accept: bool) -> Self {
        self.accepts_loss = accept;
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

    /// Every migration, in order, for an application that applies them itself.
    ///
    /// # Errors
    ///
    /// If the table's name is invalid.
    pub fn schema(&self) -> Result<String, ConnectError> {
        Ok(migrations::schema(&self.parse_table()?))
    }

    /// Opens the database file at `path`, as [`SqliteStore::open`] does.
    ///
    /// # Errors
    ///
    /// As for [`SqliteStore::open`], or if the table's name is invalid.
    pub async fn open(self, path: impl AsRef<Path>) -> Result<SqliteStore, ConnectError> {
        let path = path.as_ref();
        check_path(path)?;
        let options = SqliteConnectOptions::new().filename(path);
        let options = options.create_if_missing(self.create);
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

    /// The path in a URL of sqlx's, from what follows `sqlite:`. It takes `accept_loss` from there. The
    /// other options are the application's, and are left out. It finds the mistakes that need no file
    /// to be found.
    pub(in crate::store) fn read_url(
        &mut self,
        after_scheme: &str,
    ) -> Result<PathBuf, ConnectError> {
        self.parse_table()?;
        let (after_scheme, accepts_loss) = take_accept_loss(after_scheme).map_err(invalid)?;
        self.accepts_loss |= accepts_loss;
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
        let table = self.parse_table()?;
        let target = format!("SQLite at {}", options.get_filename().display());
        let failed = |error| connect_error(&target, error);
        let (pools, files) = self.connect(options, pool, &target).await?;
        let migrations = Migrations::new(&self.table, &table);
        if self.create {
            migrations.apply(&pools).await.map_err(failed)?;
        } else if let Some(file) = migrations.missing(&pools).await.map_err(failed)? {
            let cause = format!(
                "the migration {file} is missing for the table {}: apply it, as \
                 `SqliteStoreBuilder::schema` prints it, or let a service open the file once with \
                 `create_if_missing(true)`, the default",
                self.table
            );
            return Err(ConnectError::new(ConnectErrorKind::Unusable, target, cause));
        }
        let database = Database::new(pools, &table);
        // It names both tables' columns, so it fails on one that is somebody else's.
        let probe = database.row_with_entries(StorageKey::from_bytes([0; 32]));
        probe.await.map_err(failed)?;
        let purger = Purger::new(self.purge_interval);
        Ok(SqliteStore::start(
            database,
            files,
            purger,
            &table,
            &self.table,
        ))
    }

    async fn connect(
        &self,
        options: SqliteConnectOptions,
        pool: Option<SqlitePoolOptions>,
        target: &str,
    ) -> Result<(Pools, Files), ConnectError> {
        let path = options.get_filename().to_owned();
        let is_own = pool.is_none() && self.create;
        let journal = match (is_own, self.accepts_loss) {
            (false, _) => Journal::AsItIs,
            (true, false) => Journal::WalIfSafe,
            (true, true) => Journal::Wal,
        };
        // A file that the application has made keeps the mode that it has.
        let is_to_be_private = is_own || !path.exists() && !permissions::is_uri(&path);
        if is_own {
            permissions::create(&path);
        }
        let opener = Opener::new(options, pool);
        let first = opener.first(journal).await;
        let (first, settings) = first.map_err(|error| connect_error(target, error))?;
        if let Some(risk) = settings.risk().filter(|_| !self.accepts_loss) {
            return Err(ConnectError::new(ConnectErrorKind::Unusable, target, risk));
        }
        if let Some(file) = settings.file().filter(|_| is_to_be_private) {
            permissions::restrict(file);
        }
        let forbids_log = settings.risk_of_wal().filter(|_| !self.accepts_loss);
        let anchor = settings.is_wal().then_some(first);
        let files = Files::watch(&path, settings.file(), anchor, forbids_log);
        Ok((opener.pools(&settings), files))
    }
}

fn connect_error(target: &str, error: sqlx::Error) -> ConnectError {
    const CANNOT_OPEN: u8 = 14;
    let kind = match lock::result_code(&error) {
        Some(CANNOT_OPEN) | None => ConnectErrorKind::Unreachable,
        Some(_) => ConnectErrorKind::Unusable,
    };
    match error {
        sqlx::Error::Database(error) => ConnectError::new(kind, target, error.message()),
        other => ConnectError::new(kind, target, other),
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
