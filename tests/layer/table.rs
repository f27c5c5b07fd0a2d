//! One layer with a table of routes.

use std::convert::Infallible;

use axum::{Router, body::Body, extract::Request, response::Response, routing::post};
use http::HeaderName;
use tower::{Layer, ServiceExt, service_fn};
use tower_idempotency::{
    FingerprintRules, IdempotencyLayer, MemoryStore, RequestBody, Scope, StepError, Steps,
};

use crate::support::*;

async fn call(router: &Router, request: Request) -> Answer {
    Answer::read(router.clone().oneshot(request).await.unwrap()).await
}

fn routes(patterns: &[&str]) -> Router {
    let starts = Starts::default();
    let count = move || std::future::ready(starts.start().to_string());
    (patterns.iter()).fold(Router::new(), |router, it| {
        router.route(it, post(count.clone()))
    })
}

fn strict(layer: IdempotencyLayer) -> IdempotencyLayer {
    layer.require_key(true)
}

async fn needs_key(router: &Router, path: &str) -> bool {
    call(router, Request::post(path).with("")).await.status == 400
}

#[tokio::test(start_paused = true)]
async fn route_starts_from_the_layers_options_wherever_they_stand() {
    let (ttl, replayed) = (100 * SECOND, HeaderName::from_static("again"));
    let layer = layer()
        .route("/long", |it| it.ttl(ttl))
        .ttl(SECOND)
        .replayed_header(replayed);
    let router = routes(&["/long", "/short"]).route_layer(layer);
    let send = async |path| call(&router, keyed(path).uri(path).with("")).await;
    send("/long").await;
    send("/short").await;
    tokio::time::sleep(2 * SECOND).await;
    assert_eq!(send("/long").await.headers["again"], "true");
    send("/short").await.assert_fresh("3");
}

#[tokio::test]
async fn exempt_route_passes_through_with_any_key_and_no_user() {
    let layer = IdempotencyLayer::new(MemoryStore::new(), Scope::user(|_| None));
    let router = routes(&["/login", "/pay"]).route_layer(strict(layer.exempt("/login")));
    for (key, start) in [("k", "1"), ("k", "2"), ("\"malformed", "3")] {
        call(&router, keyed(key).uri("/login").with(""))
            .await
            .assert_fresh(start);
    }
    assert!(!needs_key(&router, "/login").await);
    (call(&router, keyed("k").uri("/pay").with("")).await).assert_error(400, "caller_unknown");
}

#[tokio::test]
async fn exempt_route_can_have_a_layer_of_its_own() {
    let own = routes(&["/own"]).route_layer(layer().namespace("own"));
    let router = own.route_layer(layer().exempt("/own"));
    call(&router, keyed("k").uri("/own").with(""))
        .await
        .assert_fresh("1");
    call(&router, keyed("k").uri("/own").with(""))
        .await
        .assert_replay("1");
}

#[tokio::test]
async fn in_axum_the_matched_routes_whole_pattern_decides() {
    let layer = layer()
        .route("/v1/users/{name}", strict)
        .route("/v1/files/{*path}", strict);
    let api = || {
        routes(&[
            "/users/{id}",
            "/users/import",
            "/files/{*rest}",
            "/files/new",
        ])
    };
    for router in [
        Router::new().nest("/v1", api()).route_layer(layer.clone()),
        Router::new().nest("/v1", api().route_layer(layer.clone())),
        Router::new().nest_service("/v1", api().layer(layer)),
    ] {
        for (path, is_strict) in [
            ("/v1/users/7", true),
            ("/v1/users/import", false),
            ("/v1/files/a/b", true),
            ("/v1/files/new", false),
        ] {
            assert_eq!(needs_key(&router, path).await, is_strict, "{path}");
        }
    }
}

