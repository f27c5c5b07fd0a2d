//! What the layer allocates and keeps. The counting allocator needs a test binary of its own.

use std::{convert::Infallible, future::ready};

use bytes::Bytes;
use futures_util::FutureExt;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_idempotency::{IdempotencyLayer, MemoryStore, RequestBody, Scope};

type Received = Request<RequestBody<Full<Bytes>>>;

fn layer() -> IdempotencyLayer {
    IdempotencyLayer::new(MemoryStore::new(), Scope::global())
}

#[test]
fn request_that_passes_through_allocates_nothing() {
    let echo = |request: Received| ready(Ok::<_, Infallible>(Response::new(request.into_body())));
    let with_route = |layer: IdempotencyLayer, n| layer.route(&format!("/{n}/{{id}}"), |it| it);
    let table = (0..1000).fold(layer().exempt("/login"), with_route);
    let service = table.layer(service_fn(echo));
    for request in [
        Request::post("/"),
        Request::post("/777/a"),
        Request::post("/login").header("idempotency-key", "k"),
        Request::get("/").header("idempotency-key", "k"),
    ] {
        let request = request.body(Full::from("hello")).unwrap();
        let allocations = allocation_counter::measure(|| {
            let response = service
                .clone()
                .call(request)
                .now_or_never()
                .unwrap()
                .unwrap();
            let frame = response.into_body().frame().now_or_never().unwrap();
            assert_eq!(frame.unwrap().unwrap().into_data().unwrap(), "hello");
        });
        assert_eq!(allocations.count_total, 0);
    }
}

#[tokio::test]
async fn record_does_not_keep_the_connections_read_buffer_alive() {
    let buffer = Bytes::from(vec![b'k'; 1 << 16]);
    let service = layer().layer(service_fn(async |request: Received| {
        let (head, body) = request.into_parts();
        let mut response = Response::new(body);
        *response.headers_mut() = head.headers;
        Ok::<_, Infallible>(response)
    }));
    let request = |key, body| {
        let key = http::HeaderValue::from_maybe_shared(key).unwrap();
        let request = Request::post("/").header("idempotency-key", key);
        request.body(Full::new(body)).unwrap()
    };
    let first = request(buffer.slice(..36), buffer.slice(..200));
    let response = service.clone().oneshot(first).await.unwrap();
    assert_eq!(response.status(), 200);
    assert!(!buffer.is_unique(), "the response must share the buffer");
    drop(response);
    assert!(buffer.is_unique());

    // The record was alive during that check.
    let [key, body] = [36, 200].map(|length| Bytes::copy_from_slice(&buffer[..length]));
    let replay = service.oneshot(request(key, body.clone())).await.unwrap();
    assert_eq!(replay.headers()["idempotency-replayed"], "true");
    assert_eq!(replay.into_body().collect().await.unwrap().to_bytes(), body);
}
