//! Whether a retry is the same request: its method, its host, and what its response varies by.

use axum::{Router, extract::Request, routing::post};
use http::{Method, StatusCode};
use tower::ServiceExt;
use tower_idempotency::{FingerprintRules, IdempotencyLayer, MemoryStore, OnAbandoned, Scope};

use crate::support::*;

fn with_headers(headers: &[(&'static str, &'static str)]) -> Request {
    let mut request = payment();
    request.headers_mut().extend(fields(headers));
    request
}

fn at(host: &'static str) -> Request {
    with_headers(&[("host", host)])
}

#[tokio::test]
async fn delete_with_a_key_runs_once() {
    let app = App::charging(layer());
    let delete = || keyed("k").method("DELETE").with("");
    app.send(delete()).await.assert_fresh("charge 1");
    app.send(delete()).await.assert_replay("charge 1");
}

#[tokio::test]
async fn delete_needs_a_key_only_if_methods_names_it() {
    for strict in [layer().require_key(true), layer().resumable()] {
        let delete = || Request::delete("/").with("");
        let app = App::charging(strict.clone());
        app.send(delete()).await.assert_fresh("charge 1");
        let app = App::charging(strict.methods([Method::DELETE]));
        app.send(delete()).await.assert_error(400, "key_missing");
    }
}

#[tokio::test]
async fn only_another_host_name_is_refused() {
    let app = App::charging(layer());
    app.send(at("a.example")).await.assert_fresh("charge 1");
    let no_other_name = [
        "A.Example.:8443",
        "10.0.0.1:80",
        "[::1]:80",
        "[::1]",
        "LOCALHOST.",
        "",
    ];
    for retry in no_other_name.map(at).into_iter().chain([payment()]) {
        app.send(retry).await.assert_replay("charge 1");
    }
    let over_http2 = keyed("k").uri("https://b.example/").with("pay");
    for other in [at("b.example"), at("a.example.org"), over_http2] {
        let problem = app.send(other).await.assert_error(422, "key_reused");
        assert!(problem["detail"].as_str().unwrap().contains("host"));
    }

    let app = App::charging(layer());
    app.send(at("10.0.0.1")).await.assert_fresh("charge 1");
    app.send(at("a.example")).await.assert_replay("charge 1");
}

#[tokio::test]
async fn ignore_host_matches_records_from_with_and_without_it() {
    let layer = layer();
    let lenient = App::charging(
        layer
            .clone()
            .fingerprint(FingerprintRules::new().ignore_host()),
    );
    App::charging(layer).send(at("a.example")).await;
    lenient
        .send(at("b.example"))
        .await
        .assert_replay("charge 1");
}

#[tokio::test]
async fn another_host_does_not_resume_even_after_an_attempt_with_no_name() {
    let app = App::new(layer().resumable(), async |_, _| StatusCode::BAD_GATEWAY);
    for host in ["a.example", "10.0.0.1"] {
        assert_eq!(app.send(at(host)).await.status, 502);
        app.send(at("b.example"))
            .await
            .assert_error(422, "key_reused");
    }
    assert_eq!(app.starts(), 2);
}

fn answering(layer: IdempotencyLayer, headers: &'static [(&'static str, &'static str)]) -> App {
    App::new(layer, move |start, _| async move {
        (fields(headers), charge(start))
    })
}

#[tokio::test]
async fn retry_that_differs_in_a_header_that_the_response_varies_by_is_refused() {
    let store = MemoryStore::new();
    let layer = IdempotencyLayer::new(store.clone(), Scope::global());
    let app = answering(layer, &[("vary", "Origin, Accept"), ("vary", "x-view")]);
    let first = [
        ("accept", "application/json, a/b;q=0.5"),
        ("x-view", "wide"),
    ];
    app.send(with_headers(&first))
        .await
        .assert_fresh("charge 1");
    let respelled = [
        ("x-view", "wide"),
        ("accept", "application/json"),
        ("accept", "a/b; q=0.5"),
    ];
    for same in [&first[..], &respelled] {
        app.send(with_headers(same)).await.assert_replay("charge 1");
    }
    let moved = [("accept", "application/json"), ("x-view", "a/b;q=0.5,wide")];
    for other in [
        &[("accept", "text/csv"), first[1]][..],
        &first[..1],
        &moved,
        &[],
    ] {
        app.send(with_headers(other))
            .await
            .assert_error(422, "key_reused");
    }
    let stored = entries(&store).await[0]
        .record
        .response()
        .unwrap()
        .escape_ascii()
        .to_string();
    assert!(
        !stored.contains("wide") && !stored.contains("json"),
        "{stored}"
    );
}

