//! The layer on plain hyper, over HTTP/1.1 and HTTP/2, with a set of keys for each client address.
//!
//! ```sh
//! cargo run --example hyper
//! ```

use std::{
    convert::Infallible,
    net::SocketAddr,
    pin::pin,
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use clap::Parser;
use hyper::{Request, Response, body::Incoming};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::{conn::auto, graceful::GracefulShutdown},
    service::TowerToHyperService,
};
use tokio::{net::TcpListener, time::timeout};
use tower::{BoxError, ServiceBuilder};
use tower_idempotency::{IdempotencyLayer, MemoryStore, RequestBody, Scope};

#[derive(Parser)]
struct Args {
    /// The address to serve on.
    #[arg(long, default_value = "127.0.0.1:3000")]
    listen: SocketAddr,
}

async fn issue_ticket(_: Request<RequestBody<Incoming>>) -> Result<Response<String>, Infallible> {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    let number = NEXT.fetch_add(1, Ordering::Relaxed);
    Ok(Response::new(format!("ticket {number}\n")))
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let idempotent = IdempotencyLayer::new(MemoryStore::new(), Scope::ip());
    let listener = TcpListener::bind(Args::parse().listen).await?;
    let address = listener.local_addr()?;
    println!("Run this twice: curl -i -X POST -H 'Idempotency-Key: 1' http://{address}");

    let server = auto::Builder::new(TokioExecutor::new());
    let connections = GracefulShutdown::new();
    let mut stop = pin!(termination());
    loop {
        let (stream, peer) = tokio::select! {
            accepted = listener.accept() => accepted?,
            stopped = &mut stop => break stopped?,
        };
        let service = ServiceBuilder::new()
            // hyper does not tell services who the peer is, and the scope needs to know.
            .map_request(move |mut request: Request<Incoming>| {
                request.extensions_mut().insert(peer);
                request
            })
            .layer(idempotent.clone())
            .service_fn(issue_ticket);
        let service = TowerToHyperService::new(service);
        let connection = server.serve_connection(TokioIo::new(stream), service);
        tokio::spawn(connections.watch(connection.into_owned()));
    }
    drop(listener);
    // A connection may never end, and a handler whose client has left belongs to none.
    let _ = timeout(Duration::from_secs(15), connections.shutdown()).await;
    idempotent.drain_within(Duration::from_secs(10)).await?;
    Ok(())
}

/// Ctrl-C, or the SIGTERM of a deploy.
async fn termination() -> std::io::Result<()> {
    #[cfg(unix)]
    {
        use tokio::signal::unix::{SignalKind, signal};
        let mut terminate = signal(SignalKind::terminate())?;
        tokio::select! {
            _ = terminate.recv() => Ok(()),
            interrupted = tokio::signal::ctrl_c() => interrupted,
        }
    }
    #[cfg(not(unix))]
    tokio::signal::ctrl_c().await
}
