//! A key header that was sent more than once, and whose lines a hop has joined.

use http::HeaderName;
use tower_idempotency::KeySource;

use crate::{Outcome, layer, post, ran, refused};

const KEY: &str = "idempotency-key";

#[tokio::test]
async fn a_key_joined_with_itself_replays() {
    for (key, joined) in [
        ("k-1", "k-1, k-1"),
        ("k-1", "k-1,k-1"),
        ("k-1", "k-1 ,\tk-1, k-1"),
        ("k-1", r#""k-1", "k-1""#),
        ("k-1", r#"k-1, "k-1""#),
        ("shop,42", "shop,42, shop,42"),
        (r#"a"b"#, r#"a"b, a"b"#),
        (r#""a\", b""#, r#""a\", b", "a\", b""#),
        (&"k".repeat(255), &format!("{0}, {0}", "k".repeat(255))),
    ] {
        let layer = layer();
        let first = post(&layer, "/", &[(KEY, key)], "").await;
        assert!(matches!(first, Outcome::Ran(Some(_))), "{key}");
        for lines in [&[(KEY, joined)][..], &[(KEY, key), (KEY, joined)]] {
            assert_eq!(
                post(&layer, "/", lines, "").await,
                Outcome::Replayed,
                "{joined}"
            );
        }
    }
}

#[tokio::test]
async fn different_keys_that_were_joined_are_refused_as_separate_lines_are() {
    for joined in [
        "k-1, k-2",
        "k-1, k-1, k-2",
        "a, b, a, b",
        r#""a","b""#,
        ", k-1",
        &["k"; 3000].join(","),
        ",",
    ] {
        let outcome = post(&layer(), "/", &[(KEY, joined)], "").await;
        assert_eq!(outcome, refused(400, "key_invalid"), "{joined}");
    }
}

#[tokio::test]
async fn a_key_with_commas_of_its_own_stays_whole() {
    for (header, key) in [
        ("shop,42", "shop,42"),
        ("a,", "a,"),
        (r#""a, a""#, "a, a"),
        (r#""a, b""#, "a, b"),
    ] {
        assert_eq!(post(&layer(), "/", &[(KEY, header)], "").await, ran(key));
    }
}

#[tokio::test]
async fn any_header_that_carries_a_key_may_be_joined() {
    let layer = layer().or_key_from(KeySource::header(HeaderName::from_static("webhook-id")));
    assert_eq!(
        post(&layer, "/", &[("webhook-id", "7, 7")], "").await,
        ran("7")
    );
}
