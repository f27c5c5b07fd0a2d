//! What `resolve` takes as an answer.

use bytes::Bytes;
use http::Response;
use tempfile::NamedTempFile;

use crate::{
    fixture::{Fixture, alice},
    shop::Shop,
};

const MIB: usize = 1 << 20;

fn file(bytes: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    file
}

fn path(file: &NamedTempFile) -> &str {
    file.path().to_str().unwrap()
}

/// What a client gets after its key was resolved with these arguments.
async fn retry_after(status: u16, arguments: &[&str]) -> Response<Bytes> {
    let app = Fixture::sqlite().await;
    let shop = Shop::new(&app);
    shop.checkout("cart", 502).await;
    let line = format!("resolve --key cart --status {status}");
    app.run_with(&line, arguments).success();
    let retry = shop.checkout("cart", 502).await;
    assert_eq!(retry.status(), status);
    retry
}

#[tokio::test]
async fn a_file_of_the_largest_size_replays_byte_for_byte_under_its_own_type() {
    let bytes = Vec::from_iter((0..=255).cycle().take(MIB));
    let body = file(&bytes);

    let arguments = ["-H", "Content-Type: image/png", "--body-file", path(&body)];
    let retry = retry_after(200, &arguments).await;

    assert_eq!(retry.headers()["content-type"], "image/png");
    assert!(*retry.body() == bytes);
}

#[tokio::test]
async fn repeated_headers_keep_their_order_and_a_wrong_length_is_dropped() {
    let headers = ["link: </b>; a=b:c", "content-length: 99", "link:  </a> "];

    let retry = retry_after(599, &headers.map(|it| ["-H", it]).concat()).await;

    let links = Vec::from_iter(retry.headers().get_all("link"));
    assert_eq!(links, ["</b>; a=b:c", "</a>"]);
    assert_eq!(retry.headers().get("content-length"), None);
}

#[tokio::test]
async fn an_answer_without_a_body_gets_no_content_type() {
    let retry = retry_after(204, &[]).await;

    assert_eq!(retry.headers().get("content-type"), None);
    assert_eq!(retry.body(), "");
}

#[tokio::test]
async fn a_malformed_answer_is_explained_and_not_stored() {
    let app = Fixture::sqlite().await;
    app.abandon(alice("lost")).await;
    let (huge, empty) = (file(&vec![b'1'; MIB + 1]), file(b""));
    let (latin, long) = (file(b"\"caf\xe9\""), format!("a:{}", "b".repeat(40_000)));
    let problem = "content-type: application/problem+JSON; charset=utf-8";

    let cases: &[(&str, &[&str], &str)] = &[
        ("101", &[], "from 200 to 599"),
        ("600", &[], "from 200 to 599"),
        ("created", &[], "from 200 to 599"),
        ("200", &["-H", "location"], "'name: value'"),
        ("200", &["-H", "two words: a"], "a header's name"),
        ("200", &["-H", ": a"], "a header's name"),
        ("200", &["-H", "a: b\r\nc: d"], "control characters"),
        ("200", &["-H", &long], "over 32 KiB"),
        ("200", &["-H", problem, "-H", problem], "only one"),
        ("204", &["--body", "{}"], "204 response cannot have a body"),
        ("304", &["--body", "{}"], "304 response cannot have a body"),
        ("200", &["--body", "{id:7}"], "not JSON"),
        ("200", &["--body", "{", "-H", problem], "not JSON"),
        ("200", &["--body-file", path(&latin)], "not JSON"),
        ("200", &["--body-file", path(&huge)], "over 1 MiB"),
        ("200", &["--body-file", path(&empty)], "the body is empty"),
        ("200", &["--body-file", "-"], "the body is empty"),
        ("200", &["--body-file", "absent.json"], "read absent.json"),
        ("200", &["--body=1", "--body-file=-"], "cannot be used"),
        ("500", &["-H", "grpc-status: 13"], "--status 200"),
        ("200", &["-H", "grpc-status: 17"], "from 0 to 16"),
        ("200", &["-H", "content-type:application/grpc"], "needs a"),
        ("200", &["-H", "grpc-status: 5", "--body=a"], "has no body"),
        ("200", &["-H", "grpc-status: 0", "--body=a"], "length"),
    ];
    for (status, arguments, message) in cases {
        let line = format!("resolve --key lost --status {status}");
        app.run_with(&line, arguments).fails_with(message);
    }
    app.run("resolve --key lost").fails_with("--status");

    assert_eq!(app.keys("--state abandoned"), ["lost"]);
}

#[cfg(feature = "grpc")]
mod grpc {
    use std::{convert::Infallible, future, time::Duration};

    use tonic::{Code, Request, Status, body::Body, client::Grpc};
    use tonic_prost::ProstCodec;
    use tower::{Layer, service_fn};

    use super::*;

    /// What a tonic client gets after its key was resolved with these arguments.
    async fn call_after(arguments: &[&str]) -> Result<u32, Status> {
        let app = Fixture::sqlite().await;
        let hangs = service_fn(|_| future::pending::<Result<Response<Body>, Infallible>>());
        let layer = (Shop::new(&app).layer).max_run_time(Duration::from_millis(300));
        let mut client = Grpc::new(layer.layer(hangs));
        let mut call = async || {
            let mut request = Request::new(());
            (request.metadata_mut()).insert("idempotency-key", "lost".parse().unwrap());
            client.ready().await.unwrap();
            let method = "/shop.Shop/Order".parse().unwrap();
            let reply = client.unary(request, method, ProstCodec::default()).await;
            reply.map(tonic::Response::into_inner)
        };
        assert_eq!(call().await.unwrap_err().code(), Code::Unknown);

        (app.run_with("resolve --key lost --status 200", arguments)).success();
        call().await
    }

    #[tokio::test]
    async fn a_tonic_client_gets_the_status() {
        let arguments = ["-H", "grpc-status: 9", "-H", "grpc-message: declined"];

        let status = call_after(&arguments).await.unwrap_err();

        assert_eq!(status.code(), Code::FailedPrecondition);
        assert_eq!(status.message(), "declined");
    }

    #[tokio::test]
    async fn a_tonic_client_gets_the_message() {
        let seven = file(b"\0\0\0\0\x02\x08\x07");

        let reply = call_after(&["-H", "grpc-status: 0", "--body-file", path(&seven)]).await;

        assert_eq!(reply.unwrap(), 7);
    }
}
