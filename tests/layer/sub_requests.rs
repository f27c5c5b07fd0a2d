//! What a handler's own requests share with the request that it is serving, and what they must not.

use axum::{
    Router,
    body::Body,
    extract::Request,
    middleware::{Next, from_fn},
    response::IntoResponse,
    routing::post,
};
use http::StatusCode;
use tower::ServiceExt;
use tower_idempotency::{
    Idempotency, IdempotencyLayer, KeySource, OnAbandoned, ReleaseKey, StepError, Steps,
};

use crate::support::*;

async fn call(router: &Router, request: Request) -> Answer {
    Answer::read(router.clone().oneshot(request).await.unwrap()).await
}

fn copy_of(request: &Request, path: &str, body: &'static str) -> Request {
    let mut own = Request::post(path)
        .header("content-type", "application/json")
        .with(body);
    *own.extensions_mut() = request.extensions().clone();
    own
}

fn saying_nothing_ran(layer: &IdempotencyLayer) -> [App; 3] {
    [
        App::new(layer.clone(), async |_, _| StatusCode::UNAUTHORIZED),
        App::new(layer.clone(), async |_, _| StatusCode::TOO_MANY_REQUESTS),
        App::new(layer.clone(), async |_, _| {
            (StatusCode::CONFLICT, ReleaseKey, ())
        }),
    ]
}

#[tokio::test]
async fn sub_request_without_a_key_does_not_free_the_outer_key() {
    let forwards: [fn(Request) -> Request; _] = [
        |_| Request::post("/").with(""),
        |_| Request::get("/").with(""),
        |request| copy_of(&request, "/", "item"),
        |request| request.map(|_| Body::from("item")),
        |mut request| {
            *request.uri_mut() = "/elsewhere".parse().unwrap();
            request
        },
        |request| {
            let (head, body) = request.into_parts();
            std::mem::forget(body);
            Request::from_parts(head, Body::empty())
        },
    ];
    for (index, forward) in forwards.into_iter().enumerate() {
        let layer = layer();
        for (key, inner) in ["a", "b", "c"].into_iter().zip(saying_nothing_ran(&layer)) {
            let outer = App::new(layer.clone(), move |_, request| {
                let (inner, own) = (inner.clone(), forward(request));
                async move { inner.head(own).await }
            });
            let first = outer.send(keyed(key).with("pay")).await;
            let retry = outer.send(keyed(key).with("pay")).await;
            assert!(first.status.is_client_error() && retry.status == first.status);
            assert_eq!(outer.starts(), 1, "{index} {key}");
        }
    }
}

#[tokio::test]
async fn request_that_passes_two_clones_keeps_its_keys_and_can_release() {
    for between in ["nothing", "rebuilds the body", "clones the head"] {
        let layer = layer();
        let handler = async |idempotency: Idempotency| (ReleaseKey, idempotency.key().to_owned());
        let middleware = from_fn(move |request: Request, next: Next| async move {
            let (mut head, mut body) = request.into_parts();
            if between != "nothing" {
                body = axum::body::to_bytes(body, 100).await.unwrap().into();
            }
            if between == "clones the head" {
                head = head.clone();
            }
            next.run(Request::from_parts(head, body)).await
        });
        let inner = Router::new().route("/pay", post(handler).layer(layer.clone()));
        let router = Router::new()
            .nest("/accounts/{id}", inner)
            .layer(middleware)
            .layer(layer);
        for _ in 0..2 {
            let request = keyed("k").uri("/accounts/1/pay?x").with("pay");
            call(&router, request).await.assert_fresh("k");
        }
    }
}

#[tokio::test]
async fn items_with_copied_extensions_get_neither_the_outer_downstream_key_nor_its_steps() {
    let layer = layer().resumable();
    let items = App::new(layer.clone(), async |_, request: Request| {
        let extensions = request.extensions();
        let has = (
            extensions.get::<Idempotency>().is_some(),
            extensions.get::<Steps>().is_some(),
        );
        format!("{has:?}")
    });
    let batch = App::new(layer, move |_, request| {
        let unkeyed = copy_of(&request, "/", "item");
        let mut own_key = copy_of(&request, "/", "item");
        own_key.headers_mut().insert("idempotency-key", 7.into());
        let items = items.clone();
        async move {
            items.send(unkeyed).await.assert_fresh("(false, false)");
            items.send(own_key).await.assert_fresh("(true, true)");
            "checked"
        }
    });
    batch.send(payment()).await.assert_fresh("checked");
}

#[tokio::test]
async fn key_in_a_sub_requests_body_counts_whatever_the_outer_path_ends_with() {
    const ITEM: &str = r#"{"id":"item"}"#;
    let forwards: [fn(Request) -> Request; _] = [
        |request| copy_of(&request, "/items", ITEM),
        |mut request| {
            *request.uri_mut() = "/items".parse().unwrap();
            request
        },
    ];
    for forward in forwards {
        let layer = layer().or_key_from(KeySource::json_pointer("/id"));
        let items = App::charging(layer.clone());
        let inner = items.clone();
        let batches = App::new(layer, move |_, request| {
            let (inner, own) = (inner.clone(), forward(request));
            async move { inner.head(own).await }
        });
        for key in ["batch 1", "batch 2"] {
            let batch = keyed(key)
                .uri("/batch/items")
                .header("content-type", "application/json");
            assert_eq!(batches.send(batch.with(ITEM)).await.body, "charge 1");
        }
        assert_eq!((batches.starts(), items.starts()), (2, 1));
    }
}

