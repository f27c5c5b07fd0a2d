//! The store on Redis or Valkey.

mod check;
mod connection;
mod dial;
mod error;
mod listing;
mod node;
mod operations;
mod script;
mod sentinel;
mod url;

use std::{fmt, sync::Arc};

use redis::{RedisError, aio::ConnectionLike};

use self::{
    connection::Connection,
    error::connect_error,
    operations::Records,
    url::{DEFAULT_PREFIX, RedisUrl},
};
use super::{
    ConnectError, ConnectErrorKind, Cursor, Entry, Filter, Page, StorageKey, StoreError,
    backend::{Backend, store_on_backend},
    error::{ADMIN_TIMEOUT, within},
    machine::{Operation, Outcome},
    route_names::RouteNames,
};

/// A store on Redis 7.0 or later, or Valkey: one server, Sentinel or Cluster.
///
/// The server must run with `maxmemory-policy noeviction`. A key whose record it loses, in a
/// restart without an append-only file or in a failover, runs its handler again.
///
/// Clones share one connection, which is replaced when it breaks or the primary changes.
///
/// ```no_run
/// use tower_idempotency::{RedisStore, store::ConnectError};
///
/// async fn store() -> Result<RedisStore, ConnectError> {
///     RedisStore::connect("redis://127.0.0.1:6379?prefix=shop:").await
/// }
/// ```
#[derive(Clone)]
pub struct RedisStore {
    records: Records,
    route_names: Arc<RouteNames>,
    is_cluster: bool,
}

impl RedisStore {
    /// Connects to the server at `url`.
    ///
    /// | Deployment | URL |
    /// |---|---|
    /// | One server | `redis://[user:password@]host[:port][/database]` |
    /// | Cluster | `redis+cluster://[user:password@]host[:port][,host[:port]…]` |
    /// | Sentinel | `redis+sentinel://[user:password@]host[:port][,host[:port]…]/service[/database]` |
    /// | Unix socket | `redis+unix:///path[?db=…&user=…&pass=…]` |
    ///
    /// `rediss` in place of `redis` turns on TLS, and `valkey` and `valkeys` mean the same two. The
    /// query may set `prefix`, `sentinel_username`, `sentinel_password`, and the PEM files
    /// `ca_file`, `cert_file` and `key_file`.
    ///
    /// With TLS, this makes *ring* the process's rustls provider unless one is installed already.
    ///
    /// # Errors
    ///
    /// If the URL is malformed, or the server is unreachable, refuses the password, is a replica,
    /// is too old or does not run scripts.
    pub async fn connect(url: impl AsRef<str>) -> Result<Self, ConnectError> {
        let url = RedisUrl::parse(url.as_ref())
            .map_err(|cause| ConnectError::new(ConnectErrorKind::InvalidOptions, "Redis", cause))?;
        let (target, prefix) = (url.to_string(), url.prefix.clone());
        let connect = async { Self::on(Connection::open(url).await?, &prefix).await };
        (connect.await).map_err(|error| connect_error(&target, error))
    }

    /// Uses a connection that the application already has, from version 1 of the `redis` crate.
    ///
    /// Reconnecting is left to the connection, so pass a `ConnectionManager` or a
    /// `ClusterConnection`. Its response timeout applies besides the layer's `store_timeout`.
    ///
    /// # Errors
    ///
    /// If the server is unreachable, is a replica, is too old or does not run scripts.
    pub async fn from_connection<C>(connection: C) -> Result<Self, ConnectError>
    where
        C: ConnectionLike + Clone + Send + Sync + 'static,
    {
        (Self::on(Connection::borrow(connection), DEFAULT_PREFIX).await)
            .map_err(|error| connect_error("the Redis connection", error))
    }

    /// Starts the name of every Redis key with `prefix`, in place of `idempotency:`.
    #[must_use]
    pub fn prefix(mut self, prefix: &str) -> Self {
        self.records.prefix = prefix.into();
        self.route_names = Arc::default();
        self
    }

    async fn on(connection: Connection, prefix: &str) -> Result<Self, RedisError> {
        let is_cluster = check::inspect_server(&connection).await?.is_cluster;
        let records = Records {
            connection: Arc::new(connection),
            prefix: prefix.into(),
        };
        Ok(Self {
            records,
            route_names: Arc::default(),
            is_cluster,
        })
    }
}

store_on_backend!(impl for RedisStore {});

impl Backend for RedisStore {
    async fn apply(&self, operation: Operation) -> Result<Outcome, StoreError> {
        self.records.apply(&operation).await
    }

    async fn apply_for_operator(&self, operation: Operation) -> Result<Outcome, StoreError> {
        within(ADMIN_TIMEOUT, self.apply(operation)).await
    }

    async fn page(&self, filter: &Filter, cursor: Option<&Cursor>) -> Result<Page, StoreError> {
        let page = self.records.list(filter, cursor, self.is_cluster);
        within(ADMIN_TIMEOUT, page).await
    }

    async fn entry(&self, key: &StorageKey) -> Result<Option<Entry>, StoreError> {
        within(ADMIN_TIMEOUT, self.records.get(key)).await
    }

    fn route_names(&self) -> &RouteNames {
        &self.route_names
    }
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore")
            .field("prefix", &self.records.prefix)
            .finish_non_exhaustive()
    }
}
