//! Streams that are large or long, or whose client leaves.

use std::{convert::Infallible, time::Duration};

use axum::{body::Body, extract::Request};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use tokio::time::sleep;
use tower::BoxError;
use tower_idempotency::{Idempotency, IdempotencyLayer, Steps};

use crate::support::*;

const EVENT: [u8; 275] = [b'e'; 275];
const MINUTE: Duration = Duration::from_secs(60);

/// An app that sends `count` events, and a count of those that it has produced.
fn events(layer: IdempotencyLayer, count: usize, pause: Duration) -> (App, Starts) {
    let produced = Starts::default();
    let counter = produced.clone();
    let app = App::new(layer, move |_, _| {
        let counter = counter.clone();
        let events = stream::iter(0..count).then(move |_| {
            let counter = counter.clone();
            async move {
                sleep(pause).await;
                counter.start();
                Ok::<_, Infallible>(Bytes::from_static(&EVENT))
            }
        });
        std::future::ready(Body::from_stream(events))
    });
    (app, produced)
}

fn idempotency(request: &Request) -> Idempotency {
    request.extensions().get().cloned().unwrap()
}

#[tokio::test(start_paused = true)]
async fn long_completion_whose_client_left_runs_to_its_end_and_replays_whole() {
    let (app, produced) = events(layer(), 8000, SECOND / 100);
    app.head(payment()).await.frame().await.unwrap().unwrap();
    sleep(2 * MINUTE).await;
    assert_eq!(produced.count(), 8000);
    let retry = app.send(payment()).await;
    assert!(retry.is_replay() && retry.body == EVENT.repeat(8000));
}

#[tokio::test(start_paused = true)]
async fn stream_past_the_limit_keeps_its_clients_pace_and_ends_without_it() {
    let (app, produced) = events(layer().max_response_body(1000), 8000, SECOND / 100);
    let unread = app.head(payment()).await;
    sleep(2 * MINUTE).await;
    assert!(produced.count() < 500, "{}", produced.count());
    drop(unread);
    sleep(2 * MINUTE).await;
    assert_eq!(produced.count(), 8000);
    app.send(payment())
        .await
        .assert_error(500, "response_not_stored");
}

#[tokio::test(start_paused = true)]
async fn responses_share_one_budget_until_their_clients_have_read_them() {
    // Each takes 275 kB to record, and as much again while its client reads nothing.
    let (app, _) = events(layer().max_recorded_bytes(2 << 20), 1000, SECOND / 100);
    let request = |key: usize| keyed(&key.to_string()).with("");
    let mut unread = Vec::new();
    for key in 0..10 {
        unread.push(app.head(request(key)).await);
        sleep(MINUTE / 2).await;
    }
    for first in unread {
        assert_eq!(Answer::read(first).await.body.len(), 275_000);
    }
    let mut stored = 0;
    for key in 0..10 {
        let retry = app.send(request(key)).await;
        stored += usize::from(retry.is_replay());
        assert!(retry.is_replay() || retry.headers["idempotency-error"] == "response_not_stored");
    }
    assert!((1..=3).contains(&stored), "{stored}");
    app.send(request(10)).await;
    assert!(app.send(request(10)).await.is_replay());
}

#[tokio::test(start_paused = true)]
async fn max_run_time_does_not_end_a_stream_that_is_being_read() {
    let (app, _) = events(layer(), 50, MINUTE);
    let first = app.begin(payment()).await;
    sleep(40 * MINUTE).await;
    app.send(payment())
        .await
        .assert_error(409, "request_in_progress");
    assert_eq!(first.await.unwrap().body, EVENT.repeat(50));
    assert!(app.send(payment()).await.is_replay());
}

#[tokio::test(start_paused = true)]
async fn max_run_time_ends_a_stream_whose_client_has_left_or_reads_nothing() {
    for has_left in [true, false] {
        let (app, produced) = events(layer(), usize::MAX, MINUTE - SECOND);
        let _unread = Some(app.head(payment()).await).filter(|_| !has_left);
        sleep(60 * MINUTE).await;
        assert_eq!(produced.count(), 15);
        app.send(payment())
            .await
            .assert_error(500, "outcome_unknown");
    }
}

#[tokio::test(start_paused = true)]
async fn handler_learns_that_its_client_left_before_or_after_the_head() {
    for leaves_after in [SECOND, 20 * SECOND] {
        let app = App::new(layer(), async |_, request| {
            let idempotency = idempotency(&request);
            assert!(!idempotency.has_client_left());
            let thinking = tokio::time::timeout(10 * SECOND, idempotency.client_left());
            if thinking.await.is_ok() {
                return Body::from("stopped before the head");
            }
            Body::from_stream(stream::once(async move {
                idempotency.client_left().await;
                assert!(idempotency.has_client_left());
                Ok::<_, Infallible>("stopped in the stream")
            }))
        });
        let first = app.begin(payment()).await;
        sleep(leaves_after).await;
        first.abort();
        settle_down().await;
        let place = if leaves_after == SECOND {
            "before the head"
        } else {
            "in the stream"
        };
        app.send(payment())
            .await
            .assert_replay(&format!("stopped {place}"));
    }
}

#[tokio::test(start_paused = true)]
async fn stream_that_failed_before_it_did_anything_can_free_its_key() {
    let app = App::new(layer(), async |start, request| {
        let idempotency = idempotency(&request);
        Body::from_stream(stream::once(async move {
            sleep(SECOND).await;
            if start < 3 {
                idempotency.release_key();
            }
            [Err("broke"), Ok("error: busy"), Ok("done")][start - 1]
        }))
    });
    assert!(app.head(payment()).await.collect().await.is_err());
    app.send(payment()).await.assert_fresh("error: busy");
    app.send(payment()).await.assert_fresh("done");
    app.send(payment()).await.assert_replay("done");
}

#[tokio::test(start_paused = true)]
async fn stream_past_the_limit_keeps_its_steps_and_suspends_if_it_fails() {
    let bills = Starts::default();
    let counter = bills.clone();
    let app = App::new(
        layer().resumable().max_response_body(1000),
        move |start, mut request| {
            let (steps, counter): (Steps, _) =
                (request.extensions_mut().remove().unwrap(), counter.clone());
            let events = stream::repeat(Bytes::from_static(&EVENT)).take(100).map(Ok);
            let bill = stream::once(async move {
                steps
                    .run("bill", async |_| Ok::<_, BoxError>(counter.start()))
                    .await?;
                if start == 1 {
                    Err(BoxError::from("broke"))
                } else {
                    Ok(Bytes::new())
                }
            });
            std::future::ready(Body::from_stream(events.chain(bill)))
        },
    );
    assert!(app.head(payment()).await.collect().await.is_err());
    assert_eq!(app.send(payment()).await.body, EVENT.repeat(100));
    assert_eq!((app.starts(), bills.count()), (2, 1));
}
