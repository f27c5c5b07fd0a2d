//! The store on Redis or Valkey.

mod check;
mod connection;
mod dial;
mod error;
mod keyspace;
mod layout;
mod listing;
mod node;
mod queues;
mod replicas;
mod script;
mod sentinel;
mod shards;
mod tls;
mod url;

use std::{
    fmt, mem,
    sync::{Arc, Once},
};

use async_trait::async_trait;
use bytes::Bytes;
use redis::{RedisError, aio::ConnectionLike};

use self::{
    connection::Connection,
    error::connect_error,
    keyspace::{Extent, Keyspace},
    replicas::Replicas,
    url::{DEFAULT_PREFIX, RedisUrl},
};
use super::{
    Abilities, ConnectError, ConnectErrorKind, Cursor, Purpose, Row, Rows, Scan, StorageKey, Store,
    StoreError, Version, Write, Written,
};

/// A store on Redis 7.0 or later, or Valkey: one server, Sentinel or Cluster.
///
/// The server must run with `maxmemory-policy noeviction`. A key whose record it loses, in a
/// restart without an append-only file or in a failover, runs its handler again. With replicas,
/// set [`wait_for_replicas`](Self::wait_for_replicas).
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
    keyspace: Keyspace,
    is_cluster: bool,
    replication: Replication,
}

#[derive(Clone)]
enum Replication {
    Ignored,
    /// The primary has replicas, and the application has not said whether to wait for them.
    Undecided {
        warning: Arc<Once>,
    },
    Awaited(Arc<Replicas>),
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
    /// PEM files `ca_file`, `cert_file` and `key_file`.
    ///
    /// # Errors
    ///
    /// If the URL is malformed, or the server is unreachable, refuses the password, is a replica,
    /// is too old or refuses a command that requests need.
    pub async fn connect(url: impl AsRef<str>) -> Result<Self, ConnectError> {
        let url = parse(url.as_ref())?;
        let (target, prefix, replicas) = (url.to_string(), url.prefix.clone(), url.replicas);
        let connect = async { Self::on(Connection::open(url).await?, &prefix).await };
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
    /// If the server is unreachable, is a replica, is too old or refuses a command that requests
    /// need.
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
        self.keyspace.prefix = prefix.into();
        self
    }

    /// Starts a handler only once `count` replicas have its claim, so that no failover runs it
    /// again. Every other write but a lease's renewal waits likewise; replays do not.
    ///
    /// `count` must be the number of replicas that each primary has. While fewer answer,
    /// new keys get 503 and stay free for their retry. Zero waits for none, and silences the warning
    /// that the store logs about a primary with replicas.
    ///
    /// ```no_run
    /// use tower_idempotency::{RedisStore, store::ConnectError};
    ///
    /// async fn store() -> Result<RedisStore, ConnectError> {
    ///     let url = "redis+sentinel://10.0.0.1,10.0.0.2,10.0.0.3/main";
    ///     Ok(RedisStore::connect(url).await?.wait_for_replicas(1))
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
        self.replication = match &*self.keyspace.connection {
            _ if count == 0 => Replication::Ignored,
            Connection::Managed(connection) => {
                Replication::Awaited(Arc::new(Replicas::new(Arc::clone(connection), count)))
            }
            Connection::Custom(_) => panic!(
                "`wait_for_replicas` would block the application's Redis connection; \
                 make the store with `RedisStore::connect`"
            ),
        };
        self
    }

    async fn on(connection: Connection, prefix: &str) -> Result<Self, RedisError> {
        let keyspace = Keyspace {
            connection: Arc::new(connection),
            prefix: prefix.into(),
        };
        let server = check::inspect_server(&keyspace).await?;
        let replication = if server.has_replicas {
            let warning = Arc::new(Once::new());
            Replication::Undecided { warning }
        } else {
            Replication::Ignored
        };
        Ok(Self {
            keyspace,
            is_cluster: server.is_cluster,
            replication,
        })
    }

    /// The replicas that this write waits for.
    fn replicas_for(&self, write: &Write) -> Option<&Arc<Replicas>> {
        match &self.replication {
            Replication::Awaited(replicas) if write.purpose != Purpose::Renew => Some(replicas),
            // Not in `connect`, which returns before the option can be set.
            Replication::Undecided { warning } if write.purpose.starts_work() => {
                warning.call_once(warn_of_failovers);
                None
            }
            _ => None,
        }
    }

    async fn write_row(
        &self,
        key: &StorageKey,
        expected: Option<Version>,
        write: &Write,
    ) -> Result<Written, StoreError> {
        match self.replicas_for(write) {
            // Boxed, or stores that do not wait would pay for the larger future.
            Some(replicas) => Box::pin(replicas.write(&self.keyspace, key, expected, write)).await,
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

fn warn_of_failovers() {
    tracing::warn!(
        "this Redis has replicas, and a failover can lose claims and so run their handlers again; \
         set `RedisStore::wait_for_replicas`, to 0 if that is acceptable"
    );
}

impl fmt::Debug for RedisStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisStore")
            .field("prefix", &self.keyspace.prefix)
            .finish_non_exhaustive()
    }
}
