//! What each way of ending a handler does to its writes and its key.

use std::{convert::Infallible, io, time::Duration};

use axum::{
    body::{Body, Bytes},
    http::{HeaderMap, Request, Response, StatusCode},
    response::{IntoResponse, Redirect},
};
use futures_util::stream;
use http_body_util::BodyExt;
use sqlx::Connection;
use tokio::sync::mpsc;
use tower::{Layer, ServiceExt, service_fn};
use tower_idempotency::{CommitOnError, ReleaseKey, Transaction};

use super::{Books, LEVELS, answer, create, insert, request, run, send, spawn};
use crate::{select, sql::eventually};

/// Sends one key twice to a handler that adds an entry and then answers with `respond`.
async fn twice<R: IntoResponse + 'static>(respond: fn() -> R) -> ([String; 2], (u32, u32)) {
    let books = Books::new().await;
    let layer = books.layer().max_response_body(100);
    let app = books.app(layer, async move |mut transaction: Transaction| {
        insert(&mut transaction).await;
        respond()
    });
    let first = send(&app, "key").await;
    // Through a pooler the fold is a transaction too.
    eventually("nothing is left to fold", async || {
        books.unfolded().await == 0
    })
    .await;
    books.assert_no_open_transaction().await;
    let answers = [first, send(&app, "key").await];
    (answers, books.starts_and_entries().await)
}

macro_rules! outcome {
    ($name:ident: $response:expr => $answers:expr, $starts_and_entries:expr) => {
        #[tokio::test]
        async fn $name() {
            let (answers, counts) = twice(|| $response).await;
            assert_eq!(answers, $answers);
            assert_eq!(counts, $starts_and_entries);
        }
    };
}

const FAILED: [&str; 2] = ["500 handler_failed"; 2];

fn chunks(chunks: Vec<io::Result<&'static str>>) -> Body {
    Body::from_stream(stream::iter(chunks))
}

fn with_grpc_status(status: &'static str) -> Body {
    let trailers =
        HeaderMap::from_iter([("grpc-status".parse().unwrap(), status.parse().unwrap())]);
    Body::new(Body::from("ok").with_trailers(async { Some(Ok(trailers)) }))
}

outcome!(a_redirect_commits: Redirect::to("/") => ["303", "303 replayed"], (1, 1));
outcome!(a_stream_commits:
    chunks(vec![Ok("a"), Ok("b")]) => ["200 ab", "200 ab replayed"], (1, 1));
outcome!(a_client_error_rolls_back_and_is_stored:
    StatusCode::PAYMENT_REQUIRED => ["402", "402 replayed"], (1, 0));
outcome!(a_server_error_rolls_back_and_is_stored:
    StatusCode::BAD_GATEWAY => ["502", "502 replayed"], (1, 0));
outcome!(a_429_rolls_back_and_releases: StatusCode::TOO_MANY_REQUESTS => ["429", "429"], (2, 0));
outcome!(release_key_rolls_back_even_a_success:
    (ReleaseKey, CommitOnError, "ok") => ["200 ok", "200 ok"], (2, 0));
outcome!(a_handler_can_commit_on_an_error:
    (StatusCode::PAYMENT_REQUIRED, CommitOnError, ()) => ["402", "402 replayed"], (1, 1));
outcome!(a_commit_that_would_not_be_stored_is_refused:
    (StatusCode::UNAUTHORIZED, CommitOnError, ()) => ["500 misconfigured"; 2], (2, 0));
outcome!(an_oversized_body_rolls_back: "x".repeat(101) => FAILED, (1, 0));
outcome!(a_broken_body_rolls_back:
    chunks(vec![Ok("a"), Err(io::Error::other("broke"))]) => FAILED, (1, 0));
outcome!(a_body_shorter_than_declared_rolls_back:
    ([("content-length", "5")], chunks(vec![Ok("a")])) => FAILED, (1, 0));
outcome!(a_grpc_error_in_the_headers_rolls_back:
    [("grpc-status", "9")] => ["200", "200 replayed"], (1, 0));
outcome!(a_grpc_error_in_the_trailers_rolls_back:
    with_grpc_status("9") => ["200 ok", "200 ok replayed"], (1, 0));
outcome!(a_grpc_success_commits: with_grpc_status("0") => ["200 ok", "200 ok replayed"], (1, 1));

#[tokio::test]
async fn a_success_and_its_record_commit_as_one_transaction_at_every_level() {
    for level in LEVELS {
        let books = Books::new().await;
        books.note_responses().await;
        let app = books.app(books.layer().transaction(level), create);
        assert_eq!(send(&app, "key").await, "201 1");
        books.assert_committed_together().await;
        assert_eq!(send(&app, "key").await, "201 1 replayed");
        assert_eq!(books.starts_and_entries().await, (1, 1));
    }
}

