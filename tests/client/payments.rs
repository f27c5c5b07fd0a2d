//! Real clients and the real server layer, over loopback.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use axum::{Json, Router, routing::post};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::net::TcpListener;
use tower::{Layer, ServiceExt, service_fn};
use tower_idempotency::{
    ErrorCode, IdempotencyLayer, MemoryStore, Scope,
    client::{Delivery, IdempotentRetryLayer},
};

use crate::{
    lossy::{DOWNSTREAM, LossyProxy, UPSTREAM},
    script::{delivery, layer},
};

const PAYMENTS: usize = 1000;

async fn serve(routes: Router) -> SocketAddr {
    let idempotent = IdempotencyLayer::new(MemoryStore::new(), Scope::global());
    let app = routes.layer(idempotent.max_response_body(1000));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(axum::serve(listener, app).into_future());
    address
}

fn persistent() -> IdempotentRetryLayer {
    layer()
        .max_attempts(100)
        .attempt_timeout(Duration::from_secs(1))
        .backoff(Duration::from_millis(2), Duration::from_millis(50))
}

async fn pay_with_hyper(url: &str, order: Value) -> (StatusCode, Delivery, Bytes) {
    let client = persistent().layer(Client::builder(TokioExecutor::new()).build_http());
    let request = Request::post(url)
        .header("content-type", "application/json")
        .body(Full::<Bytes>::from(order.to_string()));

    let response = client.oneshot(request.unwrap()).await.unwrap();

    let (status, delivery) = (response.status(), delivery(&response).clone());
    let body = response.into_body().collect().await.unwrap();
    (status, delivery, body.to_bytes())
}

async fn pay_with_reqwest(url: &str, order: Value) -> (StatusCode, Delivery, Bytes) {
    let http = reqwest::Client::builder().no_proxy().build().unwrap();
    let request = http.post(url).json(&order).build().unwrap();
    let client = persistent().layer(service_fn(move |request: Request<reqwest::Body>| {
        let http = http.clone();
        async move { http.execute(request.try_into()?).await.map(Response::from) }
    }));

    let response = client.oneshot(request.try_into().unwrap()).await.unwrap();

    let response = reqwest::Response::from(response.map(reqwest::Body::wrap));
    let delivery = response.extensions().get().cloned().unwrap();
    (response.status(), delivery, response.bytes().await.unwrap())
}

async fn every_payment_is_charged_and_answered_once(
    seed: u64,
    pay: impl AsyncFn(&str, Value) -> (StatusCode, Delivery, Bytes),
) {
    let charges = Arc::new(Mutex::new(Vec::new()));
    let ledger = charges.clone();
    let charge = move |Json(order): Json<Value>| async move {
        let id = {
            let mut ledger = ledger.lock();
            ledger.push(order);
            ledger.len() - 1
        };
        tokio::time::sleep(Duration::from_millis(5)).await;
        (StatusCode::CREATED, Json(json!({ "charge": id })))
    };
    let server = serve(Router::new().route("/", post(charge))).await;
    let proxy = LossyProxy::start(server, seed).await;
    let url = format!("http://{}/", proxy.address);

    let order = |number| json!({ "order": number });
    let calls = stream::iter(0..PAYMENTS).map(async |n| (n, pay(&url, order(n)).await));
    let answers: Vec<_> = calls.buffer_unordered(100).collect().await;

    let charges = charges.lock();
    assert_eq!((charges.len(), answers.len()), (PAYMENTS, PAYMENTS));
    for (number, (status, _, body)) in &answers {
        assert_eq!(*status, StatusCode::CREATED);
        let receipt: Value = serde_json::from_slice(body).unwrap();
        let id = receipt["charge"].as_u64().unwrap();
        assert_eq!(charges[id as usize], order(*number));
    }
    for loss in UPSTREAM.into_iter().chain(DOWNSTREAM) {
        assert!(proxy.count(loss) >= 20, "too few losses of {loss:?}");
    }
    let replays = answers.iter().filter(|(_, answer)| answer.1.is_replay());
    assert!(replays.count() >= 100);
}

#[tokio::test]
async fn hyper_gets_1000_charges_and_1000_answers_through_a_lossy_proxy() {
    every_payment_is_charged_and_answered_once(1, pay_with_hyper).await;
}

#[tokio::test]
async fn reqwest_gets_1000_charges_and_1000_answers_through_a_lossy_proxy() {
    every_payment_is_charged_and_answered_once(2, pay_with_reqwest).await;
}

#[tokio::test]
async fn the_servers_own_final_code_ends_the_retries() {
    let too_large_to_store = post(async || (StatusCode::BAD_GATEWAY, "x".repeat(2000)));
    let server = serve(Router::new().route("/", too_large_to_store)).await;

    let (status, delivery, body) = pay_with_hyper(&format!("http://{server}/"), json!({})).await;

    assert_eq!(status, StatusCode::INTERNAL_SERVER_ERROR);
    assert_eq!(delivery.error_code(), Some(ErrorCode::ResponseNotStored));
    assert!(!delivery.gave_up());
    let problem: Value = serde_json::from_slice(&body).unwrap();
    assert_eq!(problem["code"], "response_not_stored");
}

#[tokio::test]
async fn the_manuals_reqwest_recipe_does_not_take_a_redirects_200_for_the_answer() {
    let manual = include_str!("../../docs/rust-client.md");
    let recipe = include_str!("recipe.rs").replace("pub(crate) ", "");
    assert!(manual.contains(recipe.split_once("\n\n").unwrap().1));

    for status in [301, 302, 303] {
        let status = StatusCode::from_u16(status).unwrap();
        let proxy = Router::new()
            .route("/old", post(async move || (status, [("location", "/new")])))
            .route("/new", axum::routing::get(async || "a list of payments"));
        let url = format!("http://{}/old", serve(proxy).await);
        // Its own client follows redirects.
        let request = reqwest::Client::new().post(url).body("pay");

        let response = crate::recipe::Api::new().unwrap().send(request).await;

        assert_eq!(response.unwrap().status(), status);
    }
}
