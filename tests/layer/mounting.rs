//! Every way to mount the layer, on real connections.

use std::convert::Infallible;

use axum::{
    Router,
    body::Body,
    extract::{Request, State},
    handler::Handler,
    response::Response,
    routing::post,
};
use http_body::Frame;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_util::{
    client::legacy::Client,
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
    service::TowerToHyperService,
};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    sync::mpsc,
};
use tower::{Layer, ServiceExt, service_fn};
use tower_idempotency::{Idempotency, RequestBody, Scope};

use crate::support::*;

async fn handler(State(starts): State<Starts>, idempotency: Option<Idempotency>) -> String {
    let key = idempotency.as_ref().map_or("none", Idempotency::key);
    format!("{key} {}", starts.start())
}

async fn listen() -> (TcpListener, std::net::SocketAddr) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    (listener, address)
}

async fn fetch(http2: bool, request: Request) -> Answer {
    let client = Client::builder(TokioExecutor::new())
        .http2_only(http2)
        .build_http();
    Answer::read(client.request(request).await.unwrap()).await
}

async fn call(router: &Router, request: Request) -> Answer {
    Answer::read(router.clone().oneshot(request).await.unwrap()).await
}

#[tokio::test]
async fn every_axum_mounting_runs_once_over_both_http_versions() {
    let plain = || Router::new().route("/pay", post(handler));
    let router = Router::new()
        .nest("/layer", plain().layer(layer()))
        .nest("/route-layer", plain().route_layer(layer()))
        .route("/method/pay", post(handler).layer(layer()))
        .route("/handler/pay", post(handler.layer(layer())))
        .merge(Router::new().nest("/outside", plain()).layer(layer()));
    let starts = Starts::default();
    let (listener, address) = listen().await;
    tokio::spawn(axum::serve(listener, router.with_state(starts.clone())).into_future());

    for mounting in ["layer", "route-layer", "method", "handler", "outside"] {
        for (key, http2) in [("h1", false), ("h2", true)] {
            let request = || keyed(key).uri(format!("http://{address}/{mounting}/pay"));
            let expected = format!("{key} {}", starts.count() + 1);
            fetch(http2, request().with("pay"))
                .await
                .assert_fresh(&expected);
            fetch(http2, request().with("pay"))
                .await
                .assert_replay(&expected);
            fetch(!http2, request().with("pay"))
                .await
                .assert_replay(&expected);
            fetch(http2, request().with("x"))
                .await
                .assert_error(422, "key_reused");
        }
    }
    assert_eq!(starts.count(), 10);
}

#[tokio::test]
async fn plain_hyper_replays_bodies_and_trailers_over_both_http_versions() {
    let starts = Starts::default();
    let counter = starts.clone();
    let service = layer().layer(service_fn(
        move |request: Request<RequestBody<Incoming>>| {
            counter.start();
            async move {
                let echo = request.into_body().collect().await.unwrap().to_bytes();
                let body = chunked([Frame::data(echo), Frame::trailers(fields(&[("sum", "1")]))]);
                Response::builder().header("trailer", "sum").body(body)
            }
        },
    ));
    let (listener, address) = listen().await;
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let service = TowerToHyperService::new(service.clone());
            tokio::spawn(async move {
                let server = auto::Builder::new(TokioExecutor::new());
                server.serve_connection(TokioIo::new(stream), service).await
            });
        }
    });
    for (key, http2) in [("h1", false), ("h2", true)] {
        for is_replay in [false, true] {
            let request = keyed(key)
                .uri(format!("http://{address}/"))
                .header("te", "trailers");
            let answer = fetch(http2, request.with("pay")).await;
            assert_eq!(
                (&answer.body[..], answer.is_replay()),
                (&b"pay"[..], is_replay)
            );
            assert_eq!(answer.trailers, Some(fields(&[("sum", "1")])));
        }
    }
    assert_eq!(starts.count(), 2);
}

#[tokio::test]
async fn closing_the_socket_does_not_cancel_the_handler() {
    let (events, mut seen) = mpsc::unbounded_channel();
    let (finish, finished) = tokio::sync::watch::channel(false);
    let started = events.clone();
    let app = App::new(layer().wait_for(60 * SECOND), move |start, _| {
        started.send("started").unwrap();
        let mut finished = finished.clone();
        async move {
            finished.wait_for(|finished| *finished).await.unwrap();
            charge(start)
        }
    });
    let router = app.router.clone();
    let (listener, address) = listen().await;
    tokio::spawn(async move {
        let stream = TokioIo::new(listener.accept().await.unwrap().0);
        let server = hyper::server::conn::http1::Builder::new();
        let _ = server
            .serve_connection(stream, TowerToHyperService::new(router))
            .await;
        events.send("dropped").unwrap();
    });

    let mut socket = TcpStream::connect(address).await.unwrap();
    let request =
        b"POST / HTTP/1.1\r\nhost: x\r\nidempotency-key: k\r\ncontent-length: 3\r\n\r\npay";
    socket.write_all(request).await.unwrap();
    assert_eq!(seen.recv().await, Some("started"));
    drop(socket);
    assert_eq!(seen.recv().await, Some("dropped"));
    finish.send(true).unwrap();
    app.send(payment()).await.assert_replay("charge 1");
    assert_eq!(app.starts(), 1);
}

