//! The memory and the time that request bodies may take.

use std::time::Duration;

use axum::{body::Body, extract::Request};
use futures_util::FutureExt;
use tokio::{
    task::JoinHandle,
    time::{Instant, sleep},
};

use crate::support::*;

const KIB: usize = 1 << 10;

fn text(bytes: usize) -> &'static str {
    "x".repeat(bytes).leak()
}

async fn begin_upload(app: &App, key: usize, sent: &'static str) -> (Producer, JoinHandle<Answer>) {
    let (upload, body) = Producer::with_body();
    upload.send(sent);
    (upload, app.begin(keyed(&key.to_string()).with(body)).await)
}

#[tokio::test(start_paused = true)]
async fn body_that_stalls_is_dropped_and_claims_nothing() {
    let store = FaultyStore::default();
    let started = Instant::now();
    let (_upload, answer) = begin_upload(&App::charging(store.layer()), 0, "pa").await;
    let problem = answer
        .await
        .unwrap()
        .assert_error(400, "request_unreadable");
    assert!(problem["detail"].as_str().unwrap().contains("stalled"));
    assert_eq!((started.elapsed(), store.calls()), (30 * SECOND, vec![]));
}

#[tokio::test(start_paused = true)]
async fn slow_body_is_read_until_its_total_time_is_up() {
    for (chunks, status) in [(15, 201), (25, 400)] {
        let app = App::charging(layer().body_stall_timeout(SECOND));
        let (upload, answer) = begin_upload(&app, 0, "p").await;
        for _ in 0..chunks {
            sleep(Duration::from_millis(900)).await;
            if !answer.is_finished() {
                upload.send("p");
            }
        }
        drop(upload);
        assert_eq!(answer.await.unwrap().status, status);
    }
}

#[tokio::test(start_paused = true)]
async fn default_budget_holds_three_quarters_of_512_mib_of_large_bodies() {
    let (app, large, mut uploads) = (App::charging(layer()), text(2048 * KIB - 1), Vec::new());
    for key in 0..300 {
        uploads.push(begin_upload(&app, key, large).await);
    }
    let held = uploads.iter().filter(|(_, answer)| !answer.is_finished());
    assert_eq!(held.count(), 192);
    let (_, refused) = uploads.pop().unwrap();
    refused.await.unwrap().assert_error(503, "overloaded");
    app.send(keyed("small").with(text(60 * KIB)))
        .await
        .assert_fresh("charge 1");
}

#[tokio::test(start_paused = true)]
async fn smallest_bodies_get_through_a_full_budget_and_the_rest_once_it_is_given_back() {
    let shared = layer()
        .max_request_body(64 * KIB)
        .max_buffered_bytes(128 * KIB);
    let (app, other_route) = (
        App::charging(shared.clone()),
        App::charging(shared.require_key(true)),
    );
    let uploads = [
        begin_upload(&app, 0, text(64 * KIB)).await,
        begin_upload(&app, 1, text(64 * KIB)).await,
    ];
    let medium = || keyed("medium").with(text(5 * KIB));
    other_route
        .send(medium())
        .await
        .assert_error(503, "overloaded");
    other_route.send(payment()).await.assert_fresh("charge 1");
    uploads[0].1.abort();
    settle_down().await;
    other_route.send(medium()).await.assert_fresh("charge 2");
}

#[tokio::test(start_paused = true)]
async fn body_counts_until_its_handler_has_ended() {
    let layer = layer()
        .max_request_body(64 * KIB)
        .max_buffered_bytes(128 * KIB);
    let app = App::new(layer, async |start, request: Request| {
        drop(request);
        sleep(SECOND).await;
        charge(start)
    });
    let request = |key| keyed(key).with(text(60 * KIB));
    let running = [app.begin(request("a")).await, app.begin(request("b")).await];
    app.send(request("c")).await.assert_error(503, "overloaded");
    futures_util::future::join_all(running).await;
    app.send(request("c")).await.assert_fresh("charge 3");
}

#[tokio::test]
async fn route_that_allows_a_larger_body_than_the_budget_still_takes_one() {
    let app = App::charging(layer().max_buffered_bytes(KIB));
    app.send(keyed("k").with(text(2048 * KIB)))
        .await
        .assert_fresh("charge 1");
}

/// The runtime's only blocking thread is kept busy, so a request that needs it cannot finish.
#[test]
fn large_form_is_fingerprinted_off_the_runtimes_threads_and_as_a_small_one_is() {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime
        .enable_time()
        .max_blocking_threads(1)
        .build()
        .unwrap();
    runtime.block_on(async {
        let app = App::charging(layer());
        let form = |body: String| {
            let request = keyed("k").header("content-type", "application/x-www-form-urlencoded");
            request.with(Body::from(body))
        };
        let (unblock, blocked) = std::sync::mpsc::channel::<()>();
        tokio::task::spawn_blocking(move || blocked.recv());
        let mut large = Box::pin(app.send(form(format!("b=2{}a=1", "&".repeat(100 * KIB)))));
        assert!(large.as_mut().now_or_never().is_none());
        app.send(form("a=1&b=2".into()))
            .await
            .assert_fresh("charge 1");
        drop(unblock);
        large.await.assert_replay("charge 1");
    });
}
