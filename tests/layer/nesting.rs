//! A handler that does its work, calls an inner service, and returns that service's response.

use axum::{
    Json, Router,
    body::Body,
    extract::{Path, Request},
    middleware::{Next, from_fn},
    routing::post,
};
use http::StatusCode;
use tower::ServiceExt;
use tower_idempotency::{IdempotencyLayer, KeySource, ReleaseKey, ReleaseOnRejection, Scope};

use crate::support::*;

/// Sends one key twice to an outer handler that turns its request into one for `inner`.
async fn outer_starts(inner: App, forward: fn(Request) -> Request) -> usize {
    let outer = App::new(layer(), move |_, request| {
        let (inner, own) = (inner.clone(), forward(request));
        async move { inner.head(own).await }
    });
    let first = outer.send(payment()).await;
    assert!(!first.status.is_success(), "{first:?}");
    outer.send(payment()).await;
    outer.starts()
}

fn fresh(_: Request) -> Request {
    keyed("inner").with("")
}

fn item(body: &str) -> Request {
    (Request::post("/").header("content-type", "application/json")).with(body.to_owned())
}

/// A batch route whose handler sends `body` on, with its own extensions and perhaps its key header.
fn batches(layer: IdempotencyLayer, body: &'static str, copies_headers: bool) -> (App, App) {
    let items = App::charging(layer.clone());
    let inner = items.clone();
    let batches = App::new(layer, move |_, request| {
        let (inner, mut own) = (inner.clone(), item(body));
        *own.extensions_mut() = request.extensions().clone();
        if copies_headers {
            own.headers_mut().extend(request.headers().clone());
        }
        async move { inner.head(own).await }
    });
    (batches, items)
}

fn by_id() -> IdempotencyLayer {
    layer().or_key_from(KeySource::json_pointer("/id"))
}

#[tokio::test]
async fn inner_layers_misconfiguration_does_not_free_the_outer_key() {
    let inner = App::charging(layer().scope(Scope::ip()));
    assert_eq!(outer_starts(inner, fresh).await, 1);
}

#[tokio::test]
async fn inner_layer_that_meets_copied_extensions_does_not_free_the_outer_key() {
    let copied = |request: Request| {
        let mut own = keyed("inner").with("");
        *own.extensions_mut() = request.extensions().clone();
        // The original is still there, unread.
        std::mem::forget(request);
        own
    };
    let moved = |request: Request| request.map(|_| Body::from("another body"));
    let moved_beside_its_body = |request: Request| {
        let (head, body) = request.into_parts();
        std::mem::forget(body);
        Request::from_parts(head, Body::empty())
    };
    for forward in [
        copied as fn(Request) -> Request,
        moved,
        moved_beside_its_body,
    ] {
        assert_eq!(outer_starts(App::charging(layer()), forward).await, 1);
    }
}

#[tokio::test]
async fn release_of_an_inner_key_does_not_free_the_outer_key() {
    let by_extension = App::new(layer(), async |_, _| (StatusCode::CONFLICT, ReleaseKey, ()));
    let by_status = App::new(layer(), async |_, _| StatusCode::TOO_MANY_REQUESTS);
    for inner in [by_extension, by_status] {
        assert_eq!(outer_starts(inner, fresh).await, 1);
    }
}

#[tokio::test]
async fn inner_layers_refusal_rendered_as_429_does_not_free_the_outer_key() {
    let throttled = layer()
        .max_in_flight(0)
        .on_rejection(|_| http::Response::builder().status(429).body("").unwrap());
    assert_eq!(outer_starts(App::charging(throttled), fresh).await, 1);
}

