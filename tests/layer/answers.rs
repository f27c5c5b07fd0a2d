//! Who runs, who is replayed and who is refused.

use std::time::Duration;

use axum::extract::Request;
use http::{HeaderName, Method, Response, StatusCode};
use tokio::time::sleep;
use tower::{Layer, ServiceExt, service_fn};
use tower_idempotency::ReleaseKey;

use crate::support::*;

#[tokio::test]
async fn retry_replays_the_first_response() {
    let app = App::charging(layer());
    app.send(payment()).await.assert_fresh("charge 1");
    let replay = app.send(payment()).await;
    replay.assert_replay("charge 1");
    assert_eq!((replay.status, app.starts()), (StatusCode::CREATED, 1));
}

#[tokio::test(start_paused = true)]
async fn key_with_any_other_request_is_refused_while_running_and_after() {
    let app = App::slow(layer(), SECOND);
    let others = || {
        [
            keyed("k").with("pay more"),
            keyed("k").method("PUT").with("pay"),
            keyed("k").uri("/other").with("pay"),
            keyed("k").uri("/?dry-run").with("pay"),
            keyed("k").header("content-type", "text/csv").with("pay"),
        ]
    };
    let first = app.begin(payment()).await;
    for other in others() {
        app.send(other).await.assert_error(422, "key_reused");
    }
    first.await.unwrap();
    for other in others() {
        app.send(other).await.assert_error(422, "key_reused");
    }
    assert_eq!(app.starts(), 1);
}

#[tokio::test(start_paused = true)]
async fn key_is_new_one_ttl_after_completion_however_often_it_replayed() {
    let app = App::slow(layer().ttl(10 * SECOND), 8 * SECOND);
    app.send(payment()).await;
    for _ in 0..3 {
        sleep(3 * SECOND).await;
        app.send(payment()).await.assert_replay("charge 1");
    }
    sleep(SECOND).await;
    app.send(keyed("k").with("new"))
        .await
        .assert_fresh("charge 2");
}

#[tokio::test]
async fn request_without_a_key_passes_through_unless_one_is_required() {
    let unkeyed = || Request::post("/").with("pay");
    let app = App::charging(layer());
    app.send(unkeyed()).await.assert_fresh("charge 1");
    app.send(unkeyed()).await.assert_fresh("charge 2");

    let app = App::charging(layer().require_key(true));
    app.send(unkeyed()).await.assert_error(400, "key_missing");
    app.send(Request::get("/").with(""))
        .await
        .assert_fresh("charge 1");
}

#[tokio::test]
async fn only_the_chosen_methods_are_protected() {
    for (layer, protected) in [
        (layer(), &["POST", "PUT", "PATCH", "DELETE"][..]),
        (layer().methods([Method::DELETE]), &["DELETE"]),
    ] {
        for method in ["GET", "POST", "PUT", "PATCH", "DELETE"] {
            let app = App::charging(layer.clone());
            app.send(keyed(method).method(method).with("")).await;
            app.send(keyed(method).method(method).with("")).await;
            assert_eq!(app.starts() == 1, protected.contains(&method), "{method}");
        }
    }
}

