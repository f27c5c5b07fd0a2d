//! The way to the server, kept working through restarts and failovers.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use futures_util::future::BoxFuture;
use parking_lot::RwLock;
use redis::{Cmd, RedisError, RedisResult, Value, aio::ConnectionLike};
use tokio::time::Instant;

use super::{
    dial::{Dialer, Session},
    error::{detached, within},
    node::PATIENCE,
    url::RedisUrl,
};
use crate::unparked::unparked;

/// How often the connection is tested, the server is checked and the sentinels are asked.
pub(super) const HEARTBEAT: Duration = Duration::from_millis(500);
/// For this long after a failed attempt to connect, commands fail with its error.
const REDIAL_PAUSE: Duration = Duration::from_millis(100);

type SendCommand = dyn Fn(&Cmd) -> BoxFuture<'_, RedisResult<Value>> + Send + Sync;

pub(super) enum Connection {
    Managed(Arc<Managed>),
    /// The application's connection, or one that waits for replicas.
    Custom(Box<SendCommand>),
}

impl Connection {
    pub(super) fn borrow(connection: impl ConnectionLike + Clone + Send + Sync + 'static) -> Self {
        Self::Custom(Box::new(move |command| {
            let (mut connection, command) = (connection.clone(), command.clone());
            // A call that is parked while it waits for room in the driver's queue would keep that room.
            Box::pin(unparked(async move {
                connection.req_packed_command(&command).await
            }))
        }))
    }

    /// Sends a command, perhaps more than once. It sets no deadline.
    pub(super) async fn send(&self, command: &Cmd) -> RedisResult<Value> {
        match self {
            Self::Managed(managed) => managed.send(command).await,
            Self::Custom(send) => send(command).await?.extract_error(),
        }
    }

    /// How many commands have been sent twice, unless a driver may do that unseen.
    pub(super) fn resends(&self) -> Option<u64> {
        match self {
            Self::Managed(managed) if !managed.is_cluster => {
                Some(managed.resends.load(Ordering::Relaxed))
            }
            _ => None,
        }
    }
}

pub(super) struct Managed {
    dialer: Arc<Dialer>,
    current: RwLock<Option<Arc<Session>>>,
    /// Locked while dialing, so that one attempt serves every waiting command.
    last_failure: tokio::sync::Mutex<Option<(Instant, RedisError)>>,
    resends: AtomicU64,
    is_cluster: bool,
}

impl Managed {
    pub(super) async fn open(url: RedisUrl) -> RedisResult<Arc<Self>> {
        let dialer = Arc::new(Dialer::new(url));
        let session = dialer.dial().await?;
        let managed = Arc::new(Self {
            dialer,
            is_cluster: session.is_cluster(),
            current: RwLock::new(Some(Arc::new(session))),
            last_failure: tokio::sync::Mutex::default(),
            resends: AtomicU64::new(0),
        });
        tokio::spawn(supervise(Arc::downgrade(&managed)));
        Ok(managed)
    }

    pub(super) fn dialer(&self) -> Arc<Dialer> {
        Arc::clone(&self.dialer)
    }

    pub(super) fn is_cluster(&self) -> bool {
        self.is_cluster
    }

    async fn send(self: &Arc<Self>, command: &Cmd) -> RedisResult<Value> {
        if let Some(session) = self.current() {
            match session.send(command).await {
                Err(error) if session.is_broken_by(&error) => self.retire(&session),
                reply => return reply,
            }
            self.resends.fetch_add(1, Ordering::Relaxed);
        }
        // Boxed, or every request's future would be larger.
        Box::pin(async { self.session().await?.send(command).await }).await
    }

    async fn session(self: &Arc<Self>) -> RedisResult<Arc<Session>> {
        if let Some(session) = self.current() {
            return Ok(session);
        }
        let managed = Arc::clone(self);
        detached(async move { managed.replace(None).await }).await?
    }

    fn current(&self) -> Option<Arc<Session>> {
        self.current.read().clone()
    }

    fn retire(&self, session: &Arc<Session>) {
        (self.current.write()).take_if(|current| Arc::ptr_eq(current, session));
    }

    /// A session other than `suspect`, which stays in use until there is one.
    async fn replace(&self, suspect: Option<&Arc<Session>>) -> RedisResult<Arc<Session>> {
        let mut last_failure = self.last_failure.lock().await;
        if let Some(current) = self.current()
            && suspect.is_none_or(|suspect| !Arc::ptr_eq(suspect, &current))
        {
            return Ok(current);
        }
        if let Some((time, error)) = &*last_failure
            && time.elapsed() < REDIAL_PAUSE
        {
            return Err(error.clone());
        }
        let dialed = self.dialer.dial().await;
        *last_failure = (dialed.as_ref().err()).map(|error| (Instant::now(), error.clone()));
        let session = Arc::new(dialed?);
        *self.current.write() = Some(session.clone());
        tracing::info!("opened a new connection to Redis");
        Ok(session)
    }

    /// Catches what no command reports: a server that went silent, and a deposed primary that
    /// still accepts writes.
    async fn check(&self) -> RedisResult<()> {
        let session = self.current();
        if let Some(session) = &session {
            if self.dialer.is_deposed(session).await {
                self.retire(session);
            } else {
                match within(PATIENCE, session.send(&redis::cmd("PING"))).await {
                    Err(error) if error.code().is_none() => {}
                    // Even a refusal shows that the server is there.
                    _ => return Ok(()),
                }
            }
        }
        self.replace(session.as_ref()).await.map(drop)
    }
}

async fn supervise(managed: Weak<Managed>) {
    loop {
        tokio::time::sleep(HEARTBEAT).await;
        let Some(managed) = managed.upgrade() else {
            return;
        };
        if let Err(error) = managed.check().await {
            tracing::debug!(%error, "cannot reconnect to Redis");
        }
    }
}
