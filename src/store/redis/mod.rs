//! The store on Redis or Valkey.

mod borrowed;
mod check;
mod connection;
mod dial;
mod error;
mod facts;
mod hazard;
mod keyspace;
mod layout;
mod listing;
mod node;
mod pipelines;
mod primaries;
mod queues;
mod script;
mod sentinel;
mod shards;
mod tls;
mod url;

use std::{fmt, mem, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use redis::{RedisResult, aio::ConnectionLike};

use self::{
    borrowed::Borrowed,
    connection::{Connection, Managed},
    error::connect_error,
    keyspace::{Extent, Keyspace},
    primaries::Primaries,
    url::{DEFAULT_PREFIX, RedisUrl},
};
use super::{
    Abilities, ConnectError, ConnectErrorKind, Cursor, Purpose, Row, Rows, Scan, StorageKey, Store,
    StoreError, Version, Write, Written,
};

const BORROWED: &str = "the Redis connection";

/// A store on Redis 7.0 or later, or Valkey: one server, Sentinel or Cluster.
///
/// A key whose record is lost runs its handler again. So the store refuses a server that can evict,
/// or that has neither a replica nor an append-only file that is synced on each write. It waits for
/// every replica that a failover could promote. This server passes:
///
/// ```sh
/// redis-server --appendonly yes --appendfsync always
/// ```
///
/// Clones share their connections, which are replaced when they break or the primary changes.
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
    keyspace: Keyspace,
    is_cluster: bool,
    guard: Guard,
}

/// What keeps the server from losing records.
#[derive(Clone)]
enum Guard {
    Own(Primaries),
    Borrowed(Arc<Borrowed>),
    /// The application's connection, with the loss accepted.
    None,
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
    /// query may set `prefix`, `wait_for_replicas`, `sentinel_username`, `sentinel_password`, and the
    /// PEM files `ca_file`, `cert_file` and `key_file`. `accept_loss=true` admits a server that can
    /// lose records.
    ///
    /// # Errors
    ///
    /// If the URL is malformed, or the server is unreachable, refuses the password, is a replica,
    /// is too old, refuses a command that requests need, or can lose records.
    pub async fn connect(url: impl AsRef<str>) -> Result<Self, ConnectError> {
        let url = parse(url.as_ref())?;
        let (target, prefix, replicas) = (url.to_string(), url.prefix.clone(), url.replicas);
        let connect = async {
            let managed = Managed::open(url).await?;
            let store = Self::on(Connection::Managed(Arc::clone(&managed)), &prefix).await?;
            let guard = Guard::Own(Primaries::watch(&managed).await?);
            Ok(Self { guard, ..store })
        };
        let store = (connect.await).map_err(|error| connect_error(&target, error))?;
        Ok(match replicas {
            Some(count) => store.wait_for_replicas(count),
            None => store,
        })
    }

    pub(super) fn check_url(url: &str) -> Result<(), ConnectError> {
        parse(url).map(drop)
    }

    /// Uses a connection that the application already has, from version 1 of the `redis` crate.
    ///
    /// Reconnecting is left to the connection, so pass a `ConnectionManager` or a
    /// `ClusterConnection`. Its response timeout applies besides the layer's `store_timeout`.
    ///
    /// # Errors
    ///
    /// As for [`connect`](Self::connect), and if the server has replicas: waiting for them would
    /// block the connection.
    pub async fn from_connection<C>(connection: C) -> Result<Self, ConnectError>
    where
        C: ConnectionLike + Clone + Send + Sync + 'static,
    {
        let store = Self::from_connection_accepting_loss(connection.clone()).await?;
        let watched = Borrowed::watch(Connection::borrow(connection)).await;
        let guard = Guard::Borrowed(watched.map_err(|error| connect_error(BORROWED, error))?);
        Ok(Self { guard, ..store })
    }

    /// Like [`from_connection`](Self::from_connection), for a server that can lose records: by
    /// eviction, in a crash or in a failover. **Their keys then run their handlers again.**
    ///
    /// # Errors
    ///
    /// If the server is unreachable, is a replica, is too old or refuses a command that requests
    /// need.
    pub async fn from_connection_accepting_loss<C>(connection: C) -> Result<Self, ConnectError>
    where
        C: ConnectionLike + Clone + Send + Sync + 'static,
    {
        (Self::on(Connection::borrow(connection), DEFAULT_PREFIX).await)
            .map_err(|error| connect_error(BORROWED, error))
    }

    /// Starts the name of every Redis key with `prefix`, in place of `idempotency:`.
    #[must_use]
    pub fn prefix(mut self, prefix: &str) -> Self {
        self.keyspace.prefix = prefix.into();
        self
    }