#[tokio::test]
async fn a_panic_rolls_back_and_reaches_the_caller() {
    let books = Books::new().await;
    let app = books.app(books.layer(), async |mut transaction: Transaction| {
        assert_eq!(insert(&mut transaction).await, "no such id");
    });
    assert!(spawn(&app, "key").await.unwrap_err().is_panic());
    books.assert_no_open_transaction().await;
    assert_eq!(send(&app, "key").await, "500 handler_failed");
    assert_eq!(books.starts_and_entries().await, (1, 0));
}

#[tokio::test]
async fn an_err_from_a_plain_service_rolls_back_and_reaches_the_caller() {
    let books = Books::new().await;
    let service = books
        .layer()
        .layer(service_fn(async |mut request: Request<_>| {
            insert(request.extensions_mut().get_mut().unwrap()).await;
            Err::<Response<Body>, _>("failed")
        }));
    let first = service.clone().oneshot(request(Some("key"))).await;
    assert_eq!(first.unwrap_err(), "failed");
    books.assert_no_open_transaction().await;
    let retry = service.oneshot(request(Some("key"))).await.unwrap();
    assert_eq!(retry.status(), 500);
    assert_eq!(books.starts_and_entries().await.1, 0);
}

#[tokio::test]
async fn a_success_from_a_transaction_that_cannot_commit_is_a_500() {
    for sql in ["SELECT 1 / 0", "ROLLBACK"] {
        let books = Books::new().await;
        let app = books.app(books.layer(), async move |mut transaction: Transaction| {
            insert(&mut transaction).await;
            run(&mut transaction, sql).await.ok();
        });
        for key in [Some("key"), Some("key"), None] {
            assert_eq!(answer(&app, request(key)).await, FAILED[0], "{sql}");
        }
        assert_eq!(books.starts_and_entries().await, (2, 0));
    }
}

#[tokio::test]
async fn a_success_after_the_transaction_failed_to_begin_is_a_500() {
    let books = Books::new().await;
    books.store.pool().close().await;
    let app = books.app(books.layer(), async |mut transaction: Transaction| {
        transaction.connection().await.unwrap_err();
    });
    assert_eq!([send(&app, "key").await, send(&app, "key").await], FAILED);
}

#[tokio::test]
async fn a_savepoint_survives_a_failed_statement_and_cannot_commit_early() {
    let books = Books::new().await;
    let pool = books.pool.clone();
    let app = books.app(books.layer(), async move |mut transaction: Transaction| {
        insert(&mut transaction).await;
        let mut connection = transaction.connection().await.unwrap();
        connection.begin().await.unwrap().commit().await.unwrap();
        let mut savepoint = connection.begin().await.unwrap();
        let failing = sqlx::query("SELECT 1 / 0").execute(&mut *savepoint);
        failing.await.unwrap_err();
        select(&pool, "SELECT count(*) FROM entries").await
    });
    assert_eq!(send(&app, "key").await, "200 0");
    assert_eq!(books.starts_and_entries().await, (1, 1));
}

#[tokio::test]
async fn a_handle_held_elsewhere_rolls_back_and_stops_working() {
    for used in [true, false] {
        let books = Books::new().await;
        let (elsewhere, mut handles) = mpsc::unbounded_channel();
        let app = books.app(books.layer(), async move |mut transaction: Transaction| {
            if used {
                insert(&mut transaction).await;
            }
            elsewhere.send(transaction).unwrap();
        });
        assert_eq!([send(&app, "key").await, send(&app, "key").await], FAILED);
        books.assert_no_open_transaction().await;
        let error = handles
            .recv()
            .await
            .unwrap()
            .connection()
            .await
            .unwrap_err();
        assert!(error.to_string().contains("has ended"), "{error}");
        assert_eq!(books.starts_and_entries().await, (1, 0));
    }
}

#[tokio::test]
async fn a_body_may_write_while_it_streams() {
    let books = Books::new().await;
    let app = books.app(books.layer(), async |mut transaction: Transaction| {
        let chunk = async move { Ok::<_, Infallible>(Bytes::from(insert(&mut transaction).await)) };
        Body::from_stream(stream::once(chunk))
    });
    assert_eq!(send(&app, "key").await, "200 1");
    assert_eq!(books.starts_and_entries().await, (1, 1));
}

#[tokio::test]
async fn a_handler_past_its_run_time_rolls_back() {
    let books = Books::new().await;
    let layer = books.layer().max_run_time(Duration::from_millis(500));
    let app = books.app(layer, async |mut transaction: Transaction| {
        insert(&mut transaction).await;
        std::future::pending::<()>().await;
    });
    assert_eq!(send(&app, "key").await, "500 outcome_unknown");
    assert_eq!(books.starts_and_entries().await, (1, 0));
}

