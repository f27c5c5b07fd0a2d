use std::future::ready;

use axum::body::Body;
use http::{HeaderMap, Method};
use http_body::Body as _;
use http_body_util::BodyExt;
use tower_idempotency::client::ErrorKind;

use crate::script::{Script, Step, Then, delivery, layer, payment, request, streamed, text};

fn trailers() -> HeaderMap {
    HeaderMap::from_iter([("x-checksum".parse().unwrap(), 7.into())])
}

fn with_trailers(body: Body) -> Body {
    Body::new(body.with_trailers(ready(Some(Ok(trailers())))))
}

#[tokio::test(start_paused = true)]
async fn a_streamed_request_is_sent_whole_on_every_attempt() {
    let script = Script::new([Step::Fail]);
    let upload = request(Method::POST, streamed(&["ab", "", "cd"], Then::End));

    let outcome = script.send(layer().max_request_body(4), upload).await;

    assert_eq!(outcome.unwrap().status(), 201);
    let bodies = script.requests().into_iter().map(|sent| sent.into_body());
    assert_eq!(Vec::from_iter(bodies), ["abcd", "abcd"]);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_cannot_be_sent_twice_is_not_sent_at_all() {
    use ErrorKind::{RequestTooLarge, RequestUnreadable, TimedOut};

    let cases = [
        (Body::from("abcde"), RequestTooLarge),
        (streamed(&["abc", "de"], Then::Stall), RequestTooLarge),
        (streamed(&["ab"], Then::Break), RequestUnreadable),
        (with_trailers("ab".into()), RequestUnreadable),
        (streamed(&["ab"], Then::Stall), TimedOut),
    ];
    for (body, kind) in cases {
        let script = Script::new([]);
        let upload = request(Method::POST, body);

        let outcome = script.send(layer().max_request_body(4), upload).await;

        let error = outcome.unwrap_err();
        assert_eq!((error.kind(), error.attempts()), (kind, 0));
        assert!(script.requests().is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn a_response_that_breaks_off_or_stalls_is_retried() {
    let replay = || Step::status(201).header("idempotency-replayed", "true");
    let script = Script::new([
        Step::status(201).body(streamed(&["pa"], Then::Break)),
        replay().body(streamed(&["pa"], Then::Stall)),
        replay().body(streamed(&["pa", "id"], Then::End)),
    ]);

    let response = script.pay().await.unwrap();

    assert_eq!(delivery(&response).attempts(), 3);
    assert_eq!(response.body().size_hint().exact(), Some(4));
    assert_eq!(text(response).await, "paid");
}

#[tokio::test]
async fn a_response_arrives_whole_with_its_trailers_wherever_the_limit_falls() {
    for limit in 0..=7 {
        let body = with_trailers(streamed(&["ab", "cd", "ef"], Then::End));
        let script = Script::new([Step::status(201).body(body)]);

        let outcome = script.send(layer().max_response_body(limit), payment());

        let body = outcome.await.unwrap().into_body().collect().await.unwrap();
        assert_eq!(body.trailers(), Some(&trailers()), "limit {limit}");
        assert_eq!(body.to_bytes(), "abcdef", "limit {limit}");
    }
}

#[tokio::test]
async fn a_break_beyond_the_limit_reaches_the_caller_as_an_error() {
    let script = Script::new([Step::status(201).body(streamed(&["abc"], Then::Break))]);

    let outcome = script.send(layer().max_response_body(2), payment()).await;

    assert!(outcome.unwrap().into_body().collect().await.is_err());
    assert_eq!(script.requests().len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_may_never_end_is_handed_over_at_once() {
    let cases = [
        (layer(), Method::POST, "text/event-stream"),
        (layer(), Method::POST, "application/x-ndjson; charset=utf-8"),
        (layer(), Method::POST, "application/jsonl"),
        (layer(), Method::GET, "application/x-ndjson"),
        (layer().max_response_body(0), Method::POST, "text/plain"),
    ];
    for (layer, method, media_type) in cases {
        let feed = Step::status(200)
            .header("content-type", media_type)
            .body(streamed(&["first"], Then::Stall));

        let outcome = Script::new([feed]).send(layer, request(method, ())).await;

        let frame = outcome.unwrap().frame().await.unwrap().unwrap();
        assert_eq!(frame.into_data().unwrap(), "first");
    }
}
