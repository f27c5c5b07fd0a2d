//! Opens the store's own connections, with the current options of the request transactions' pool.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use sqlx::{Connection, PgConnection, PgPool, Row, postgres::PgConnectOptions};
use tokio::time::Instant;

use super::{error::refuses_parameter, peer::Peer, tls};

/// A connection keeps the role and the server that it began with, whatever has changed since.
const MAX_LIFETIME: Duration = Duration::from_mins(30);

/// In session mode, an idle connection to a pooler keeps a server connection from every other client.
pub(super) const MAX_IDLE_AT_POOLER: Duration = Duration::from_secs(1);

/// For a connection that is the store's alone.
///
/// A prepared statement keeps its plan until its table is next analysed, and a sequential scan of a
/// quiet service's few leases would be repeated for each key of a burst. A sequential scan that cannot
/// be avoided then looks costly enough for JIT, so that is off too.
///
/// At SERIALIZABLE a batch would conflict with request transactions for other keys.
const OWN_SETTINGS: &str = "SET enable_seqscan = off; SET jit = off; \
    SET default_transaction_isolation = 'read committed'";

const IS_STRICT: &str =
    "SELECT current_setting('default_transaction_isolation') <> 'read committed'";

/// Who made the pool of the request transactions.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum PoolOwner {
    Application,
    Store,
}

pub(super) struct Dialer {
    pub(super) pool: PgPool,
    pub(super) pool_owner: PoolOwner,
    /// What the latest connection led to.
    peer: Mutex<Peer>,
}

/// One of the store's own connections.
pub(super) struct Session {
    pub(super) connection: PgConnection,
    pub(super) peer: Peer,
    /// Whether even one statement needs a transaction, to keep its server connection or to run at
    /// READ COMMITTED.
    pub(super) needs_transaction: bool,
    /// When the handshake began. By the time that its last answer is read, the server may be gone.
    pub(super) opened_at: Instant,
    /// The pool's options at that time.
    options: Arc<PgConnectOptions>,
}

impl Dialer {
    pub(super) fn new(pool: PgPool, pool_owner: PoolOwner) -> Self {
        Self {
            pool,
            pool_owner,
            peer: Mutex::new(Peer::Server),
        }
    }

    pub(super) fn peer(&self) -> Peer {
        *self.peer.lock()
    }

    /// Opens the first connection, and fits a pool of the store's own to what that leads to.
    pub(super) async fn open_first(&mut self) -> sqlx::Result<Session> {
        let mut session = self.open().await?;
        if self.pool_owner == PoolOwner::Store && session.peer != Peer::Server {
            let pool = self.pool.options().clone().idle_timeout(MAX_IDLE_AT_POOLER);
            self.pool = pool.connect_lazy_with(options_for(session.peer, &session.options));
            session.options = self.pool.connect_options();
        }
        Ok(session)
    }

    /// Returns once the server has answered, which through a pooler can be long after the login.
    pub(super) async fn open(&self) -> sqlx::Result<Session> {
        let (options, opened_at) = (self.pool.connect_options(), Instant::now());
        let (mut connection, peer) = match self.open_unless_pooler(&options).await? {
            Some(opened) => opened,
            None => {
                let mut connection = self.connect(options_for(Peer::Pooler, &options)).await?;
                sqlx::raw_sql("SELECT").execute(&mut connection).await?;
                (connection, Peer::Pooler)
            }
        };
        let needs_transaction = match peer {
            Peer::Server => {
                sqlx::raw_sql(OWN_SETTINGS).execute(&mut connection).await?;
                false
            }
            // A pooler would pass settings on to the application.
            Peer::PreparingPooler => {
                let is_strict = sqlx::raw_sql(IS_STRICT).fetch_one(&mut connection);
                is_strict.await?.try_get(0)?
            }
            Peer::Pooler => true,
        };
        Ok(Session {
            connection,
            peer,
            needs_transaction,
            opened_at,
            options,
        })
    }

    /// Tells whether a connection has neither grown old nor been opened with earlier options.
    pub(super) fn is_current(&self) -> impl Fn(&Session) -> bool + use<> {
        let lifetime = self.pool.options().get_max_lifetime();
        let lifetime = lifetime.map_or(MAX_LIFETIME, |pools| pools.min(MAX_LIFETIME));
        let (options, now) = (self.pool.connect_options(), Instant::now());
        move |session| now - session.opened_at < lifetime && Arc::ptr_eq(&session.options, &options)
    }

    /// Once it has found a [`Peer::Pooler`] it does not look again: what suits that suits them all.
    async fn open_unless_pooler(
        &self,
        options: &PgConnectOptions,
    ) -> sqlx::Result<Option<(PgConnection, Peer)>> {
        if self.peer() == Peer::Pooler {
            return Ok(None);
        }
        let mut connection = match self.connect(options.clone().extra_float_digits(2)).await {
            Err(error) if refuses_parameter(&error, "extra_float_digits") => {
                (self.connect(options_for(Peer::PreparingPooler, options))).await?
            }
            connected => connected?,
        };
        let peer = Peer::of(&mut connection).await?;
        *self.peer.lock() = peer;
        if peer == Peer::Pooler {
            return connection.close().await.map(|()| None);
        }
        Ok(Some((connection, peer)))
    }

    async fn connect(&self, options: PgConnectOptions) -> sqlx::Result<PgConnection> {
        tls::prepare(&options)?;
        if self.pool_owner == PoolOwner::Store {
            return PgConnection::connect_with(&options).await;
        }
        // An empty copy of the application's pool runs its `after_connect` hook.
        let copy = self.pool.options().clone().min_connections(0);
        let copy = copy.max_connections(1).connect_lazy_with(options);
        Ok(copy.acquire().await?.detach())
    }
}

/// PgBouncer refuses `extra_float_digits`, and without a cache sqlx names no statements.
fn options_for(peer: Peer, options: &PgConnectOptions) -> PgConnectOptions {
    let options = options.clone();
    match peer {
        Peer::Server => options,
        Peer::PreparingPooler => options.extra_float_digits(None),
        Peer::Pooler => options.extra_float_digits(None).statement_cache_capacity(0),
    }
}
