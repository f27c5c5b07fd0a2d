//! Serves an axum application, and stops it without abandoning a key.

use std::{convert::Infallible, fmt, io, pin::pin, time::Duration};

use axum::{
    extract::Request,
    response::Response,
    serve::{IncomingStream, Listener},
};
use futures_util::{
    FutureExt,
    future::{BoxFuture, Either, join, maybe_done, select},
};
use tokio::{
    sync::oneshot,
    time::{Instant, timeout, timeout_at},
};
use tower::Service;

use super::layer::IdempotencyLayer;
use crate::record::CENTURY;

/// Kubernetes and ECS kill a process 30 seconds after they have asked it to stop.
const GRACE_PERIOD: Duration = Duration::from_secs(25);

/// The server that [`IdempotencyLayer::serve`] makes. Await it.
#[must_use = "nothing is served until it is awaited"]
pub struct Serve {
    layer: IdempotencyLayer,
    server: BoxFuture<'static, io::Result<()>>,
    /// Dropping it closes the listener, and each connection after its requests.
    keep_serving: oneshot::Sender<()>,
    signal: Option<BoxFuture<'static, ()>>,
    grace_period: Duration,
}

impl IdempotencyLayer {
    /// Serves `app` as [`axum::serve()`] does, until SIGTERM or Ctrl-C, and then shuts down without
    /// abandoning a key.
    ///
    /// It stops accepting, lets the open requests finish, and [drains](Self::drain) this layer and its
    /// clones, for 25 seconds at most in all. Return from `main` afterwards: those signals no longer
    /// end the process.
    ///
    /// ```no_run
    /// use axum::{Router, routing::post};
    /// use tower_idempotency::{IdempotencyLayer, MemoryStore, Scope};
    ///
    /// #[tokio::main]
    /// async fn main() -> std::io::Result<()> {
    ///     let idempotent = IdempotencyLayer::new(MemoryStore::new(), Scope::global());
    ///     let app = Router::new().route("/", post(async || "charged").route_layer(idempotent.clone()));
    ///     let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
    ///     idempotent.serve(listener, app).await
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// If it cannot listen for the signals. Or of the kind `TimedOut`, around an
    /// [`Unfinished`](crate::Unfinished), if keys are left when the grace period ends.
    pub fn serve<L, M, S>(&self, listener: L, app: M) -> Serve
    where
        L: Listener<Addr: fmt::Debug>,
        M: for<'a> Service<IncomingStream<'a, L>, Error = Infallible, Response = S>,
        M: Send + 'static,
        for<'a> <M as Service<IncomingStream<'a, L>>>::Future: Send,
        S: Service<Request, Response = Response, Error = Infallible> + Clone + Send + 'static,
        S::Future: Send,
    {
        let (keep_serving, stopped) = oneshot::channel();
        let server = axum::serve(listener, app).with_graceful_shutdown(stopped.map(drop));
        Serve {
            layer: self.clone(),
            server: Box::pin(server.into_future()),
            keep_serving,
            signal: None,
            grace_period: GRACE_PERIOD,
        }
    }
}

impl Serve {
    /// How long the shutdown may take. The default is 25 seconds. Keep it below the time after which
    /// your orchestrator kills the process.
    pub fn grace_period(mut self, grace_period: Duration) -> Self {
        self.grace_period = grace_period.min(CENTURY);
        self
    }

    /// Shuts down when `signal` resolves, and leaves the process's own signals alone.
    pub fn shutdown_on(mut self, signal: impl Future<Output = ()> + Send + 'static) -> Self {
        self.signal = Some(Box::pin(signal));
        self
    }

    async fn run(mut self) -> io::Result<()> {
        let signal = self.signal.map_or_else(termination, Ok)?;
        if let Either::Right((ended, _)) = select(signal, &mut self.server).await {
            return ended;
        }
        tracing::info!(grace_period = ?self.grace_period, "shutting down");
        let deadline = Instant::now() + self.grace_period;
        drop(self.keep_serving);

        // A drain would refuse requests that are still being uploaded, and the sub-requests of running
        // handlers. But a connection may never end, and must not start a handler at the last moment.
        let mut connections = pin!(maybe_done(self.server));
        let _ = timeout(self.grace_period * 3 / 5, &mut connections).await;

        // The server knows nothing of handlers whose client has left, nor the drain of responses that
        // are still being sent.
        let time_left = deadline.saturating_duration_since(Instant::now());
        let drained = self.layer.drain_within(time_left);
        let (drained, closed) = join(drained, timeout_at(deadline, connections)).await;
        if closed.is_err() {
            tracing::warn!("the grace period ended with connections still open");
        }
        drained.map_err(|unfinished| io::Error::new(io::ErrorKind::TimedOut, unfinished))
    }
}

/// It listens from now on, so that no request is accepted before.
#[cfg(unix)]
fn termination() -> io::Result<BoxFuture<'static, ()>> {
    use tokio::signal::unix::{SignalKind, signal};

    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(Box::pin(async move {
        select(pin!(terminate.recv()), pin!(interrupt.recv())).await;
    }))
}

#[cfg(windows)]
fn termination() -> io::Result<BoxFuture<'static, ()>> {
    let mut interrupt = tokio::signal::windows::ctrl_c()?;
    Ok(Box::pin(async move {
        interrupt.recv().await;
    }))
}

#[cfg(not(any(unix, windows)))]
fn termination() -> io::Result<BoxFuture<'static, ()>> {
    Ok(Box::pin(std::future::pending()))
}

impl IntoFuture for Serve {
    type Output = io::Result<()>;
    type IntoFuture = BoxFuture<'static, io::Result<()>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.run())
    }
}

impl fmt::Debug for Serve {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Serve")
            .field("grace_period", &self.grace_period)
            .finish_non_exhaustive()
    }
}
