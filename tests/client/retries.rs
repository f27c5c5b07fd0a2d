use std::{error::Error, time::Duration};

use tokio::time::Instant;
use tower::{ServiceBuilder, ServiceExt};
use tower_idempotency::{ErrorCode, client::ErrorKind};

use crate::script::{Script, Step, delivery, layer, payment, request, text};

#[tokio::test(start_paused = true)]
async fn failures_that_may_pass_are_retried() {
    let steps = [
        Step::Fail,
        Step::Hang,
        Step::status(409).header("retry-after", "1"),
        Step::problem(ErrorCode::RequestInProgress),
        Step::status(409),
        Step::status(400).header("stripe-should-retry", "true"),
        Step::status(423).header("idempotency-error", "request_in_progress"),
        Step::status(503).header("idempotency-error", "a_future_code"),
        Step::status(429),
        Step::status(408),
        Step::problem(ErrorCode::RequestUnreadable),
        Step::status(500),
        Step::status(502).header("idempotency-replayed", "false"),
        Step::problem(ErrorCode::StoreUnavailable),
        Step::problem(ErrorCode::Overloaded),
        Step::problem(ErrorCode::OutcomeUnknown).body("not JSON"),
        Step::problem(ErrorCode::OutcomeUnknown).body(r#"{"code":"a_future_code"}"#),
        Step::problem(ErrorCode::OutcomeUnknown).header("content-type", "application/json"),
    ];
    for (case, step) in steps.into_iter().enumerate() {
        let response = Script::new([step]).pay().await.unwrap();

        assert_eq!(response.status(), 201, "case {case}");
        assert_eq!(delivery(&response).attempts(), 2);
        assert!(!delivery(&response).gave_up());
    }
}

#[tokio::test(start_paused = true)]
async fn other_statuses_are_final() {
    for status in [200, 204, 303, 400, 401, 402, 404, 413, 422] {
        let response = Script::new([Step::status(status)]).pay().await.unwrap();

        assert_eq!(response.status(), status);
        let delivery = delivery(&response);
        assert!(!delivery.is_replay() && !delivery.gave_up());
    }
}

#[tokio::test(start_paused = true)]
async fn a_header_outranks_the_status() {
    let steps = [
        Step::status(500).header("stripe-should-retry", "false"),
        Step::status(409).header("stripe-should-retry", "False"),
        Step::status(409).header("idempotent-replayed", "true"),
        Step::status(409).header("idempotency-error", "key_reused"),
        Step::status(503)
            .header("idempotency-error", "outcome_unknown")
            .header("stripe-should-retry", "true"),
    ];
    for (case, step) in steps.into_iter().enumerate() {
        let response = Script::new([step]).pay().await.unwrap();

        let delivery = delivery(&response);
        assert!(
            delivery.attempts() == 1 && !delivery.gave_up(),
            "case {case}"
        );
        let named = response.headers().get("idempotency-error");
        let code = delivery.error_code().map(ErrorCode::as_str);
        assert_eq!(code, named.map(|it| it.to_str().unwrap()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_conflict_is_final_for_a_request_with_no_key() {
    let get = request(http::Method::GET, "");
    let outcome = Script::new([Step::status(409)]).send(layer(), get).await;
    assert_eq!(outcome.unwrap().status(), 409);
}

#[tokio::test(start_paused = true)]
async fn an_error_that_prints_its_cause_has_no_source() {
    let script = Script::new([Step::Hang]);
    let error = script
        .send(layer().max_attempts(1), payment())
        .await
        .unwrap_err();
    assert!(error.source().is_none() && error.to_string().contains("attempt_timeout"));
}

#[tokio::test(start_paused = true)]
async fn a_replay_is_final_whatever_its_status() {
    for status in [409, 429, 500, 503] {
        let replay = Step::status(status)
            .header("retry-after", "1")
            .header("idempotency-replayed", "true");

        let response = Script::new([replay]).pay().await.unwrap();

        assert_eq!(response.status(), status);
        assert!(delivery(&response).is_replay() && !delivery(&response).gave_up());
    }
}

#[tokio::test(start_paused = true)]
async fn final_codes_are_not_retried_and_their_bodies_arrive_whole() {
    use ErrorCode::{HandlerFailed, KeyReused, OutcomeUnknown, ResponseNotStored};

    for code in [OutcomeUnknown, HandlerFailed, ResponseNotStored, KeyReused] {
        let media_type = "Application/Problem+JSON; charset=utf-8";
        let script = Script::new([Step::problem(code).header("content-type", media_type)]);

        let outcome = script.send(layer().max_response_body(0), payment()).await;

        let response = outcome.unwrap();
        assert_eq!(delivery(&response).error_code(), Some(code));
        assert!(!delivery(&response).gave_up());
        let expected = format!(r#"{{"title":"No","code":"{code}"}}"#);
        assert_eq!(text(response).await, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn the_last_response_is_returned_when_the_attempts_run_out() {
    let script = Script::new(["a", "b", "c"].map(|body| Step::status(503).body(body)));

    let outcome = script.send(layer().max_attempts(3), payment()).await;

    let response = outcome.unwrap();
    assert!(delivery(&response).gave_up());
    assert_eq!(delivery(&response).attempts(), 3);
    assert_eq!(text(response).await, "c");
}

#[tokio::test(start_paused = true)]
async fn the_total_timeout_cuts_an_attempt_short() {
    let script = Script::new([Step::Hang, Step::Hang]);
    let layer = layer().total_timeout(Duration::from_secs(45));
    let started = Instant::now();

    let error = script.send(layer, payment()).await.unwrap_err();

    assert_eq!(started.elapsed(), Duration::from_secs(45));
    assert_eq!((error.kind(), error.attempts()), (ErrorKind::TimedOut, 2));
    assert!(error.key().is_some());
    assert!(
        error.to_string().contains("total_timeout of 45s"),
        "{error}"
    );
}

#[tokio::test(start_paused = true)]
async fn every_attempt_waits_for_an_inner_service_with_backpressure() {
    let script = Script::new([Step::Hang, Step::Fail, Step::status(503)]);
    let client = ServiceBuilder::new()
        .layer(layer())
        .concurrency_limit(1)
        .service(script.clone());

    let calls = (0..5).map(|_| tokio::spawn(client.clone().oneshot(payment())));

    for outcome in futures_util::future::join_all(calls).await {
        assert_eq!(outcome.unwrap().unwrap().status(), 201);
    }
    assert_eq!(script.requests().len(), 8);
    assert!(script.pauses()[0] >= Duration::from_secs(30));
}

#[test]
#[should_panic = "max_attempts must be at least 1"]
fn zero_attempts_are_refused_at_set_up() {
    let _ = layer().max_attempts(0);
}
