//! What a route can say about its replays.

use axum::{
    Extension, Json,
    body::Body,
    extract::Request,
    middleware::map_response,
    response::{IntoResponse, Response},
};
use http::StatusCode;
use http_body::Frame;
use serde::{Deserialize, Serialize};
use tower_idempotency::{IdempotencyLayer, MemoryStore, ReplayAs, Scope};

use crate::support::*;

const SECRET: &str = "sk_live_4242";

#[tokio::test]
async fn release_if_adds_to_the_default_rule() {
    let layer = layer().release_if(|response| response.status.is_server_error());
    for (status, starts) in [(201, 1), (402, 1), (429, 2), (503, 2)] {
        let app = App::new(layer.clone(), move |_, _| async move {
            StatusCode::from_u16(status).unwrap()
        });
        for _ in 0..2 {
            app.send(keyed(&status.to_string()).with("")).await;
        }
        assert_eq!(app.starts(), starts, "{status}");
    }
}

#[tokio::test]
async fn only_the_stand_in_is_stored_whatever_the_responses_size() {
    let bodies: [fn() -> Body; _] = [
        || SECRET.into(),
        || SECRET.repeat(1000).into(),
        || chunked((0..1000).map(|_| Frame::data(SECRET.into()))),
    ];
    for body in bodies {
        let store = MemoryStore::new();
        let layer = IdempotencyLayer::new(store.clone(), Scope::global()).max_response_body(100);
        let app = App::new(layer, move |_, _| async move {
            let later = ReplayAs::new(StatusCode::CREATED, Json([7]));
            (later, [("secret", SECRET)], body())
        });
        let first = app.send(payment()).await;
        assert_eq!(
            first.body,
            axum::body::to_bytes(body(), usize::MAX).await.unwrap()
        );
        let retry = app.send(payment()).await;
        retry.assert_replay("[7]");
        assert_eq!((retry.status, app.starts()), (StatusCode::CREATED, 1));
        assert_eq!(retry.headers["content-type"], "application/json");
        let stored = entries(&store)
            .await
            .remove(0)
            .record
            .response()
            .unwrap()
            .clone();
        assert!(!stored.escape_ascii().to_string().contains(SECRET));
    }
}

#[tokio::test]
async fn outer_layer_stores_the_stand_in_of_a_response_that_is_passed_on() {
    let inner = App::new(layer(), async |_, _| {
        (ReplayAs::from(http::Response::new("later")), SECRET)
    });
    let outer = App::new(layer(), move |_, _| {
        let inner = inner.clone();
        async move { inner.head(payment()).await }
    });
    outer.send(payment()).await.assert_fresh(SECRET);
    outer.send(payment()).await.assert_replay("later");
}

#[tokio::test]
async fn stand_in_that_cannot_be_stored_does_not_let_the_response_in() {
    let stand_ins: [fn() -> Body; _] = [|| chunked([]), || "too large".repeat(9).into()];
    for stand_in in stand_ins {
        let app = App::new(layer().max_response_body(20), move |_, _| async move {
            (ReplayAs::new(StatusCode::OK, stand_in()), SECRET)
        });
        app.send(payment()).await.assert_fresh(SECRET);
        app.send(payment())
            .await
            .assert_error(500, "response_not_stored");
    }
}

#[tokio::test(start_paused = true)]
async fn on_replay_can_wait_refuse_or_change_and_a_route_adds_to_the_layers() {
    let layer = layer()
        .route("/", |it| {
            it.on_replay(async |retry, replay| {
                replay.map(|body| format!("{} {body:?}", retry.method).into())
            })
        })
        .on_replay(async |retry, replay| {
            tokio::time::sleep(SECOND).await;
            match (retry.extensions.get::<u8>(), retry.headers.get("token")) {
                (Some(7), Some(_)) => replay,
                _ => Response::builder().status(403).body("no".into()).unwrap(),
            }
        });
    let app = App::new(layer, async |_, _| {
        let frames = [
            Frame::data("ok".into()),
            Frame::trailers(fields(&[("t", "1")])),
        ];
        ([("content-length", "2")], chunked(frames))
    });
    app.send(payment()).await.assert_fresh("ok");
    let refused = app.send(payment()).await;
    refused.assert_fresh("no");
    assert!(refused.status == 403 && refused.trailers.is_none());

    let changed = app
        .send(keyed("k").header("token", "t").extension(7_u8).with("pay"))
        .await;
    changed.assert_replay("POST b\"ok\"");
    assert!(
        changed.trailers.is_some()
            && changed
                .headers
                .get("content-length")
                .is_none_or(|it| it == "10")
    );
    assert_eq!(app.starts(), 1);
}

#[derive(Clone, Serialize, Deserialize)]
struct ApiError(u16, String);

fn rendering_errors(layer: IdempotencyLayer) -> App {
    let mut app = App::new(layer, async |_, _: Request| {
        (
            StatusCode::INTERNAL_SERVER_ERROR,
            Extension(ApiError(402, "declined".into())),
        )
    });
    app.router = app.router.layer(map_response(async |response: Response| {
        match response.extensions().get().cloned() {
            Some(ApiError(status, text)) => (
                StatusCode::from_u16(status).unwrap(),
                response.headers().clone(),
                text,
            )
                .into_response(),
            None => response,
        }
    }));
    app
}

#[tokio::test]
async fn kept_extension_is_rendered_for_the_replay_too() {
    let layer = layer();
    let app = rendering_errors(layer.clone().replay_extension::<ApiError>("error"));
    app.send(payment()).await.assert_fresh("declined");
    let retry = app.send(payment()).await;
    retry.assert_replay("declined");
    assert_eq!((retry.status.as_u16(), app.starts()), (402, 1));

    let changed_type = rendering_errors(layer.replay_extension::<bool>("error"));
    changed_type
        .send(payment())
        .await
        .assert_error(500, "response_not_stored");
}

#[tokio::test]
async fn rate_limit_headers_are_not_stored() {
    const HEADERS: &[(&str, &str)] = &[
        ("ratelimit", "1"),
        ("ratelimit-policy", "1"),
        ("x-ratelimit-remaining", "1"),
        ("x-rate-limit-reset", "1"),
        ("x-rate", "kept"),
    ];
    let app = App::new(layer(), async |_, _| fields(HEADERS));
    let (first, retry) = (app.send(payment()).await, app.send(payment()).await);
    for (name, value) in HEADERS {
        assert!(first.headers.contains_key(*name));
        assert_eq!(
            retry.headers.contains_key(*name),
            *value == "kept",
            "{name}"
        );
    }
}

#[tokio::test]
async fn check_that_rebuilds_the_replay_does_not_skip_the_next() {
    let refuse = async |_, _| Response::builder().status(403).body("no".into()).unwrap();
    let layer = layer().on_replay(async |_, replay| Response::new(replay.into_body()));
    let app = App::charging(layer.route("/", |it| it.on_replay(refuse)));
    app.send(payment()).await;
    assert_eq!(app.send(payment()).await.status, 403);
}