#[tokio::test]
async fn credentials_cors_headers_and_a_star_do_not_count() {
    let vary = &[(
        "vary",
        "*, Authorization, cookie, origin, access-control-request-headers, accept-encoding",
    )];
    let app = answering(layer(), vary);
    app.send(payment()).await.assert_fresh("charge 1");
    for name in vary[0].1.split(", ").skip(1) {
        (app.send(with_headers(&[(name, "x")])).await).assert_replay("charge 1");
    }
}

#[tokio::test]
async fn an_encoding_counts_only_if_the_retry_cannot_read_it() {
    for (used, accepted) in [
        (&[("content-encoding", "gzip")], "accept-encoding"),
        (&[("grpc-encoding", "gzip")], "grpc-accept-encoding"),
    ] {
        let app = answering(layer(), used);
        let accepting = |value| with_headers(&[(accepted, value)]);
        app.send(accepting("gzip, br"))
            .await
            .assert_fresh("charge 1");
        for readable in ["GZIP", "zstd,gzip;q=0.1", "*"] {
            app.send(accepting(readable))
                .await
                .assert_replay("charge 1");
        }
        let unreadable = ["br", "identity", "gzip; q=0.0, *", "*;q=0"].map(accepting);
        for retry in unreadable.into_iter().chain([payment()]) {
            app.send(retry).await.assert_error(422, "key_reused");
        }

        // This handler encodes whatever its client says.
        let app = answering(layer(), used);
        app.send(payment()).await.assert_fresh("charge 1");
        app.send(payment()).await.assert_replay("charge 1");
    }
}

#[tokio::test]
async fn wrong_method_leaves_the_key_for_the_corrected_request() {
    let router = Router::new()
        .route("/", post(async || "paid"))
        .route_layer(layer());
    let send = async |method| {
        let request = keyed("k").method(method).with("");
        Answer::read(router.clone().oneshot(request).await.unwrap()).await
    };
    assert_eq!(send("PUT").await.status, 405);
    send("POST").await.assert_fresh("paid");
}

#[tokio::test]
async fn upgrade_is_not_replayed() {
    let layer = layer().on_abandoned(OnAbandoned::Rerun);
    let app = App::new(layer, async |_, _| StatusCode::SWITCHING_PROTOCOLS);
    assert_eq!(app.send(payment()).await.status, 101);
    let problem = (app.send(payment()).await).assert_error(500, "response_not_stored");
    assert_eq!(
        (&problem["original_status"], app.starts()),
        (&101.into(), 1)
    );
}

#[tokio::test]
async fn another_major_version_of_axum_is_refused_only_where_it_hides_the_path() {
    let starts = Starts::default();
    let counter = starts.clone();
    let pay = axum07::routing::post(move || std::future::ready(counter.start().to_string()));
    let inner = axum07::Router::new().route("/pay", pay);
    let nested = |inner| axum07::Router::new().nest("/accounts/:id", inner);
    let send = async |router: &axum07::Router, path| {
        let request = keyed("k").uri(path).with("");
        Answer::read(router.clone().oneshot(request).await.unwrap()).await
    };

    let hidden = nested(inner.clone().layer(layer()));
    send(&hidden, "/accounts/1/pay")
        .await
        .assert_error(500, "misconfigured");
    let with_table = nested(inner.clone().layer(layer().exempt("/login")));
    let unkeyed = Request::post("/accounts/1/pay").with("");
    assert_eq!(with_table.oneshot(unkeyed).await.unwrap().status(), 500);
    assert_eq!(starts.count(), 0);

    let outermost = nested(inner).layer(layer());
    send(&outermost, "/accounts/1/pay").await.assert_fresh("1");
    send(&outermost, "/accounts/2/pay")
        .await
        .assert_error(422, "key_reused");
}
