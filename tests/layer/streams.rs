//! Streamed responses, and what waits for the record.

use std::sync::Arc;

use axum::{body::Body, response::Response};
use bytes::Bytes;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tower_idempotency::IdempotencyLayer;

use crate::support::*;

/// An app whose one response has this head, and a body that the test produces.
fn streaming(layer: IdempotencyLayer, head: http::response::Builder) -> (App, Producer) {
    let (producer, body) = Producer::with_body();
    let response = Arc::new(Mutex::new(head.body(body).ok()));
    let app = App::new(layer, move |_, _| {
        std::future::ready(response.lock().take().unwrap())
    });
    (app, producer)
}

async fn next_chunk(body: &mut Body) -> Bytes {
    body.frame().await.unwrap().unwrap().into_data().unwrap()
}

#[tokio::test(start_paused = true)]
async fn stream_is_delivered_as_produced_and_then_replayed() {
    let (app, producer) = streaming(layer(), Response::builder());
    let mut body = app.head(payment()).await.into_body();
    for chunk in ["one ", "two"] {
        producer.send(chunk);
        assert_eq!(next_chunk(&mut body).await, chunk);
        sleep(60 * SECOND).await;
        app.send(payment())
            .await
            .assert_error(409, "request_in_progress");
    }
    drop(producer);
    assert!(body.frame().await.is_none());
    app.send(payment()).await.assert_replay("one two");
}

#[tokio::test(start_paused = true)]
async fn stream_is_recorded_after_its_client_hangs_up() {
    let (app, producer) = streaming(layer(), Response::builder());
    producer.send("one ");
    let mut body = app.head(payment()).await.into_body();
    assert_eq!(next_chunk(&mut body).await, "one ");
    drop(body);
    settle_down().await;
    producer.send("two");
    drop(producer);
    settle_down().await;
    app.send(payment()).await.assert_replay("one two");
    assert_eq!(app.starts(), 1);
}

#[tokio::test(start_paused = true)]
async fn stream_is_recorded_while_its_client_reads_nothing() {
    let (app, producer) = streaming(layer(), Response::builder());
    let unread = app.head(payment()).await;
    (0..1000).for_each(|_| producer.send("ab"));
    drop(producer);
    settle_down().await;
    app.send(payment()).await.assert_replay(&"ab".repeat(1000));
    Answer::read(unread).await.assert_fresh(&"ab".repeat(1000));
}

#[tokio::test(start_paused = true)]
async fn whatever_says_the_response_is_whole_waits_for_the_record() {
    let store = FaultyStore::default();
    store.set(Operation::Complete, Fault::Delay(2 * SECOND));
    let sized = |length| Response::builder().header("content-length", length);

    let (app, producer) = streaming(store.layer().namespace("sized"), sized(4));
    let mut body = app.head(payment()).await.into_body();
    let started = Instant::now();
    producer.send("ab");
    assert_eq!(
        (next_chunk(&mut body).await, started.elapsed().as_secs()),
        ("ab".into(), 0)
    );
    producer.send("cd");
    drop(producer);
    assert_eq!(next_chunk(&mut body).await, "cd");
    app.send(payment()).await.assert_replay("abcd");

    let (app, producer) = streaming(store.layer().namespace("unsized"), Response::builder());
    let response = app.head(payment()).await;
    drop(producer);
    Answer::read(response).await;
    app.send(payment()).await.assert_replay("");

    for (name, head) in [
        ("empty", sized(0)),
        ("204", Response::builder().status(204)),
    ] {
        let (app, producer) = streaming(store.layer().namespace(name), head);
        tokio::join!(app.head(payment()), async {
            sleep(SECOND / 2).await;
            drop(producer);
        });
        app.send(payment()).await.assert_replay("");
    }
}

#[tokio::test(start_paused = true)]
async fn stream_that_breaks_off_fails_for_its_client_and_is_never_run_again() {
    let cases: [(_, fn(Producer)); _] = [
        (Response::builder(), Producer::fail),
        (Response::builder().header("content-length", 9), drop),
    ];
    for (head, break_off) in cases {
        let (app, producer) = streaming(layer(), head.status(202));
        let mut body = app.head(payment()).await.into_body();
        producer.send("one");
        break_off(producer);
        assert_eq!(next_chunk(&mut body).await, "one");
        assert!(body.frame().await.unwrap().is_err());
        let problem = app
            .send(payment())
            .await
            .assert_error(500, "response_not_stored");
        assert_eq!(problem["original_status"], 202);
    }
}

#[tokio::test(start_paused = true)]
async fn panic_in_a_body_reaches_its_reader_and_is_never_run_again() {
    async fn chunk() -> Result<Bytes, String> {
        sleep(SECOND).await;
        panic!("boom")
    }
    let app = App::new(layer(), async |_, _| {
        Body::from_stream(futures_util::stream::once(chunk()))
    });
    assert!(app.begin(payment()).await.await.unwrap_err().is_panic());
    app.send(payment())
        .await
        .assert_error(500, "response_not_stored");
    assert_eq!(app.starts(), 1);
}

#[tokio::test(start_paused = true)]
async fn unread_stream_past_max_run_time_is_cut_and_its_outcome_unknown() {
    let (app, _producer) = streaming(layer().max_run_time(5 * SECOND), Response::builder());
    let mut body = app.head(payment()).await.into_body();
    tokio::time::sleep(6 * SECOND).await;
    assert!(body.frame().await.unwrap().is_err());
    app.send(payment())
        .await
        .assert_error(500, "outcome_unknown");
}

#[tokio::test]
async fn endless_stream_that_is_always_ready_ends_at_a_limit() {
    for (chunk, code) in [("x", "response_not_stored"), ("", "outcome_unknown")] {
        let run_time = if chunk.is_empty() {
            SECOND / 20
        } else {
            60 * SECOND
        };
        let layer = layer().max_response_body(1000).max_run_time(run_time);
        let app = App::new(layer.wait_for(60 * SECOND), move |_, _| async move {
            let frame = move || Ok::<_, String>(Frame::data(Bytes::from(chunk)));
            Body::new(StreamBody::new(futures_util::stream::repeat_with(frame)))
        });
        let _unread = app.head(payment()).await;
        app.send(payment()).await.assert_error(500, code);
    }
}

#[tokio::test(start_paused = true)]
async fn drain_waits_for_a_stream() {
    let layer = layer();
    let (app, producer) = streaming(layer.clone(), Response::builder());
    drop(app.head(payment()).await);
    assert!(timeout(60 * SECOND, layer.drain()).await.is_err());
    drop(producer);
    timeout(SECOND, layer.drain()).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn body_left_open_after_its_declared_length_counts_as_whole() {
    let (app, producer) = streaming(layer(), Response::builder().header("content-length", 2));
    producer.send("ok");
    let started = Instant::now();
    app.send(payment()).await.assert_fresh("ok");
    assert_eq!(started.elapsed(), SECOND);
    app.send(payment()).await.assert_replay("ok");
}

#[tokio::test(start_paused = true)]
async fn announced_trailers_are_waited_for() {
    let head = Response::builder()
        .header("content-length", 2)
        .header("trailer", "sum");
    let (app, producer) = streaming(layer(), head);
    producer.send("ok");
    let first = app.begin(payment()).await;
    sleep(60 * SECOND).await;
    assert!(!first.is_finished());
}
