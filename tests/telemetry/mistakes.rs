//! What the log says about a set-up that is wrong.

use tower_idempotency::Scope;

use crate::{log::Log, support::*};

#[tokio::test]
async fn log_names_the_fix_for_a_misconfiguration_and_the_cause_of_a_503() {
    let (log, _guard) = Log::capture();
    App::charging(layer().scope(Scope::ip()))
        .send(payment())
        .await;
    log.assert_line_with(&["ERROR", "into_make_service_with_connect_info"]);

    let store = FaultyStore::default();
    store.cut_off();
    App::charging(store.layer()).send(payment()).await;
    log.assert_line_with(&["WARN", "could not claim", "secret-host is down"]);
}

#[tokio::test]
async fn mistakes_in_a_routes_set_up_are_logged_with_the_route_and_the_cure() {
    use axum::{Extension, Router, routing::post};
    use tower::ServiceExt;

    #[derive(Clone)]
    struct ApiError;

    let (log, _guard) = Log::capture();
    let router = Router::new()
        .route("/errors/{id}", post(async || Extension(ApiError)))
        .route("/empty", post(async || ()))
        .route("/large/{id}", post(async || "over the limit"))
        .route("/own/{id}", post(async || ()).layer(layer()))
        .route_layer(layer().max_response_body(5));
    for path in [
        "/errors/1",
        "/errors/2",
        "/empty",
        "/large/1",
        "/large/2",
        "/own/1",
    ] {
        Answer::read(
            router
                .clone()
                .oneshot(keyed(path).uri(path).with(""))
                .await
                .unwrap(),
        )
        .await;
    }
    log.assert_line_with(&["WARN", "POST /errors/{id}", "ApiError", "replay_extension"]);
    log.assert_line_with(&["WARN", "POST /large/{id}", "max_response_body"]);
    log.assert_line_with(&["ERROR", "POST /own/{id}", "`route`", "`exempt`"]);
    assert_eq!(log.text().matches("WARN").count(), 2);
}

#[tokio::test]
async fn another_hosts_request_logs_the_cure_and_its_cost() {
    let (log, _guard) = Log::capture();
    let app = App::charging(layer());
    for host in ["a.example", "b.example"] {
        app.send(keyed("k").header("host", host).with("")).await;
    }
    log.assert_line_with(&["WARN", "`namespace`", "makes live keys new", "ignore_host"]);
}

#[tokio::test]
async fn first_key_on_an_unsafe_method_that_is_not_covered_logs_a_warning() {
    let (log, _guard) = Log::capture();
    let app = App::charging(layer().methods([http::Method::POST]));
    app.send(keyed("k").method("GET").with("")).await;
    app.send(http::Request::delete("/").with("")).await;
    assert!(!log.text().contains("WARN"));
    for _ in 0..2 {
        app.send(keyed("k").method("DELETE").with("")).await;
    }
    log.assert_line_with(&["WARN", "DELETE", "IdempotencyLayer::methods"]);
    assert_eq!(log.text().matches("WARN").count(), 1);
}
