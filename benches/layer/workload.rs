//! The route and the requests that the benchmarks use.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use axum::{
    Router,
    body::{Body, Bytes},
    extract::Request,
    http::{HeaderValue, StatusCode, Uri, header::CONTENT_TYPE},
    routing::post,
};

/// About 200 bytes, with its members out of order.
pub(crate) const PAYMENT: &str = r#"{"amount":2000,"currency":"usd","customer":"cus_9s6XKzkNRiz8i3","description":"Order 6735: two tickets for the evening show","capture":true,"metadata":{"order":"6735","channel":"web","seats":[41,42]}}"#;

/// How many times a handler has started.
pub(crate) static STARTS: AtomicU64 = AtomicU64::new(0);

/// Reads the request and answers with as much JSON. It does no other work, which a replay would
/// skip and so hide the layer's cost behind.
pub(crate) fn route() -> Router {
    let json = [(CONTENT_TYPE, HeaderValue::from_static("application/json"))];
    let charge = async move |_: Bytes| {
        STARTS.fetch_add(1, Relaxed);
        (StatusCode::CREATED, json, PAYMENT)
    };
    Router::new().route("/payments", post(charge))
}

/// Reserves `count` key numbers that nothing has used.
pub(crate) fn fresh_keys(count: u64) -> std::ops::Range<u64> {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    let first = NEXT.fetch_add(count, Relaxed);
    first..first + count
}

/// A POST whose key, if it has one, is as long as a UUID.
pub(crate) fn request(key: Option<u64>, media_type: &'static str, body: Bytes) -> Request {
    let mut request = Request::post(Uri::from_static("/payments"))
        .header(CONTENT_TYPE, HeaderValue::from_static(media_type));
    if let Some(key) = key {
        let key = format!("5f0c3a52-9d1e-4b7a-8c26-{key:012x}");
        request = request.header("idempotency-key", key);
    }
    request.body(Body::from(body)).unwrap()
}

pub(crate) fn payment(key: Option<u64>) -> Request {
    request(
        key,
        "application/json",
        Bytes::from_static(PAYMENT.as_bytes()),
    )
}

/// A JSON array of payments, just under `size` bytes long.
pub(crate) fn json_of(size: usize) -> Bytes {
    let payments = vec![PAYMENT; (size - 2) / (PAYMENT.len() + 1)];
    format!("[{}]", payments.join(",")).into()
}
