//! What every refusal carries, however it is rendered.

use axum::{Router, response::Response, routing::post};
use tower::ServiceExt;
use tower_idempotency::{ErrorCode, Idempotency, Rejection, StepError, Steps};

use crate::support::*;

#[track_caller]
fn assert_marked(response: &Response, code: ErrorCode) {
    assert_eq!(response.headers()["idempotency-error"], code.as_str());
    assert_eq!(
        response.extensions().get::<Rejection>().unwrap().code(),
        code
    );
}

fn teapot(_: &Rejection) -> http::Response<&'static str> {
    let response = http::Response::builder().status(418);
    response
        .header("idempotency-error", "wrong")
        .body("no")
        .unwrap()
}

#[tokio::test]
async fn a_custom_rendering_keeps_the_code_and_the_rejection() {
    let app = App::charging(layer().require_key(true).on_rejection(teapot));
    let first = app.head(payment()).await;
    assert!(!first.headers().contains_key("idempotency-error"));
    assert!(first.extensions().get::<Rejection>().is_none());

    for (request, code) in [
        (keyed("k").with("other"), ErrorCode::KeyReused),
        (keyed("\"").with(""), ErrorCode::KeyInvalid),
        (http::Request::post("/").with(""), ErrorCode::KeyMissing),
    ] {
        let response = app.head(request).await;
        assert_eq!(response.status(), 418);
        assert_marked(&response, code);
    }
}

#[tokio::test]
async fn the_rejections_of_extractors_and_steps_carry_them_too() {
    let nameless = async |steps: Steps| steps.run("", async |_| Ok::<_, StepError>(())).await;
    for (route, code) in [
        (post(async |_: Idempotency| ()), ErrorCode::KeyMissing),
        (post(async |_: Steps| ()), ErrorCode::Misconfigured),
        (
            post(nameless).layer(layer().resumable().on_rejection(teapot)),
            ErrorCode::Misconfigured,
        ),
    ] {
        let response = Router::new().route("/", route).oneshot(payment()).await;
        assert_marked(&response.unwrap(), code);
    }
}

#[test]
fn a_code_is_its_text_with_serde() {
    let json = serde_json::to_string(&ErrorCode::ResponseNotStored).unwrap();
    assert_eq!(json, r#""response_not_stored""#);
    let read = |json: &str| serde_json::from_reader::<_, ErrorCode>(json.as_bytes());
    assert_eq!(read(&json).unwrap(), ErrorCode::ResponseNotStored);
    assert!(
        read(r#""teapot""#)
            .unwrap_err()
            .to_string()
            .contains("teapot")
    );
}