    /// Waits for at least `count` replicas, in this store and its clones. **Zero waits for none**, so
    /// that a failover can run a handler again.
    ///
    /// By default a handler starts only once every replica that could be promoted has its claim.
    /// Every other write but a lease's renewal waits likewise; replays do not. While too few answer,
    /// new keys get 503 and stay free for their retry.
    ///
    /// ```no_run
    /// use tower_idempotency::{RedisStore, store::ConnectError};
    ///
    /// async fn store() -> Result<RedisStore, ConnectError> {
    ///     let url = "redis+sentinel://10.0.0.1,10.0.0.2,10.0.0.3/main";
    ///     Ok(RedisStore::connect(url).await?.wait_for_replicas(2))
    /// }
    /// ```
    ///
    /// # Panics
    ///
    /// Unless `count` is zero, on a store from [`from_connection`](Self::from_connection). Waiting
    /// blocks a connection, so the store must be able to open another.
    #[must_use]
    #[track_caller]
    pub fn wait_for_replicas(mut self, count: usize) -> Self {
        match &mut self.guard {
            Guard::Own(primaries) => primaries.wait_for(count),
            _ => assert!(
                count == 0,
                "`wait_for_replicas` would block the application's Redis connection; \
                 make the store with `RedisStore::connect`"
            ),
        }
        self
    }

    async fn on(connection: Connection, prefix: &str) -> RedisResult<Self> {
        let keyspace = Keyspace {
            connection: Arc::new(connection),
            prefix: prefix.into(),
        };
        Ok(Self {
            is_cluster: check::try_server(&keyspace).await?,
            keyspace,
            guard: Guard::None,
        })
    }

    /// The primaries, if this write waits for their replicas.
    fn awaited_by(&self, write: &Write) -> Option<&Primaries> {
        match &self.guard {
            Guard::Own(primaries) if write.purpose != Purpose::Renew => {
                Some(primaries).filter(|it| it.are_awaited())
            }
            _ => None,
        }
    }

    /// Why no work may start under this key.
    fn refusal(&self, key: &StorageKey) -> Option<StoreError> {
        match &self.guard {
            Guard::Own(primaries) => primaries.refusal(|| self.keyspace.name(key)),
            Guard::Borrowed(borrowed) => borrowed.refusal(),
            Guard::None => None,
        }
    }

    async fn write_row(
        &self,
        key: &StorageKey,
        expected: Option<Version>,
        write: &Write,
    ) -> Result<Written, StoreError> {
        let is_health_check =
            write.purpose == Purpose::Free && expected.is_none() && write.caller.is_none();
        // The rare ways are boxed, or every write would pay for their larger futures.
        if (write.purpose.starts_work() || is_health_check)
            && let Some(refusal) = self.refusal(key)
        {
            let conflict = Box::pin(self.keyspace.conflict(key, expected, write)).await?;
            return conflict.ok_or(refusal);
        }
        match self.awaited_by(write) {
            Some(primaries) => {
                Box::pin(primaries.write(&self.keyspace, key, expected, write)).await
            }
            None => self.keyspace.write(key, expected, write).await,
        }
    }
}

#[async_trait]
impl Store for RedisStore {
    async fn read(&self, key: &StorageKey) -> Result<Option<(Row, Vec<Bytes>)>, StoreError> {
        let found = self.keyspace.read(key, Extent::Whole).await?;
        Ok(found.map(|mut found| {
            let entries = mem::take(&mut found.entries);
            (found.into_row(), entries)
        }))
    }

    async fn write(
        &self,
        key: &StorageKey,
        expected: Option<Version>,
        write: &Write,
    ) -> Result<Written, StoreError> {
        match write.queue {
            Some(queued) => Box::pin(self.write_queued(key, expected, write, queued.queue)).await,
            None => self.write_row(key, expected, write).await,
        }
    }

    async fn scan(
        &self,
        scan: Scan,
        after: Option<&Cursor>,
        limit: usize,
    ) -> Result<Rows, StoreError> {
        (self.keyspace.scan(scan, after, limit, self.is_cluster)).await
    }

    fn abilities(&self) -> Abilities<'_> {
        Abilities::default()
    }
}

fn parse(url: &str) -> Result<RedisUrl, ConnectError> {
    let invalid = |cause| ConnectError::new(ConnectErrorKind::InvalidOptions, "Redis", cause);
    RedisUrl::parse(url).map_err(invalid)
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore")
            .field("prefix", &self.keyspace.prefix)
            .finish_non_exhaustive()
    }
}
