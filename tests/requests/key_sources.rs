use http::HeaderName;
use tower_idempotency::KeySource;

use super::{Outcome::Replayed, *};

const NO_KEY: Outcome = Outcome::Ran(None);

fn invalid() -> Outcome {
    refused(400, "key_invalid")
}

fn every_source() -> IdempotencyLayer {
    layer()
        .or_key_from(KeySource::header(HeaderName::from_static("x-id")))
        .or_key_from(KeySource::form_field("key"))
        .or_key_from(KeySource::json_pointer("/key"))
        .or_key_from(KeySource::query("key"))
}

/// Sends the request twice: one that ran with a key must replay, and any other must fare the same.
async fn check(target: &str, headers: &[(&str, &str)], body: impl AsRef<[u8]>, first: Outcome) {
    let (layer, body) = (every_source(), body.as_ref());
    let request = format!("{target} {headers:?} {}", body.escape_ascii());
    assert_eq!(
        post(&layer, target, headers, body).await,
        first,
        "{request}"
    );
    let second = match first {
        Outcome::Ran(Some(_)) => Replayed,
        other => other,
    };
    assert_eq!(
        post(&layer, target, headers, body).await,
        second,
        "{request}"
    );
}

#[tokio::test]
async fn the_first_source_that_holds_a_key_decides() {
    let (usual, other) = (("idempotency-key", "usual"), ("x-id", "\"other\""));
    check(
        "/?key=query",
        &[FORM, other, usual],
        "key=body",
        ran("usual"),
    )
    .await;
    check("/?key=query", &[FORM, other], "key=body", ran("other")).await;
    check("/?key=query", &[FORM], "key=body", ran("body")).await;
    check("/?key=query", &[FORM], "a=1", ran("query")).await;
    check("/?key=query", &[FORM], "key=", invalid()).await;
    check("/?key=query", &[other, ("x-id", "again")], "", invalid()).await;
}

#[tokio::test]
async fn a_key_in_a_query_or_a_form_is_decoded_and_checked() {
    let cases = || {
        [
            ("a=1&k%65y=a+b%2F", ran("a b/")),
            ("key=a&key=%22a%22", ran("a")),
            ("key=a&key=b", invalid()),
            ("key=%FF", invalid()),
            ("key", invalid()),
            ("keys=a&Key=b&a=key", NO_KEY),
        ]
    };
    for (fields, outcome) in cases() {
        check(&format!("/?{fields}"), &[], "", outcome).await;
    }
    for (fields, outcome) in cases() {
        check("/", &[FORM], fields, outcome).await;
    }
}

