//! What the caller hears after an attempt that may have done the work.

use http::Method;
use tower_idempotency::{ErrorCode, client::ErrorKind};

use crate::script::{Script, Step, delivery, layer, payment, request};

fn replay(status: u16) -> Step {
    Step::status(status).header("idempotency-replayed", "true")
}

const MAY_HAVE_ARRIVED: [fn() -> Step; 6] = [
    || Step::Fail,
    || Step::Hang,
    || Step::status(408),
    || Step::status(504),
    || Step::problem(ErrorCode::RequestInProgress),
    || Step::problem(ErrorCode::StoreUnavailable),
];

#[tokio::test(start_paused = true)]
async fn a_cut_upload_after_a_lost_response_ends_in_the_replay() {
    let cut = Step::problem(ErrorCode::RequestUnreadable);
    let script = Script::new([Step::Fail, cut, Step::status(408), replay(201)]);

    let response = script.pay().await.unwrap();

    assert!(response.status() == 201 && delivery(&response).is_replay());
}

#[tokio::test(start_paused = true)]
async fn a_refusal_that_is_not_the_handlers_leaves_the_outcome_unknown() {
    for first in MAY_HAVE_ARRIVED {
        for status in [301, 400, 401, 403, 404, 413] {
            let script = Script::new([first(), Step::status(status), Step::status(status)]);

            let error = script.pay().await.unwrap_err();

            assert_eq!(error.kind(), ErrorKind::OutcomeUnknown);
            assert_eq!(error.status().unwrap(), status);
            assert_eq!(error.key().map(Into::into), script.keys()[0]);
            assert_eq!(error.attempts(), 3);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn the_layers_own_refusal_does_so_at_once() {
    for code in [ErrorCode::KeyReused, ErrorCode::CallerUnknown] {
        let script = Script::new([Step::Fail, Step::problem(code)]);

        let error = script.pay().await.unwrap_err();

        let (key, status) = (error.key().unwrap(), code.status());
        assert_eq!(
            error.to_string(),
            format!(
                "the request with key {key} may have taken effect, \
                 although its last attempt got {status} ({code})"
            )
        );
    }
}

#[tokio::test(start_paused = true)]
async fn the_handlers_own_refusal_is_confirmed_by_its_replay() {
    let declined = Step::status(402).header("stripe-should-retry", "false");
    let script = Script::new([Step::Fail, declined, replay(402)]);

    let response = script.pay().await.unwrap();

    assert!(response.status() == 402 && delivery(&response).is_replay());
}

#[tokio::test(start_paused = true)]
async fn a_last_attempt_that_would_pass_for_a_failure_is_an_error() {
    let cut = Step::problem(ErrorCode::RequestUnreadable);
    for last in [cut, Step::status(404), Step::status(408), Step::status(429)] {
        let script = Script::new([Step::Fail, last]);

        let outcome = script.send(layer().max_attempts(2), payment()).await;

        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::OutcomeUnknown);
    }
    for last in [
        Step::problem(ErrorCode::RequestInProgress),
        Step::status(503),
    ] {
        let script = Script::new([Step::Fail, last]);

        let outcome = script.send(layer().max_attempts(2), payment()).await;

        assert!(delivery(&outcome.unwrap()).gave_up());
    }
}

#[tokio::test(start_paused = true)]
async fn a_refusal_stands_if_no_attempt_can_have_done_any_work() {
    let refused = [ErrorCode::Overloaded, ErrorCode::RequestUnreadable].map(Step::problem);
    for first in refused.into_iter().chain([Step::status(429)]) {
        let response = Script::new([first, Step::status(404)]).pay().await;

        assert_eq!(response.unwrap().status(), 404);
    }
    let script = Script::new([Step::Fail, Step::status(404)]);
    let response = script.send(layer(), request(Method::GET, "")).await;
    assert_eq!(response.unwrap().status(), 404);
}

#[tokio::test(start_paused = true)]
async fn a_delete_is_retried_under_a_key() {
    let script = Script::new([Step::Fail]);

    let response = script.send(layer(), request(Method::DELETE, "")).await;

    let key = delivery(&response.unwrap()).key().unwrap().clone();
    assert_eq!(script.keys(), vec![Some(key.into()); 2]);
}
