//! The route in the record, and what a 422 says with it.

use axum::{Router, extract::Request, routing::any};
use tokio::time::sleep;
use tower::ServiceExt;
use tower_idempotency::{
    IdempotencyLayer, MemoryStore, Scope, resolve,
    store::{Caller, Fingerprint, ScopedKey},
};

use crate::support::*;

/// A path that starts with `/slow` takes a quarter of an hour.
fn shop(store: &MemoryStore) -> Router {
    let handler = any(async |request: Request| {
        if request.uri().path().starts_with("/slow") {
            std::future::pending::<()>().await;
        }
    });
    let orders = Router::new().route("/orders/{id}", handler.clone());
    let layer = IdempotencyLayer::new(store.clone(), Scope::global());
    Router::new()
        .nest("/v1", orders)
        .fallback_service(handler)
        .layer(layer)
}

async fn send(app: &Router, method: &str, uri: &str, body: &'static str) -> Answer {
    let request = keyed("k").method(method).uri(uri).with(body);
    Answer::read(app.clone().oneshot(request).await.unwrap()).await
}

async fn route_after(uri: &str) -> String {
    let store = MemoryStore::new();
    send(&shop(&store), "PUT", uri, "").await;
    let [entry] = entries(&store).await.try_into().unwrap();
    entry.route.unwrap()
}

fn detail(answer: &Answer) -> String {
    answer.assert_error(422, "key_reused")["detail"].to_string()
}

#[tokio::test]
async fn a_record_keeps_the_matched_route_or_else_the_path_and_never_the_query() {
    assert_eq!(
        route_after("/v1/orders/secret?token=secret").await,
        "PUT /v1/orders/{id}"
    );
    assert_eq!(
        route_after("/unrouted/7?token=secret").await,
        "PUT /unrouted/7"
    );
}

#[tokio::test]
async fn a_long_path_is_cut_to_200_bytes() {
    let route = route_after(&format!("/{}", "é".repeat(5000))).await;
    assert_eq!(route, format!("PUT /{}…", "é".repeat(96)));
}

#[tokio::test(start_paused = true)]
async fn a_422_says_which_part_differs_and_nothing_of_the_first_request() {
    for path in ["/v1/orders/secret", "/slow/secret"] {
        let store = MemoryStore::new();
        let (app, other_process) = (shop(&store), shop(&store));
        let first = app.clone();
        tokio::spawn(async move { send(&first, "POST", path, "20.0").await });
        settle_down().await;
        for app in [&app, &other_process] {
            for (method, uri) in [
                ("PUT", path),
                ("POST", "/v1/orders/8"),
                ("POST", "/refunds"),
            ] {
                let detail = detail(&send(app, method, uri, "20.0").await);
                assert!(
                    detail.contains("method or path") && !detail.contains("secret"),
                    "{detail}"
                );
            }
            for (uri, body) in [(path, "20"), (&format!("{path}?gift=1"), "20.0")] {
                let detail = detail(&send(app, "POST", uri, body).await);
                assert!(
                    detail.contains("query or body") && detail.contains("JSON numbers"),
                    "{detail}"
                );
            }
        }
    }
}

#[tokio::test]
async fn a_422_for_a_record_without_a_route_does_not_guess() {
    let key = ScopedKey::new("", Caller::Global, "k");
    let store = Forged::new(&key, Fingerprint::new(1, [0; 32]))
        .store()
        .await;
    assert!(!detail(&send(&shop(&store), "POST", "/", "").await).contains("differs from"));
    assert_eq!(entries(&store).await[0].route, None);
}

#[tokio::test(start_paused = true)]
async fn a_route_lasts_as_long_as_its_record_and_then_goes_too() {
    let store = MemoryStore::new();
    let layer = IdempotencyLayer::new(store.clone(), Scope::global()).ttl(100 * SECOND);
    App::slow(layer, 800 * SECOND).send(payment()).await;
    sleep(99 * SECOND).await;
    assert_eq!(entries(&store).await[0].route.as_deref(), Some("POST /"));
    sleep(60 * SECOND).await;
    assert_eq!(store.used_bytes(), 0);
}

#[tokio::test(start_paused = true)]
async fn every_record_has_its_route_however_many_paths_there_are() {
    let store = MemoryStore::new();
    let app = App::charging(IdempotencyLayer::new(store.clone(), Scope::global()));
    let send = async |n: u32| {
        app.head(keyed(&n.to_string()).uri(format!("/{n}")).with(""))
            .await
    };
    for n in 0..10_005 {
        send(n).await;
    }
    let named = entries(&store)
        .await
        .into_iter()
        .filter_map(|entry| Some((entry.route?, entry.key)));
    let checked = named.inspect(|(route, key)| assert_eq!(*route, format!("POST /{}", key.key())));
    assert_eq!(checked.count(), 10_005);
}

#[tokio::test(start_paused = true)]
async fn a_resolved_key_replays_the_operators_answer_and_keeps_its_route() {
    let store = MemoryStore::new();
    let app = shop(&store);
    send(&app, "POST", "/slow", "")
        .await
        .assert_error(500, "outcome_unknown");
    let [seen] = entries(&store).await.try_into().unwrap();
    let answer = |body| {
        http::Response::builder()
            .status(201)
            .header("location", "/orders/7")
            .body(body)
            .unwrap()
    };
    assert!(resolve(&store, &seen, answer("charged")).await.unwrap());
    assert!(!resolve(&store, &seen, answer("too late")).await.unwrap());

    let replay = send(&app, "POST", "/slow", "").await;
    replay.assert_replay("charged");
    assert_eq!(
        (replay.status.as_u16(), &replay.headers["location"]),
        (201, &"/orders/7".parse().unwrap())
    );
    assert_eq!(
        entries(&store).await[0].route.as_deref(),
        Some("POST /slow")
    );
}

#[tokio::test(start_paused = true)]
async fn resolving_loses_to_an_owner_that_completes_first() {
    let store = FaultyStore::default();
    store.set(Operation::Renew, Fault::Fail);
    let app = App::slow(store.layer(), 60 * SECOND);
    let owner = app.begin(payment()).await;
    sleep(40 * SECOND).await;
    let [seen] = entries(&store.memory).await.try_into().unwrap();
    owner.await.unwrap();
    assert!(
        !resolve(&store.memory, &seen, http::Response::new("guess"))
            .await
            .unwrap()
    );
    app.send(payment()).await.assert_replay("charge 1");
}

#[tokio::test(start_paused = true)]
async fn a_resolved_grpc_status_follows_its_message() {
    for message in ["", "\0\0\0\0\0"] {
        let store = MemoryStore::new();
        let app = shop(&store);
        send(&app, "POST", "/slow", "").await;
        let answer = http::Response::builder()
            .header("grpc-status", "0")
            .body(message);
        resolve(&store, &entries(&store).await[0], answer.unwrap())
            .await
            .unwrap();
        let Answer {
            headers, trailers, ..
        } = send(&app, "POST", "/slow", "").await;
        assert_eq!(headers.contains_key("grpc-status"), message.is_empty());
        assert_eq!(
            trailers,
            (!message.is_empty()).then(|| fields(&[("grpc-status", "0")]))
        );
    }
}