#[tokio::test]
async fn a_key_in_a_multipart_form_is_found_wherever_a_handler_would_find_it() {
    let file = (r#"name="f"; filename="C:\key names.txt""#, "key");
    for (parts, outcome) in [
        (&[file, ("name=\"key\"", "a")][..], ran("a")),
        (&[("name=key", "a"), ("name=key", "a")], ran("a")),
        (
            &[("name=x\r\nContent-Disposition: form-data; name=key", "a")],
            ran("a"),
        ),
        (&[("name=key", "a"), ("name=key", "b")], invalid()),
        (&[("name = key", "a")], invalid()),
        (&[("filename=\"x name=key \"; name=x", "a")], invalid()),
        (&[("name=key", "a"), ("name=f", "\n--b")], invalid()),
        (&[("name=f", "\n--b")], NO_KEY),
        (&[file], NO_KEY),
    ] {
        check("/", &[MULTIPART], multipart("b", parts), outcome).await;
    }
}

#[tokio::test]
async fn a_json_key_is_a_string_or_an_integer() {
    for (value, outcome) in [
        (r#""a\/b""#, ran("a/b")),
        (r#""\"a\"""#, ran("a")),
        ("-42", ran("-42")),
        ("18446744073709551617", ran("18446744073709551617")),
        (r#"42,"key":"42""#, ran("42")),
        ("null", NO_KEY),
        (r#""a","k\u0065y":"b""#, invalid()),
        (r#""a","key":null"#, invalid()),
        (r#""""#, invalid()),
        (r#""\ud800""#, invalid()),
        ("1.0", invalid()),
        ("1e3", invalid()),
        ("true", invalid()),
        (r#"["a"]"#, invalid()),
        ("{}", invalid()),
    ] {
        check("/", &[JSON], format!(r#"{{"key": {value} }}"#), outcome).await;
    }
    check("/", &[JSON], b"{\"key\":\"caf\xe9\"}", invalid()).await;
}

#[tokio::test]
async fn a_json_key_is_found_even_where_the_body_has_no_canonical_form() {
    let deep = "[".repeat(1000) + &"]".repeat(1000);
    for other in [deep.as_bytes(), br#"1,"x":2"#, br#""\ud800""#, b"\"\xff\""] {
        let body = [b"\xef\xbb\xbf{\"x\":", other, br#","key":"a"}"#].concat();
        check("/", &[JSON], body, ran("a")).await;
    }
    check("/", &[JSON, FORM], r#"{"key":"a"}"#, ran("a")).await;
    let odd = ("content-type", "application/ld+json; oops");
    check("/", &[odd], r#"{"key":"a"}"#, ran("a")).await;
}

#[tokio::test]
async fn a_key_that_only_a_lenient_parser_could_read_is_refused() {
    for body in [
        r#"{"key":"a",}"#,
        r#"{"n":NaN,"key":"a"}"#,
        "// note\n{key: 'a'}",
    ] {
        check("/", &[JSON], body, invalid()).await;
    }
}

#[tokio::test]
async fn a_pointer_leads_through_objects_and_arrays() {
    let layer = layer().or_key_from(KeySource::json_pointer("/a~1b/1/~01"));
    let send = async |body| post(&layer, "/", &[JSON], body).await;
    assert_eq!(send(r#"{"a/b":[{"~1":"x"},{"~1":"y"},3]}"#).await, ran("y"));
    assert_eq!(
        send(r#"{"a/b":1.5,"a/b":{"1":{"~1":"z"}}}"#).await,
        ran("z")
    );
    assert_eq!(send(r#"{"a/b":[{"~1":"x"}]}"#).await, NO_KEY);
}

#[tokio::test]
async fn a_request_with_no_key_reaches_the_handler_intact_unless_one_is_required() {
    let text = ("content-type", "text/plain");
    for (media_type, body) in [
        (JSON, r#"{ "z": 1, "a": {"key": "nested"} }"#),
        (JSON, "{not JSON"),
        (JSON, r#"{"key":"cut sh"#),
        (JSON, ""),
        (FORM, "z=%31&a=+"),
        (MULTIPART, "not multipart"),
        (text, "key=a"),
    ] {
        check("/", &[media_type], body, NO_KEY).await;
        let outcome = post(&every_source().require_key(true), "/", &[media_type], body).await;
        assert_eq!(outcome, refused(400, "key_missing"));
    }
}

#[tokio::test]
async fn the_body_limit_applies_only_to_a_body_that_could_hold_the_key() {
    let layer = every_source().max_request_body(16);
    let send =
        async |media_type, length| post(&layer, "/", &[media_type], "x".repeat(length)).await;
    for media_type in [JSON, FORM, MULTIPART] {
        assert_eq!(send(media_type, 16).await, NO_KEY);
        assert_eq!(
            send(media_type, 17).await,
            refused(413, "request_too_large")
        );
    }
    assert_eq!(send(("content-type", "image/png"), 1000).await, NO_KEY);
}

#[tokio::test]
async fn a_compressed_body_that_could_hold_the_key_is_refused() {
    let gzip = ("content-encoding", "gzip");
    check("/", &[JSON, gzip], b"\x1f\x8b", invalid()).await;
    check("/", &[JSON, gzip, ("x-id", "a")], b"\x1f\x8b", ran("a")).await;
    check("/", &[gzip], b"\x1f\x8b", NO_KEY).await;
}

#[test]
fn a_malformed_source_is_refused_at_set_up() {
    let sources: [fn() -> KeySource; 5] = [
        || KeySource::json_pointer(""),
        || KeySource::json_pointer("key"),
        || KeySource::json_pointer("/a~b"),
        || KeySource::form_field(""),
        || KeySource::query(""),
    ];
    for source in sources {
        assert!(std::panic::catch_unwind(source).is_err());
    }
}

#[tokio::test]
async fn a_forms_own_key_wins_over_the_header_that_a_browser_adds_to_each_click() {
    let layer = layer().key_from(KeySource::form_field("key"));
    for (click, outcome) in [("click-1", ran("order")), ("click-2", Outcome::Replayed)] {
        let headers = [FORM, ("idempotency-key", click)];
        assert_eq!(post(&layer, "/", &headers, "key=order").await, outcome);
    }
}

#[tokio::test]
async fn a_header_counts_beside_another_first_source_only_if_it_is_added_again() {
    let layer = layer()
        .key_from(KeySource::json_pointer("/id"))
        .require_key(true);
    let headers = [JSON, ("idempotency-key", "k")];
    assert_eq!(
        post(&layer, "/", &headers, "{}").await,
        refused(400, "key_missing")
    );
    let layer = layer.or_key_from(KeySource::header(tower_idempotency::IDEMPOTENCY_KEY));
    assert_eq!(post(&layer, "/", &headers, "{}").await, ran("k"));
}

#[tokio::test]
async fn line_end_or_byte_order_mark_around_a_forms_key_changes_nothing() {
    let layer = layer().key_from(KeySource::form_field("key"));
    let send = async |body| post(&layer, "/", &[FORM], body).await;
    assert_eq!(send("a=1&key=k\r\n").await, ran("k"));
    for same in ["a=1&key=k", "a=1&key=k\n", "\u{feff}key=k&a=1"] {
        assert_eq!(send(same).await, Outcome::Replayed, "{same:?}");
    }
    assert_eq!(send("\u{feff}key=only\n").await, ran("only"));
    // Around another field they change what the handler reads.
    for other in ["key=k&a=1\n", "\u{feff}a=1&key=k"] {
        assert_eq!(send(other).await, refused(422, "key_reused"), "{other:?}");
    }
    assert_eq!(send("key=k%0A").await, refused(400, "key_invalid"));

    let upload = format!("\u{feff}{}", multipart("b", &[("name=key", "part")]));
    assert_eq!(post(&layer, "/", &[MULTIPART], upload).await, ran("part"));
}