#[tokio::test]
async fn elsewhere_the_path_decides() {
    async fn answer(_: Request<RequestBody<Body>>) -> Result<Response, Infallible> {
        Ok(Response::new(Body::empty()))
    }

    let layer = (layer().route("/users/{id}", strict).exempt("/users/me"))
        .route("/files/{*rest}", strict)
        .route("/pay", strict);
    let service = layer.layer(service_fn(answer));
    for (path, status) in [
        ("/users/7?x", 400),
        ("/users/me", 200),
        ("/users/7/posts", 200),
        ("/files/a/b", 400),
        ("/pay", 400),
        ("/pay/", 200),
    ] {
        let response = service.clone().oneshot(Request::post(path).with("")).await;
        assert_eq!(response.unwrap().status(), status, "{path}");
    }
}

#[test]
fn malformed_or_repeated_pattern_panics_at_set_up() {
    for (pattern, cause) in [
        ("pay", "must start"),
        ("/users/:id", "must write a parameter"),
        ("/users/{id", "malformed"),
        ("/{*rest}/more", "malformed"),
        ("/pay", "twice"),
        ("/orders/{other}", "twice"),
    ] {
        let add = || {
            drop(
                layer()
                    .exempt("/pay")
                    .route("/orders/{id}", strict)
                    .exempt(pattern),
            )
        };
        let message: Box<String> = std::panic::catch_unwind(add)
            .unwrap_err()
            .downcast()
            .unwrap();
        assert!(
            message.contains(cause) && message.contains(pattern),
            "{message}"
        );
    }
}

#[tokio::test]
async fn route_can_be_resumable_or_be_another_clone() {
    let charges = Starts::default();
    let counter = charges.clone();
    let checkout = async move |steps: Steps| {
        steps
            .run("charge", async |_| Ok::<_, StepError>(counter.start()))
            .await
            .unwrap();
        http::StatusCode::BAD_GATEWAY
    };
    let base = layer();
    let clone = strict(base.clone());
    let layer = base
        .route("/checkout", IdempotencyLayer::resumable)
        .route("/pay", |_| clone);
    let router = routes(&["/pay"])
        .route("/checkout", post(checkout))
        .route_layer(layer);
    for _ in 0..2 {
        let answer = call(&router, keyed("k").uri("/checkout").with("")).await;
        assert!(answer.status == 502 && !answer.is_replay());
    }
    assert_eq!(charges.count(), 1);
    assert!(needs_key(&router, "/pay").await);
}

#[tokio::test]
async fn handler_may_call_another_route_of_the_table_with_its_extensions() {
    let layer = layer()
        .route("/batch", IdempotencyLayer::resumable)
        .route("/pay", |it| it.namespace("pay"));
    let pay = async |request: Request| request.extensions().get::<Steps>().is_some().to_string();
    let inner = Router::new()
        .route("/pay", post(pay))
        .route_layer(layer.clone());
    let batch = async move |request: Request| {
        // In the route's own namespace, the same key is another one.
        let mut own = keyed("other").uri("/pay").with("");
        *own.extensions_mut() = request.extensions().clone();
        inner.oneshot(own).await
    };
    let router = Router::new()
        .route("/batch", post(batch))
        .route_layer(layer);
    call(&router, keyed("k").uri("/batch").with(""))
        .await
        .assert_fresh("false");
}

#[tokio::test]
async fn second_fingerprint_keeps_the_headers_of_the_first() {
    let versioned = FingerprintRules::new().header(HeaderName::from_static("api-version"));
    let lax = || FingerprintRules::new().ignore_body();
    let base = layer().fingerprint(versioned);
    for (key, layer) in [
        ("a", base.clone().fingerprint(lax())),
        ("b", base.route("/", |it| it.fingerprint(lax()))),
    ] {
        let app = App::charging(layer);
        let request = |version, body| keyed(key).header("api-version", version).with(body);
        app.send(request(1, "a")).await.assert_fresh("charge 1");
        app.send(request(1, "b")).await.assert_replay("charge 1");
        app.send(request(2, "a"))
            .await
            .assert_error(422, "key_reused");
    }
}