#[tokio::test]
async fn item_whose_key_is_in_its_body_runs_once_in_two_batches() {
    for copies_headers in [false, true] {
        let (batches, items) = batches(by_id(), r#"{"id":"item"}"#, copies_headers);
        batches.send(keyed("batch 1").with("")).await;
        batches.send(keyed("batch 2").with("")).await;
        assert_eq!((batches.starts(), items.starts()), (2, 1));
    }
}

#[tokio::test]
async fn item_that_shares_its_batchs_key_or_has_a_malformed_one_is_refused() {
    for (body, status) in [(r#"{"id":"7"}"#, 422), (r#"{"id":[]}"#, 400)] {
        let (batches, items) = batches(by_id(), body, false);
        assert_eq!(batches.send(keyed("7").with("")).await.status, status);
        assert_eq!(items.starts(), 0);
    }
}

#[tokio::test]
async fn item_without_a_key_is_covered_by_its_batchs() {
    let (batches, items) = batches(by_id().require_key(true), "{}", true);
    batches.send(payment()).await.assert_fresh("charge 1");
    batches.send(payment()).await.assert_replay("charge 1");
    assert_eq!(items.starts(), 1);
}

#[tokio::test]
async fn unchanged_clone_passes_on_a_request_whose_key_is_in_its_body() {
    for (header, rebuilds) in [(None, false), (None, true), (Some("header"), false)] {
        let layer = by_id();
        let app = App::charging(layer.clone());
        let between = from_fn(move |request: Request, next: Next| async move {
            let (head, mut body) = request.into_parts();
            if rebuilds {
                body = axum::body::to_bytes(body, 100).await.unwrap().into();
            }
            next.run(Request::from_parts(head, body)).await
        });
        let router = app.router.clone().layer(between).layer(layer);
        for is_replay in [false, true] {
            let mut request = item(r#"{"id":"order"}"#);
            request.headers_mut().extend(
                header.map(|key| (tower_idempotency::IDEMPOTENCY_KEY, key.parse().unwrap())),
            );
            let answer = Answer::read(router.clone().oneshot(request).await.unwrap()).await;
            assert_eq!(
                (&answer.body[..], answer.is_replay()),
                (&b"charge 1"[..], is_replay)
            );
        }
    }
}

#[tokio::test]
async fn corrected_request_runs_after_a_wrapped_extractor_rejected_it() {
    type Amount = ReleaseOnRejection<Json<u64>>;
    let pay = async |account: ReleaseOnRejection<Path<u8>>,
                     ReleaseOnRejection(Json(amount)): Amount| {
        format!("{amount} from {}", **account)
    };
    let router = Router::new().route("/{account}", post(pay)).layer(layer());
    let send = async |path, body: &'static str| {
        let request = keyed("k")
            .uri(path)
            .header("content-type", "application/json");
        Answer::read(router.clone().oneshot(request.with(body)).await.unwrap()).await
    };
    assert_eq!(send("/1", r#""seven""#).await.status, 422);
    assert_eq!(send("/one", "7").await.status, 400);
    send("/1", "7").await.assert_fresh("7 from 1");
    send("/1", "7").await.assert_replay("7 from 1");
}

#[tokio::test]
async fn inner_429_that_is_stored_or_replayed_does_not_free_the_outer_key() {
    let inner = App::new(layer().store_if(|_| true), async |_, _| {
        StatusCode::TOO_MANY_REQUESTS
    });
    for _ in ["stored", "replayed"] {
        assert_eq!(outer_starts(inner.clone(), fresh).await, 1);
    }
}

#[tokio::test]
async fn two_clones_claim_only_the_first_of_a_requests_two_keys() {
    let by_query = layer().or_key_from(KeySource::query("id"));
    for layer in [by_id(), by_query] {
        let app = App::charging(layer.clone());
        let router = app.router.clone().layer(layer);
        for key in ["a", "b"] {
            let request = keyed(key)
                .uri("/?id=same")
                .header("content-type", "application/json");
            router
                .clone()
                .oneshot(request.with(r#"{"id":"same"}"#))
                .await
                .unwrap();
        }
        assert_eq!(app.starts(), 2);
    }
}

#[tokio::test]
async fn items_without_keys_are_not_claimed_under_a_header_that_their_batch_did_not_use() {
    let by_header = KeySource::header(tower_idempotency::IDEMPOTENCY_KEY);
    let layer = layer()
        .key_from(KeySource::json_pointer("/id"))
        .or_key_from(by_header);
    let (batches, items) = batches(layer, "{}", true);
    for body in [r#"{"id":1}"#, r#"{"id":2}"#] {
        let request = keyed("added by a proxy").header("content-type", "application/json");
        batches.send(request.with(body)).await;
    }
    assert_eq!(items.starts(), 2);
}
