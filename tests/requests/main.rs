//! Requests as clients really send them, through the layer.

mod fingerprints;
mod joined_headers;
mod key_sources;

use std::{convert::Infallible, sync::mpsc};

use axum::body::Body;
use bytes::Bytes;
use http::{Request, Response};
use http_body_util::BodyExt;
use tower::{Layer, ServiceExt, service_fn};
use tower_idempotency::{Idempotency, IdempotencyLayer, MemoryStore, RequestBody, Scope};

const JSON: (&str, &str) = ("content-type", "application/json");
const FORM: (&str, &str) = ("content-type", "application/x-www-form-urlencoded");
const MULTIPART: (&str, &str) = ("content-type", "multipart/form-data; boundary=b");

#[derive(Debug, PartialEq)]
enum Outcome {
    /// The handler started, with this key, and got the body as it was sent.
    Ran(Option<String>),
    Replayed,
    /// The status and code of the layer's error.
    Refused(u16, String),
}

fn ran(key: &str) -> Outcome {
    Outcome::Ran(Some(key.to_owned()))
}

fn refused(status: u16, code: &str) -> Outcome {
    Outcome::Refused(status, code.to_owned())
}

fn layer() -> IdempotencyLayer {
    IdempotencyLayer::new(MemoryStore::new(), Scope::global())
}

/// A multipart body from the parameters of each part's disposition, and its content.
fn multipart(boundary: &str, parts: &[(&str, &str)]) -> String {
    let parts = parts.iter().map(|(parameters, content)| {
        format!("--{boundary}\r\nContent-Disposition: form-data; {parameters}\r\n\r\n{content}\r\n")
    });
    format!("{}--{boundary}--\r\n", parts.collect::<String>())
}

/// Sends a POST whose body arrives in small pieces, with no known length.
async fn post(
    layer: &IdempotencyLayer,
    target: &str,
    headers: &[(&str, &str)],
    body: impl AsRef<[u8]>,
) -> Outcome {
    let body = body.as_ref();
    let pieces: Vec<_> = body.chunks(7).map(Bytes::copy_from_slice).collect();
    let pieces = futures_util::stream::iter(pieces.into_iter().map(Ok::<_, Infallible>));
    let mut request = Request::post(target);
    for &(name, value) in headers {
        request = request.header(name, value);
    }
    let request = request.body(Body::from_stream(pieces)).unwrap();

    let (started, starts) = mpsc::channel();
    let handler = service_fn(move |request: Request<RequestBody<Body>>| {
        let started = started.clone();
        async move {
            let key = request
                .extensions()
                .get::<Idempotency>()
                .map(|it| it.key().to_owned());
            let body = request.into_body().collect().await.unwrap().to_bytes();
            started.send((key, body)).unwrap();
            Ok::<_, Infallible>(Response::new(Body::from("done")))
        }
    });
    let (head, answer) = layer
        .layer(handler)
        .oneshot(request)
        .await
        .unwrap()
        .into_parts();
    let answer = answer.collect().await.unwrap().to_bytes();

    if let Ok((key, received)) = starts.try_recv() {
        assert_eq!(received, body);
        Outcome::Ran(key)
    } else if head.headers.contains_key("idempotency-replayed") {
        assert_eq!(answer, "done");
        Outcome::Replayed
    } else {
        let problem: serde_json::Value = serde_json::from_slice(&answer).unwrap();
        refused(head.status.as_u16(), problem["code"].as_str().unwrap())
    }
}