#[tokio::test]
async fn handler_that_ended_its_transaction_is_never_run_again() {
    for status in [StatusCode::CREATED, StatusCode::SERVICE_UNAVAILABLE] {
        for by_savepoint in [false, true] {
            let books = Books::new().await;
            let layer = books.layer().store_if(|head| head.status.is_success());
            let app = books.app(layer, move |mut transaction: Transaction| async move {
                let mut connection = transaction.connection().await.unwrap();
                if by_savepoint {
                    sqlx::query("SELECT 1/0")
                        .execute(&mut *connection)
                        .await
                        .unwrap_err();
                    sqlx::Connection::begin(&mut *connection).await.unwrap_err();
                } else {
                    sqlx::query("COMMIT")
                        .execute(&mut *connection)
                        .await
                        .unwrap();
                }
                let insert = sqlx::query("INSERT INTO entries DEFAULT VALUES");
                insert.execute(&mut *connection).await.ok();
                status
            });
            assert_eq!(send(&app, "k").await, "500 handler_failed");
            assert_eq!(send(&app, "k").await, "500 handler_failed");
            assert_eq!(books.starts_and_entries().await.0, 1);
        }
    }
}

#[tokio::test]
async fn a_failure_in_a_transaction_of_the_handlers_own_does_not_free_the_key() {
    for restart in [
        "COMMIT; BEGIN",
        "COMMIT AND CHAIN",
        "ROLLBACK; BEGIN; INSERT INTO entries DEFAULT VALUES; COMMIT; BEGIN",
    ] {
        for status in [StatusCode::CREATED, StatusCode::SERVICE_UNAVAILABLE] {
            let books = Books::new().await;
            let layer = books.layer().store_if(|head| head.status.is_success());
            let layer = layer.on_abandoned(tower_idempotency::OnAbandoned::Rerun);
            let app = books.app(layer, move |mut transaction: Transaction| async move {
                insert(&mut transaction).await;
                let mut connection = transaction.connection().await.unwrap();
                sqlx::raw_sql(restart)
                    .execute(&mut *connection)
                    .await
                    .unwrap();
                sqlx::raw_sql("SELECT 1 / 0")
                    .execute(&mut *connection)
                    .await
                    .unwrap_err();
                status
            });
            assert_eq!(
                [send(&app, "k").await, send(&app, "k").await],
                FAILED,
                "{restart}"
            );
            assert_eq!(books.starts_and_entries().await, (1, 1), "{restart}");
        }
    }
}

#[tokio::test]
async fn a_failed_statement_in_the_layers_own_transaction_still_frees_the_key() {
    let books = Books::new().await;
    let layer = books.layer().store_if(|head| head.status.is_success());
    let app = books.app(layer, async |mut transaction: Transaction| {
        insert(&mut transaction).await;
        run(&mut transaction, "SELECT 1 / 0").await.unwrap_err();
        StatusCode::SERVICE_UNAVAILABLE
    });
    assert_eq!([send(&app, "k").await, send(&app, "k").await], ["503"; 2]);
    assert_eq!(books.starts_and_entries().await, (2, 0));
}

#[tokio::test]
async fn a_cancelled_query_that_fails_does_not_hide_the_handlers_own_commit() {
    let books = Books::new().await;
    let layer = books.layer().store_if(|head| head.status.is_success());
    let app = books.app(layer, async |mut transaction: Transaction| {
        insert(&mut transaction).await;
        run(&mut transaction, "COMMIT").await.unwrap();
        let mut connection = transaction.connection().await.unwrap();
        let failing = sqlx::raw_sql("SELECT pg_sleep(0.5); SELECT 1 / 0").execute(&mut *connection);
        tokio::time::timeout(Duration::from_millis(50), failing)
            .await
            .ok();
        StatusCode::SERVICE_UNAVAILABLE
    });
    assert_eq!([send(&app, "k").await, send(&app, "k").await], FAILED);
    assert_eq!(books.starts_and_entries().await, (1, 1));
}

#[tokio::test]
async fn an_inner_services_commit_on_error_does_not_commit_the_outer_transaction() {
    for release in [None, Some(ReleaseKey)] {
        let books = Books::new().await;
        let declines = async move || (StatusCode::PAYMENT_REQUIRED, CommitOnError, release, ());
        let inner = books.app(books.layer(), declines);
        let outer = books.app(books.layer(), async move |mut transaction: Transaction| {
            insert(&mut transaction).await;
            inner.oneshot(request(Some("inner"))).await
        });
        assert_eq!(send(&outer, "outer").await, "402");
        assert_eq!(books.starts_and_entries().await, (2, 0));
    }
}
