//! The SQLite store.

mod builder;
mod connections;
mod database;
mod lock;
mod risks;

use std::{fmt, path::Path, sync::Arc};

use sqlx::SqlitePool;

pub use self::builder::SqliteStoreBuilder;
use self::{
    database::{Database, KEYS_PER_READ},
    lock::store_error,
};
use super::{
    ConnectError, Cursor, Entry, Filter, Page, StorageKey, StoreError,
    backend::{Backend, store_on_backend},
    batcher::{Batcher, Limits},
    machine::{Operation, Outcome},
    route_names::RouteNames,
    sql::{Purger, Scan},
};

/// A batch is one transaction, which other processes have to wait out.
const WRITES: Limits = Limits {
    batches_at_once: 1,
    calls_per_batch: 128,
    drops_unwanted: false,
};

/// Keeps records in an SQLite file, which the processes of one machine can share.
///
/// Every write is on disk before it is acknowledged, and concurrent writes share one commit. A replay
/// writes nothing. SQLite runs on threads of its own, never on the runtime's. The store deletes
/// expired rows in the background. Clones share their connections.
///
/// ```no_run
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let store = tower_idempotency::SqliteStore::open("idempotency.db").await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct SqliteStore {
    database: Arc<Database>,
    /// Batched too, since reaching SQLite's thread costs far more than finding a row there.
    reads: Arc<Batcher<Operation, Option<Outcome>>>,
    writes: Arc<Batcher<Operation, Outcome>>,
    purger: Arc<Purger>,
    route_names: Arc<RouteNames>,
    table: Arc<str>,
}

impl SqliteStore {
    /// Opens the database file at `path` in WAL mode, creating the file and the table if need be.
    ///
    /// # Errors
    ///
    /// If the folder is missing, or the file cannot be opened or is not a database.
    pub async fn open(path: impl AsRef<Path>) -> Result<Self, ConnectError> {
        Self::builder().open(path).await
    }

    /// Uses the database of the application's pool, and leaves its journal mode as it is.
    ///
    /// The store opens connections of its own, with the pool's options and `after_connect` hook, so
    /// that busy handlers cannot use them up. It syncs its writes whatever those set, and logs a
    /// warning if they endanger the file.
    ///
    /// # Errors
    ///
    /// As for [`open`](Self::open).
    pub async fn from_pool(pool: SqlitePool) -> Result<Self, ConnectError> {
        Self::builder().open_pool(pool).await
    }

    /// Starts a store with another table name or other options.
    pub fn builder() -> SqliteStoreBuilder {
        SqliteStoreBuilder::default()
    }

    fn start(database: Database, purger: Purger, table: &str) -> Self {
        let reads = Limits {
            batches_at_once: database.reads.options().get_max_connections() as usize,
            calls_per_batch: KEYS_PER_READ,
            drops_unwanted: false,
        };
        let database = Arc::new(database);
        let (reader, writer) = (Arc::clone(&database), Arc::clone(&database));
        let reads = Batcher::new(reads, move |batch| {
            let database = Arc::clone(&reader);
            async move { database.apply_by_reading(&batch).await.map_err(store_error) }
        });
        let writes = Batcher::new(WRITES, move |batch| {
            let database = Arc::clone(&writer);
            async move { database.apply_and_commit(&batch).await.map_err(store_error) }
        });
        Self {
            database,
            reads: Arc::new(reads),
            writes: Arc::new(writes),
            purger: Arc::new(purger),
            route_names: Arc::default(),
            table: table.into(),
        }
    }
}

store_on_backend!(impl for SqliteStore {});

impl Backend for SqliteStore {
    async fn apply(&self, operation: Operation) -> Result<Outcome, StoreError> {
        if let Operation::Claim(_) = operation {
            self.purger.start(&self.database);
        }
        // A replay or a listing must not wait for the file's one write lock.
        if let Operation::Claim(_) | Operation::ReadText(_) = operation
            && let Some(outcome) = self.reads.submit(operation.clone(), 0).await?
        {
            return Ok(outcome);
        }
        let bytes = match &operation {
            Operation::Complete(_, response) => response.len(),
            Operation::RecordStep(_, step) => step.value.len(),
            _ => 0,
        };
        self.writes.submit(operation, bytes).await
    }

    async fn page(&self, filter: &Filter, cursor: Option<&Cursor>) -> Result<Page, StoreError> {
        let scan = Scan::new(filter, cursor)?;
        let rows = self.database.scan(&scan).await.map_err(store_error)?;
        scan.page(self, filter, rows).await
    }

    async fn entry(&self, key: &StorageKey) -> Result<Option<Entry>, StoreError> {
        self.database.get(key).await.map_err(store_error)?
    }

    fn route_names(&self) -> &RouteNames {
        &self.route_names
    }
}

impl fmt::Debug for SqliteStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SqliteStore")
            .field("table", &self.table)
            .finish_non_exhaustive()
    }
}
