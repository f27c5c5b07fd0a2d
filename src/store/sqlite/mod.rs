//! The SQLite store.

mod builder;
mod columns;
mod connections;
mod database;
mod files;
mod lock;
mod migrations;
mod permissions;
mod purge;
mod risks;

use std::{fmt, path::Path, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use sqlx::SqlitePool;

pub use self::builder::SqliteStoreBuilder;
use self::{
    database::{Change, Database, KEYS_PER_READ},
    files::Files,
    lock::store_error,
    purge::Expired,
};
use super::{
    Abilities, ConnectError, Cursor, Purpose, Row, Rows, Scan, StorageKey, Store, StoreError,
    Version, Write, Written,
    batcher::{Batcher, Limits, Results},
    sql::{Purger, Table},
};
use crate::unparked::unparked;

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
    reads: Arc<Batcher<StorageKey, Option<Row>>>,
    writes: Arc<Batcher<Change, Written>>,
    expired: Arc<Expired>,
    purger: Arc<Purger>,
    table: Arc<str>,
}

impl SqliteStore {
    /// Opens the database file at `path`, in WAL mode if that is safe on this version of SQLite. It
    /// creates the file, for its owner alone, and applies the migrations if need be.
    ///
    /// # Errors
    ///
    /// If the folder is missing, or the file cannot be opened or is not a database. Also if it
    /// [can lose records](SqliteStoreBuilder::accept_loss).
    pub async fn open(path: impl AsRef<Path>) -> Result<Self, ConnectError> {
        Self::builder().open(path).await
    }

    /// Uses the database of the application's pool, and leaves its journal mode as it is.
    ///
    /// The store opens connections of its own, with the pool's options and `after_connect` hook, so
    /// that busy handlers cannot use them up. It syncs its writes whatever those set.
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

    fn start(database: Database, files: Files, purger: Purger, table: &Table, name: &str) -> Self {
        let reads = Limits {
            batches_at_once: database.pools.reads.options().get_max_connections() as usize,
            calls_per_batch: KEYS_PER_READ,
            drops_unwanted: false,
        };
        let (database, files) = (Arc::new(database), Arc::new(files));
        let expired = Expired::new(database.pools.writes.clone(), Arc::clone(&files), table);
        let (reader, writer) = (Arc::clone(&database), Arc::clone(&database));
        let reads = Batcher::new(reads, move |keys| {
            let database = Arc::clone(&reader);
            async move { all_or_none(database.rows(&keys).await) }
        });
        let writes = Batcher::new(WRITES, move |changes| {
            let (database, files) = (Arc::clone(&writer), Arc::clone(&files));
            async move { commit(&database, &files, &changes).await }
        });
        Self {
            expired: Arc::new(expired),
            database,
            reads: Arc::new(reads),
            writes: Arc::new(writes),
            purger: Arc::new(purger),
            table: name.into(),
        }
    }
}

#[async_trait]
impl Store for SqliteStore {
    async fn read(&self, key: &StorageKey) -> Result<Option<(Row, Vec<Bytes>)>, StoreError> {
        match self.reads.submit(*key, 0).await? {
            Some(row) if row.entries > 0 => {
                let (database, key) = (Arc::clone(&self.database), *key);
                let read = unparked(async move { database.row_with_entries(key).await });
                read.await.map_err(store_error)
            }
            row => Ok(row.map(|row| (row, Vec::new()))),
        }
    }

    async fn write(
        &self,
        key: &StorageKey,
        expected: Option<Version>,
        write: &Write,
    ) -> Result<Written, StoreError> {
        if write.purpose == Purpose::Start {
            self.purger.start(&self.expired);
        }
        // A replay must not wait for the file's one write lock.
        if expected.is_none()
            && let Some(row) = self.reads.submit(*key, 0).await?
        {
            return Ok(Written::Conflict(Some(row)));
        }
        let change = Change {
            key: *key,
            expected,
            write: write.clone(),
        };
        self.writes.submit(change, write.bytes()).await
    }

    async fn scan(
        &self,
        scan: Scan,
        after: Option<&Cursor>,
        limit: usize,
    ) -> Result<Rows, StoreError> {
        let after = after.map(Cursor::to_key).transpose()?;
        let database = Arc::clone(&self.database);
        let page = unparked(async move { database.scan(scan, after, limit).await });
        page.await.map_err(store_error)
    }

    fn abilities(&self) -> Abilities<'_> {
        Abilities::default()
    }
}

async fn commit(database: &Database, files: &Files, changes: &[Change]) -> Results<Written> {
    if let Err(cause) = files.check() {
        let refuse = |change: &Change| match change.write.purpose.starts_work() {
            true => Err(StoreError::refused(cause.clone())),
            false => Err(StoreError::unavailable(cause.clone())),
        };
        return Ok(changes.iter().map(refuse).collect());
    }
    let answers = all_or_none(database.commit(changes).await)?;
    files.check_again().map_err(StoreError::unavailable)?;
    Ok(answers)
}

fn all_or_none<T>(batch: sqlx::Result<Vec<T>>) -> Results<T> {
    Ok(batch.map_err(store_error)?.into_iter().map(Ok).collect())
}

impl fmt::Debug for SqliteStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SqliteStore")
            .field("table", &self.table)
            .finish_non_exhaustive()
    }
}