#[tokio::test]
async fn malformed_keys_are_refused_with_their_cause() {
    let app = App::charging(layer());
    for (request, cause) in [
        (keyed(""), "empty"),
        (keyed(&"k".repeat(256)), "longer"),
        (keyed("clé"), "printable"),
        (keyed("\"open"), "quote"),
        (keyed("a").header("idempotency-key", "b"), "twice"),
    ] {
        let problem = app
            .send(request.with(""))
            .await
            .assert_error(400, "key_invalid");
        assert!(
            problem["detail"].as_str().unwrap().contains(cause),
            "{problem}"
        );
    }
    assert_eq!(app.starts(), 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn two_hundred_duplicates_at_once_start_one_handler() {
    let (open, gate) = tokio::sync::watch::channel(false);
    let app = App::new(layer(), move |start, _| {
        let mut gate = gate.clone();
        async move {
            gate.wait_for(|open| *open).await.unwrap();
            charge(start)
        }
    });
    let mut clients = tokio::task::JoinSet::new();
    for _ in 0..200 {
        let app = app.clone();
        clients.spawn(async move { app.send(payment()).await });
    }
    for _ in 0..199 {
        let answer = clients.join_next().await.unwrap().unwrap();
        answer.assert_error(409, "request_in_progress");
        assert_eq!(answer.headers["retry-after"], "1");
    }
    open.send(true).unwrap();
    clients
        .join_next()
        .await
        .unwrap()
        .unwrap()
        .assert_fresh("charge 1");
    assert_eq!(app.starts(), 1);
}

#[tokio::test]
async fn every_status_is_stored_but_401_and_429() {
    for status in [200, 303, 400, 401, 402, 403, 404, 409, 422, 429, 500, 503] {
        let status = StatusCode::from_u16(status).unwrap();
        let app = App::new(layer(), move |_, _| async move { status });
        app.send(payment()).await;
        let retry = app.send(payment()).await;
        let released = status == 401 || status == 429;
        assert_eq!((retry.status, retry.is_replay()), (status, !released));
        assert_eq!(app.starts(), 1 + usize::from(released), "{status}");
    }
}

#[tokio::test]
async fn release_key_frees_the_key_whatever_store_if_says() {
    let app = App::new(layer().store_if(|_| true), async |start, _| {
        ((start == 1).then_some(ReleaseKey), format!("run {start}"))
    });
    app.send(keyed("k").with("typo"))
        .await
        .assert_fresh("run 1");
    app.send(payment()).await.assert_fresh("run 2");
    app.send(payment()).await.assert_replay("run 2");
}

#[tokio::test]
async fn store_if_replaces_the_default_rule() {
    let app = App::new(
        layer().store_if(|head| head.status == 429),
        async |start, _| [StatusCode::OK, StatusCode::TOO_MANY_REQUESTS][start - 1],
    );
    for _ in 0..3 {
        app.send(payment()).await;
    }
    assert_eq!(app.starts(), 2);
}

#[tokio::test(start_paused = true)]
async fn panic_reaches_the_first_caller_and_is_never_run_again() {
    let app = App::new(layer(), async |_, _| -> () { panic!("boom") });
    let panic = app.begin(payment()).await.await.unwrap_err().into_panic();
    assert_eq!(panic.downcast_ref(), Some(&"boom"));
    app.send(payment())
        .await
        .assert_error(500, "handler_failed");
    assert_eq!(app.starts(), 1);
}

#[tokio::test]
async fn panic_in_call_itself_is_recorded_too() {
    type Never = std::future::Ready<Result<Response<String>, String>>;
    let service = layer().layer(service_fn(|_| -> Never { panic!("boom") }));
    let first = tokio::spawn(service.clone().oneshot(payment()));
    assert!(first.await.unwrap_err().is_panic());
    let retry = Answer::read(service.oneshot(payment()).await.unwrap()).await;
    retry.assert_error(500, "handler_failed");
}

#[tokio::test]
async fn inner_error_reaches_the_first_caller_and_counts_as_a_500() {
    for (layer, runs) in [
        (layer(), 1),
        (layer().store_if(|head| head.status != 500), 2),
    ] {
        let starts = Starts::default();
        let counter = starts.clone();
        let service = layer.layer(service_fn(move |_| {
            std::future::ready(Err::<Response<String>, _>(counter.start()))
        }));
        assert_eq!(service.clone().oneshot(payment()).await.unwrap_err(), 1);
        if let Ok(retry) = service.oneshot(payment()).await {
            Answer::read(retry)
                .await
                .assert_error(500, "handler_failed");
        }
        assert_eq!(starts.count(), runs);
    }
}

#[tokio::test(start_paused = true)]
async fn header_names_and_retry_after_can_be_changed() {
    let layer = layer()
        .header(HeaderName::from_static("x-key"))
        .replayed_header(HeaderName::from_static("idempotent-replayed"))
        .retry_after(Duration::from_millis(2500));
    let app = App::slow(layer, SECOND);
    let request = || Request::post("/").header("x-key", "k").with("");
    let first = app.begin(request()).await;
    assert_eq!(app.send(request()).await.headers["retry-after"], "3");
    first.await.unwrap();
    let replay = app.send(request()).await;
    assert_eq!(replay.headers["idempotent-replayed"], "true");
    assert!(!replay.is_replay());
    app.send(payment()).await.assert_fresh("charge 2");
}

#[tokio::test(start_paused = true)]
async fn on_rejection_renders_errors_and_keeps_retry_after() {
    let layer = layer().on_rejection(|rejection| {
        let response = Response::builder().status(StatusCode::IM_A_TEAPOT);
        response.body(rejection.code().as_str()).unwrap()
    });
    let app = App::slow(layer, SECOND);
    app.begin(payment()).await;
    let busy = app.send(payment()).await;
    busy.assert_fresh("request_in_progress");
    assert_eq!(busy.status, 418);
    assert_eq!(busy.headers["retry-after"], "1");
}

#[test]
#[should_panic = "`IdempotencyLayer::ttl` must be greater than zero"]
fn zero_ttl_is_refused_at_set_up() {
    let _ = layer().ttl(Duration::ZERO);
}

#[test]
#[should_panic = "`IdempotencyLayer::lock_timeout` must be greater than zero"]
fn zero_lock_timeout_is_refused_at_set_up() {
    let _ = layer().lock_timeout(Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn endless_durations_and_limits_work() {
    let layer = (layer().ttl(Duration::MAX).lock_timeout(Duration::MAX))
        .max_run_time(Duration::MAX)
        .store_timeout(Duration::MAX)
        .wait_for(Duration::MAX)
        .retry_after(Duration::MAX)
        .max_request_body(usize::MAX)
        .max_response_body(usize::MAX)
        .max_in_flight(usize::MAX);
    let app = App::slow(layer, SECOND);
    app.begin(payment()).await;
    app.send(payment()).await.assert_replay("charge 1");
}
