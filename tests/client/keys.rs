use std::time::Duration;

use http::{HeaderName, HeaderValue, Method};
use tokio::time::timeout;
use tower::{Layer, Service, ServiceExt};
use tower_idempotency::{
    IDEMPOTENCY_KEY,
    client::{ErrorKind, Key},
};

use crate::script::{PAYMENT, Script, Step, delivery, layer, payment, request};

#[tokio::test(start_paused = true)]
async fn every_attempt_sends_the_same_key_and_request() {
    let script = Script::new([Step::Fail, Step::Hang, Step::status(503)]);
    let mut request = payment();
    request.headers_mut().insert("x-tenant", 7.into());
    request.extensions_mut().insert("kept");

    let response = script.send(layer(), request).await.unwrap();

    let key = delivery(&response).key().unwrap();
    assert_eq!(script.keys(), vec![Some(key.into()); 4]);
    for sent in script.requests() {
        assert_eq!(sent.method(), Method::POST);
        assert_eq!(sent.uri(), "/payments?dry=0");
        assert_eq!(sent.headers()["x-tenant"], "7");
        assert_eq!(sent.extensions().get(), Some(&"kept"));
        assert_eq!(sent.body(), PAYMENT);
    }
}

#[tokio::test]
async fn each_call_gets_its_own_version_4_uuid() {
    let script = Script::new([]);
    let mut client = layer().layer(script.clone());
    for method in [Method::POST, Method::PUT, Method::PATCH] {
        let client = client.ready().await.unwrap();
        client.call(request(method, PAYMENT)).await.unwrap();
    }

    let parse = |key: Option<HeaderValue>| uuid::Uuid::try_parse_ascii(key?.as_bytes()).ok();
    let keys: std::collections::HashSet<_> = script.keys().into_iter().filter_map(parse).collect();
    assert_eq!(keys.len(), 3);
    assert!(keys.iter().all(|key| key.get_version_num() == 4));
}

#[tokio::test(start_paused = true)]
async fn a_key_that_the_caller_set_is_kept_as_spelled_on_any_method() {
    for (method, spelling) in [(Method::POST, r#""order 7""#), (Method::DELETE, "a:b/c")] {
        let script = Script::new([Step::Fail]);
        let key: Key = spelling.parse().unwrap();
        let mut request = request(method, PAYMENT);
        request.headers_mut().insert(IDEMPOTENCY_KEY, (&key).into());

        let response = script.send(layer().methods([]), request).await.unwrap();

        assert_eq!(delivery(&response).key(), Some(&key));
        assert_eq!(script.keys(), vec![spelling.parse().ok(); 2]);
    }
}

#[tokio::test]
async fn a_malformed_key_is_refused_before_anything_is_sent() {
    let long = "k".repeat(256);
    let cases = [
        (vec![""], "is empty"),
        (vec![long.as_str()], "is longer than 255"),
        (vec!["a", "b"], "twice with different values"),
    ];
    for (values, cause) in cases {
        let script = Script::new([]);
        let mut request = payment();
        for value in values {
            let value = value.parse().unwrap();
            request.headers_mut().append(IDEMPOTENCY_KEY, value);
        }

        let error = script.send(layer(), request).await.unwrap_err();

        assert_eq!((error.kind(), error.attempts()), (ErrorKind::InvalidKey, 0));
        assert!(error.to_string().contains(cause), "{error}");
        assert!(script.requests().is_empty());
    }
}

#[test]
fn a_saved_key_parses_back_and_malformed_text_does_not() {
    let key = Key::generate();
    assert_eq!(key.to_string().parse(), Ok(key));
    for text in ["", "é", "a\nb", "\"open"] {
        assert!(text.parse::<Key>().is_err(), "{text:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn an_error_holds_the_key_and_its_cause() {
    let script = Script::new([Step::Fail, Step::Fail]);

    let outcome = script.send(layer().max_attempts(2), payment()).await;

    let error = outcome.unwrap_err();
    let key = error.key().unwrap();
    assert_eq!(script.keys(), vec![Some(key.into()); 2]);
    assert_eq!(error.kind(), ErrorKind::Transport);
    assert_eq!(
        error.to_string(),
        format!("the request with key {key} got no answer in 2 attempts")
    );
    let source = std::error::Error::source(&error).unwrap();
    assert!(source.is::<std::io::Error>());
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_call_has_told_its_key_and_stops_retrying() {
    let script = Script::new([Step::Hang]);
    let mut client = layer().layer(script.clone());

    let call = client.ready().await.unwrap().call(payment());
    let key = call.key().cloned().unwrap();
    timeout(Duration::from_secs(1), call).await.unwrap_err();
    tokio::time::sleep(Duration::from_secs(600)).await;

    assert_eq!(script.keys(), [Some(key.into())]);
}

#[tokio::test(start_paused = true)]
async fn idempotent_methods_are_retried_without_a_key() {
    for method in [Method::GET, Method::HEAD, Method::OPTIONS] {
        let script = Script::new([Step::Fail, Step::status(503)]);

        let response = script.send(layer(), request(method, ())).await.unwrap();

        assert_eq!(delivery(&response).key(), None);
        assert_eq!(script.keys(), [None, None, None]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_post_with_no_key_is_sent_once_whatever_its_size() {
    let script = Script::new([Step::Fail]);
    let layer = layer().methods([Method::PUT]).max_request_body(1);

    let error = script.send(layer, payment()).await.unwrap_err();

    assert_eq!((error.kind(), error.key()), (ErrorKind::Transport, None));
    assert_eq!(script.keys(), [None]);
}

#[tokio::test(start_paused = true)]
async fn both_header_names_can_be_changed() {
    let script = Script::new([Step::status(500).header("idempotent-replayed", "true")]);
    let layer = layer()
        .header(HeaderName::from_static("x-request-key"))
        .replayed_header(HeaderName::from_static("idempotent-replayed"));

    let response = script.send(layer, payment()).await.unwrap();

    assert!(delivery(&response).is_replay());
    assert_eq!(script.keys(), [None]);
    let key = delivery(&response).key().unwrap().as_str();
    assert_eq!(script.requests()[0].headers()["x-request-key"], key);
}

#[tokio::test(start_paused = true)]
async fn quote_keys_sends_every_key_as_one_quoted_string() {
    let quoting = || layer().quote_keys(true);
    for (given, sent) in [(r#"a"b\c"#, r#""a\"b\\c""#), (r#""a""#, r#""a""#)] {
        let (script, mut request) = (Script::new([Step::Fail]), payment());
        request
            .headers_mut()
            .insert(IDEMPOTENCY_KEY, given.parse().unwrap());
        let response = script.send(quoting(), request).await.unwrap();
        assert_eq!(script.keys(), vec![sent.parse().ok(); 2]);
        assert_eq!(delivery(&response).key().unwrap().as_str(), sent);
    }
    let response = Script::new([]).send(quoting(), payment()).await.unwrap();
    let made = delivery(&response).key().unwrap().as_str();
    assert_eq!((made.len(), made.trim_matches('"').len()), (38, 36));
}