/// An outer route whose sub-request's key is busy for ten seconds, and how often its step has run.
async fn behind_a_busy_key(outer: IdempotencyLayer) -> (App, Starts) {
    let (inner, effects) = (App::slow(layer(), 10 * SECOND), Starts::default());
    inner.begin(keyed("inner").with("")).await;
    let counter = effects.clone();
    let outer = App::new(outer, move |_, mut request: Request| {
        let (inner, counter) = (inner.clone(), counter.clone());
        async move {
            if let Some(steps) = request.extensions_mut().remove::<Steps>() {
                let effect = steps.run("effect", async |_| Ok::<_, StepError>(counter.start()));
                effect.await.unwrap();
            }
            inner.head(keyed("inner").with("")).await.into_response()
        }
    });
    (outer, effects)
}

#[tokio::test(start_paused = true)]
async fn inner_409_is_retried_where_the_outer_handler_may_run_again() {
    for (outer, steps) in [
        (layer().resumable(), 1),
        (layer().on_abandoned(OnAbandoned::Rerun), 0),
    ] {
        let (outer, effects) = behind_a_busy_key(outer).await;
        (outer.send(payment()).await).assert_error(409, "request_in_progress");
        tokio::time::sleep(11 * SECOND).await;
        assert_eq!(outer.send(payment()).await.body, "charge 1");
        outer.send(payment()).await.assert_replay("charge 1");
        assert_eq!((outer.starts(), effects.count()), (2, steps));
    }
}

#[tokio::test(start_paused = true)]
async fn inner_409_is_an_unknown_outcome_where_it_may_not() {
    let (outer, _) = behind_a_busy_key(layer()).await;
    for _ in 0..2 {
        (outer.send(payment()).await).assert_error(500, "outcome_unknown");
        tokio::time::sleep(11 * SECOND).await;
    }
    assert_eq!(outer.starts(), 1);
}

/// A `/batch` that sends its `path` header to `api` with its own extensions, and the key `item`.
fn batches(layer: IdempotencyLayer, api: Router) -> Router {
    let batch = async move |request: Request| {
        let mut own = copy_of(&request, request.headers()["path"].to_str().unwrap(), "");
        own.headers_mut().insert("item-id", "item".parse().unwrap());
        api.oneshot(own).await
    };
    Router::new()
        .route("/batch", post(batch))
        .route_layer(layer)
}

fn counting(starts: &Starts) -> Router {
    let starts = starts.clone();
    Router::new().route("/pay", post(async move || starts.start().to_string()))
}

#[tokio::test]
async fn item_with_copied_extensions_gets_its_own_routes_options_and_path() {
    let by_item = |it: IdempotencyLayer| it.header("item-id".parse().unwrap());
    for is_batch_keyed in [false, true] {
        let (layer, starts) = (
            layer().route("/a/pay", by_item).route("/b/pay", by_item),
            Starts::default(),
        );
        let inner = counting(&starts).route_layer(layer.clone());
        let router = batches(
            layer,
            Router::new().nest("/a", inner.clone()).nest("/b", inner),
        );
        for (key, path, status) in [
            ("1", "/a/pay", 200),
            ("2", "/a/pay", 200),
            ("3", "/b/pay", 422),
        ] {
            let batch = if is_batch_keyed {
                keyed(key)
            } else {
                Request::post("/")
            };
            let answer = call(&router, batch.uri("/batch").header("path", path).with("")).await;
            assert_eq!(
                (answer.status.as_u16(), starts.count()),
                (status, 1),
                "{key}"
            );
        }
    }
}

#[tokio::test]
async fn item_whose_path_is_hidden_by_copied_extensions_is_refused() {
    let (layer, starts) = (
        layer().header("item-id".parse().unwrap()),
        Starts::default(),
    );
    let api = Router::new().nest(
        "/accounts/{id}",
        counting(&starts).route_layer(layer.clone()),
    );
    let batch = Request::post("/batch")
        .header("path", "/accounts/1/pay")
        .with("");
    call(&batches(layer, api), batch)
        .await
        .assert_error(500, "misconfigured");
    assert_eq!(starts.count(), 0);
}

#[tokio::test]
async fn own_request_that_is_sent_on_to_a_nested_route_cannot_free_the_key() {
    for (prefix, rest, path) in [("/orders", "/", "/orders"), ("/v2", "/pay", "/v2/pay")] {
        let (layer, starts) = (layer(), Starts::default());
        let busy = async |idempotency: Idempotency| {
            idempotency.release_key();
            StatusCode::TOO_MANY_REQUESTS
        };
        let api = Router::new().nest(
            prefix,
            Router::new()
                .route(rest, post(busy))
                .route_layer(layer.clone()),
        );
        let counter = starts.clone();
        let pay = async move |mut request: Request| {
            counter.start();
            *request.uri_mut() = path.parse().unwrap();
            api.oneshot(request).await
        };
        let router = Router::new().route("/pay", post(pay)).route_layer(layer);
        for _ in 0..2 {
            assert_eq!(
                call(&router, keyed("k").uri("/pay").with("")).await.status,
                429
            );
        }
        assert_eq!(starts.count(), 1, "{path}");
    }
}
