//! `IdempotencyLayer::serve` on a socket. One test signals the process, so these have one to themselves.
#![cfg(feature = "axum")]

#[allow(dead_code, unused_imports, reason = "shared with the layer's tests")]
#[path = "layer/support/mod.rs"]
mod support;

use std::{io, net::SocketAddr};

use futures_util::FutureExt;
use support::*;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::{oneshot, watch},
    time::sleep,
};
use tower_idempotency::{IdempotencyLayer, Unfinished};

/// Its handlers end once the sender has sent true.
fn gated(layer: &IdempotencyLayer) -> (App, watch::Sender<bool>) {
    let (open, gate) = watch::channel(false);
    let handler = move |_, _| {
        let mut gate = gate.clone();
        async move {
            gate.wait_for(|is_open| *is_open).await.unwrap();
            "charged"
        }
    };
    (App::new(layer.clone(), handler), open)
}

async fn listen() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

/// Sends a request whose whole body is `pay`.
async fn post(address: SocketAddr, key: usize, body: &str) -> TcpStream {
    let mut client = TcpStream::connect(address).await.unwrap();
    let head = format!("POST / HTTP/1.1\r\nidempotency-key: {key}\r\ncontent-length: 3\r\n\r\n");
    client.write_all((head + body).as_bytes()).await.unwrap();
    client
}

async fn response(mut client: TcpStream) -> String {
    let mut response = String::new();
    client.read_to_string(&mut response).await.unwrap();
    response
}

async fn until(mut holds: impl AsyncFnMut() -> bool) {
    for _ in 0..3000 {
        if holds().await {
            return;
        }
        sleep(SECOND / 100).await;
    }
    panic!("it never happened");
}

#[cfg(unix)]
#[tokio::test]
async fn sigterm_lets_running_requests_finish_even_if_their_clients_have_left() {
    let (store, (listener, address)) = (FaultyStore::default(), listen().await);
    let layer = store.layer();
    let (app, open) = gated(&layer);
    let service = (app.router.clone()).into_make_service_with_connect_info::<SocketAddr>();
    let server = tokio::spawn(layer.serve(listener, service).into_future());
    let mut uploading = post(address, 100, "p").await;
    let mut clients = Vec::new();
    for key in 0..100 {
        clients.push(post(address, key, "pay").await);
    }
    until(async || app.starts() == 100).await;
    clients.truncate(50);

    let kill = format!("kill -TERM {}", std::process::id());
    let killed = std::process::Command::new("sh")
        .args(["-c", &kill])
        .status();
    assert!(killed.unwrap().success());
    until(async || TcpStream::connect(address).await.is_err()).await;
    uploading.write_all(b"ay").await.unwrap();
    clients.push(uploading);
    store.set(Operation::Complete, Fault::Fail);
    open.send(true).unwrap();
    until(async || store.count(Operation::Complete) >= 200).await;
    store.heal();

    server.await.unwrap().unwrap();
    let next_process = App::charging(store.other_process());
    for key in 0..=100 {
        let retry = next_process.send(keyed(&key.to_string()).with("pay"));
        retry.await.assert_replay("charged");
    }
    for client in clients {
        assert!(response(client).await.ends_with("\r\n\r\ncharged"));
    }
}

#[tokio::test]
async fn the_grace_period_ends_a_shutdown_and_names_the_keys_that_are_left() {
    let (layer, (listener, address)) = (layer(), listen().await);
    let (app, _open) = gated(&layer);
    let (stop, stopped) = oneshot::channel::<()>();
    let server = layer.serve(listener, app.router.clone());
    let server = server.shutdown_on(stopped.map(drop));
    let server = tokio::spawn(server.grace_period(SECOND / 10).into_future());
    let _client = post(address, 7, "pay").await;
    until(async || app.starts() == 1).await;

    drop(stop);

    let error = server.await.unwrap().unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::TimedOut);
    let left: Unfinished = error.downcast().unwrap();
    assert_eq!(
        Vec::from_iter(left.running.iter().map(|it| it.key())),
        ["7"]
    );
}

#[tokio::test]
async fn a_connection_that_never_ends_does_not_hold_up_the_drain() {
    let (layer, (listener, address)) = (layer(), listen().await);
    let app = App::charging(layer.clone());
    let (stop, stopped) = oneshot::channel::<()>();
    let server = layer.serve(listener, app.router.clone());
    let server = server.shutdown_on(stopped.map(drop));
    let server = tokio::spawn(server.grace_period(SECOND / 10).into_future());
    let mut stalled = post(address, 1, "p").await;
    let _later = post(address, 2, "pay").await;
    until(async || app.starts() == 1).await;

    drop(stop);

    server.await.unwrap().unwrap();
    stalled.write_all(b"ay").await.unwrap();
    assert!(response(stalled).await.contains("overloaded"));
    assert_eq!(app.starts(), 1);
}