#[tokio::test]
async fn cancelled_http2_upload_of_unknown_length_is_not_claimed() {
    for reason in [h2::Reason::CANCEL, h2::Reason::NO_ERROR] {
        let (app, (listener, address)) = (App::charging(layer()), listen().await);
        let (events, mut seen) = mpsc::unbounded_channel();
        let server = app.clone();
        // In a task of its own, since the reset drops the service's future.
        let service = hyper::service::service_fn(move |request: Request<Incoming>| {
            let (server, events) = (server.clone(), events.clone());
            events.send(None).unwrap();
            tokio::spawn(async move {
                let response = server.head(request.map(Body::new)).await;
                events.send(Some(response.status())).unwrap();
                response
            })
        });
        tokio::spawn(async move {
            let stream = TokioIo::new(listener.accept().await.unwrap().0);
            let server = hyper::server::conn::http2::Builder::new(TokioExecutor::new());
            server.serve_connection(stream, service).await
        });

        let socket = TcpStream::connect(address).await.unwrap();
        let (mut client, connection) = h2::client::handshake(socket).await.unwrap();
        tokio::spawn(connection);
        let head = keyed("k")
            .uri(format!("http://{address}/"))
            .body(())
            .unwrap();
        let (_response, mut upload) = client.send_request(head, false).unwrap();
        upload.send_data("pa".into(), false).unwrap();
        assert_eq!(seen.recv().await, Some(None));
        upload.send_reset(reason);
        assert_eq!(seen.recv().await.flatten().unwrap(), 400);
        app.send(payment()).await.assert_fresh("charge 1");
    }
}

#[tokio::test]
async fn nested_routers_fingerprint_the_full_path() {
    let nested = Router::new().route("/pay", post(handler)).layer(layer());
    let router = Router::new().nest("/a", nested.clone()).nest("/b", nested);
    let router = router.with_state(Starts::default());
    call(&router, keyed("k").uri("/a/pay").with(""))
        .await
        .assert_fresh("k 1");
    call(&router, keyed("k").uri("/b/pay").with(""))
        .await
        .assert_error(422, "key_reused");
}

#[tokio::test]
async fn original_uri_of_another_request_does_not_hide_the_path() {
    let app = App::charging(layer());
    let copied = axum::extract::OriginalUri("/batch".parse().unwrap());
    let refund = |path| keyed("k").uri(path).extension(copied.clone()).with("");
    app.send(refund("/orders/1/refund"))
        .await
        .assert_fresh("charge 1");
    app.send(refund("/orders/1/refund"))
        .await
        .assert_replay("charge 1");
    app.send(refund("/orders/2/refund"))
        .await
        .assert_error(422, "key_reused");
}

#[tokio::test]
async fn unchanged_clone_passes_a_keyed_request_on() {
    let layer = layer();
    let router = Router::new().route("/", post(handler).layer(layer.clone()));
    let router = router.layer(layer).with_state(Starts::default());
    call(&router, payment()).await.assert_fresh("k 1");
    call(&router, payment()).await.assert_replay("k 1");
}

#[tokio::test]
async fn second_layer_with_other_options_is_refused_and_the_key_released() {
    let (outer, starts) = (layer().store_if(|_| true), Starts::default());
    let inner = outer.clone().scope(Scope::user(|_| Some("a".into())));
    let router = Router::new().route("/", post(handler).layer(inner));
    let router = router.layer(outer.clone()).with_state(starts.clone());
    call(&router, payment())
        .await
        .assert_error(500, "misconfigured");
    assert_eq!(starts.count(), 0);
    App::charging(outer)
        .send(payment())
        .await
        .assert_fresh("charge 1");
}

#[tokio::test]
async fn required_extractor_refuses_a_request_with_no_key() {
    let route = post(async |idempotency: Idempotency| idempotency.key().to_owned());
    let router = Router::new().route("/", route).layer(layer());
    call(&router, keyed("\"a b\"").with(""))
        .await
        .assert_fresh("a b");
    call(&router, Request::post("/").with(""))
        .await
        .assert_error(400, "key_missing");
}

#[tokio::test(start_paused = true)]
async fn backpressure_of_the_inner_service_is_kept() {
    let starts = Starts::default();
    let counter = starts.clone();
    let inner = service_fn(move |_| {
        counter.start();
        async {
            tokio::time::sleep(10 * SECOND).await;
            Ok::<_, Infallible>(Response::new(Body::empty()))
        }
    });
    // This limit panics if a clone is called in place of the service that was polled ready.
    let mut service = layer().layer(tower::limit::ConcurrencyLimit::new(inner, 1));
    let first = tokio::spawn(service.clone().oneshot(payment()));
    settle_down().await;
    let ready = ServiceExt::<Request>::ready(&mut service);
    assert!(tokio::time::timeout(SECOND, ready).await.is_err());
    first.await.unwrap().unwrap();
    ServiceExt::<Request>::ready(&mut service).await.unwrap();
    let fresh = service.clone();
    assert!(
        Answer::read(service.oneshot(payment()).await.unwrap())
            .await
            .is_replay()
    );
    fresh.oneshot(keyed("other").with("")).await.unwrap();
    assert_eq!(starts.count(), 2);
}

#[tokio::test]
async fn inner_request_with_copied_extensions_keeps_its_own_key() {
    let layer = layer();
    let part = App::charging(layer.clone());
    let inner = part.clone();
    let batch = App::new(layer, move |_, request| {
        let (inner, mut own) = (inner.clone(), keyed("part").with(""));
        *own.extensions_mut() = request.extensions().clone();
        async move { inner.head(own).await }
    });
    batch.send(keyed("batch 1").with("")).await;
    batch.send(keyed("batch 2").with("")).await;
    assert_eq!((batch.starts(), part.starts()), (2, 1));
}
