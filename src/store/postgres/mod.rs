//! The PostgreSQL store.

mod batched;
mod batches;
mod begin;
mod builder;
mod connections;
mod database;
mod dial;
mod error;
mod fetch;
mod locked;
mod peer;
mod set_up;
mod source;
mod statements;
mod steps;
mod transaction;

use std::{fmt, sync::Arc};

use async_trait::async_trait;
use sqlx::PgPool;

pub use self::builder::PostgresStoreBuilder;
pub(crate) use self::transaction::PostgresTransaction;
use self::{database::Database, source::Source};
use super::{
    ConnectError, Cursor, Entry, Filter, Page, StorageKey, StoreError,
    backend::{Backend, store_on_backend},
    error::{ADMIN_TIMEOUT, within},
    lazy::Lazy,
    machine::{Operation, Outcome},
    route_names::RouteNames,
    sql::{Purger, Scan},
    transaction::{Transactions, made_by, with_steps},
};

/// Keeps records in PostgreSQL, for any number of servers to share.
///
/// A first request costs two statements, and a replay one that writes nothing. Concurrent requests
/// share those statements. The store creates its tables if they are missing, and deletes expired
/// rows in the background. Clones share their connections.
///
/// ```no_run
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// let store = tower_idempotency::PostgresStore::connect("postgres://app@localhost/shop").await?;
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct PostgresStore {
    database: Arc<Database>,
    purger: Arc<Purger>,
    route_names: Arc<RouteNames>,
    table: Arc<str>,
}

impl PostgresStore {
    /// Connects to the database at `url`, such as
    /// `postgres://user:password@host/database?sslmode=verify-full`.
    ///
    /// # Errors
    ///
    /// If the URL is malformed, the server is unreachable or refuses the password, or the tables
    /// cannot be created or used.
    pub async fn connect(url: impl AsRef<str>) -> Result<Self, ConnectError> {
        Self::builder().connect(url).await
    }

    /// Uses the database of the application's pool.
    ///
    /// Request transactions take their connections from `pool`. For its own statements the store
    /// opens up to 10 more, with the pool's credentials and `after_connect` hook, so that busy
    /// handlers cannot keep their own leases from being renewed. It replaces them when the pool is
    /// given new connect options.
    ///
    /// # Errors
    ///
    /// As for [`connect`](Self::connect).
    pub async fn from_pool(pool: PgPool) -> Result<Self, ConnectError> {
        Self::builder().connect_pool(pool).await
    }

    /// Starts a store with another table name or other limits.
    pub fn builder() -> PostgresStoreBuilder {
        PostgresStoreBuilder::default()
    }

    /// The pool that request transactions use, and that the application may use too: the one given
    /// to [`from_pool`](Self::from_pool), or else one of up to 10 connections, opened on demand.
    ///
    /// To rotate credentials, call its `set_connect_options`. Through a connection pooler in
    /// transaction mode, run your own queries on it inside transactions only.
    #[must_use]
    pub fn pool(&self) -> &PgPool {
        &self.database.connections.dialer.pool
    }
}

store_on_backend!(impl for PostgresStore {
    fn transactions(&self) -> Option<Transactions> {
        Some(transactions(Lazy::opened(self.clone())))
    }
});

/// A route asks for them when it is set up, which may be before the store is open.
pub(super) fn transactions(store: Arc<Lazy<PostgresStore>>) -> Transactions {
    let source: Arc<dyn Source> = Arc::new(store);
    let steps = Arc::new(Arc::clone(&source));
    let prepare = move |options| PostgresTransaction::new(Arc::clone(&source), options);
    with_steps(made_by(prepare), steps)
}

#[async_trait]
impl Source for Arc<Lazy<PostgresStore>> {
    async fn database(&self) -> Result<&Database, StoreError> {
        Ok(&self.get().await?.database)
    }

    fn if_open(&self) -> Option<&Database> {
        Some(&Lazy::if_open(self)?.database)
    }
}

impl Backend for PostgresStore {
    async fn apply(&self, operation: Operation) -> Result<Outcome, StoreError> {
        if let Operation::Claim(_) = operation {
            self.purger.start(&self.database);
        }
        self.database.apply(&operation).await
    }

    async fn apply_for_operator(&self, operation: Operation) -> Result<Outcome, StoreError> {
        within(ADMIN_TIMEOUT, self.apply(operation)).await
    }

    async fn page(&self, filter: &Filter, cursor: Option<&Cursor>) -> Result<Page, StoreError> {
        let scan = Scan::new(filter, cursor)?;
        let rows = within(ADMIN_TIMEOUT, self.database.scan(&scan)).await?;
        scan.page(self, filter, rows).await
    }

    async fn entry(&self, key: &StorageKey) -> Result<Option<Entry>, StoreError> {
        within(ADMIN_TIMEOUT, self.database.get(key)).await
    }

    fn route_names(&self) -> &RouteNames {
        &self.route_names
    }

    fn has_steps(&self) -> bool {
        self.database.steps.is_usable
    }
}

impl fmt::Debug for PostgresStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresStore")
            .field("table", &self.table)
            .finish_non_exhaustive()
    }
}
