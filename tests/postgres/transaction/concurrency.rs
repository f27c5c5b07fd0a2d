//! Transactions beside renewals, duplicates, takeovers and each other.

use std::{
    sync::{Arc, mpsc},
    time::Duration,
};

use axum::{Router, http::StatusCode};
use futures_util::future::join_all;
use sqlx::postgres::PgPoolOptions;
use tokio::sync::Semaphore;
use tower_idempotency::{
    Idempotency, IdempotencyLayer, Isolation, OnAbandoned, PostgresStore, Transaction,
};

use super::{Books, LEVELS, create, insert, run, send, spawn};
use crate::{let_leases_lapse, select, sql::eventually, until_all_are_renewed};

/// An app whose handler adds an entry, and then waits for a permit.
fn gated(books: &Books, layer: IdempotencyLayer) -> (Router, Arc<Semaphore>) {
    let gate = Arc::new(Semaphore::new(0));
    let permits = Arc::clone(&gate);
    let app = books.app(layer, async move |mut transaction: Transaction| {
        let id = insert(&mut transaction).await;
        drop(permits.acquire().await);
        (StatusCode::CREATED, id)
    });
    (app, gate)
}

async fn until_waiting(books: &Books, handlers: u32) {
    let inserted = "state = 'idle in transaction' AND query LIKE 'INSERT INTO entries%'";
    let waiting = async || books.sessions_where(inserted).await == handlers;
    eventually("the handlers have written", waiting).await;
}

#[tokio::test]
async fn each_level_is_the_one_asked_for_whatever_the_default() {
    let books = Books::in_database(crate::serializable_database()).await;
    for (level, name) in
        LEVELS
            .into_iter()
            .zip(["read committed", "repeatable read", "serializable"])
    {
        let app = books.app(
            books.layer().transaction(level),
            async |mut t: Transaction| {
                let show = sqlx::query_scalar::<_, String>("SHOW transaction_isolation");
                show.fetch_one(&mut *t.connection().await.unwrap())
                    .await
                    .unwrap()
            },
        );
        assert_eq!(send(&app, name).await, format!("200 {name}"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_hundred_requests_commit_on_a_pool_of_ten_beside_renewals_and_duplicates() {
    for (level, own_pool) in LEVELS.into_iter().zip([false, true, true]) {
        let mut books = Books::new().await;
        if own_pool {
            let pool = PgPoolOptions::new()
                .max_connections(10)
                .acquire_timeout(crate::sql::HOUR);
            let pool = pool.connect_lazy_with(crate::options(&books.url));
            books.store = PostgresStore::from_pool(pool).await.unwrap();
        }
        let layer = books
            .layer()
            .transaction(level)
            .lock_timeout(Duration::from_secs(3));
        let (app, gate) = gated(&books, layer);
        let send_all = || join_all((0..100).map(async |n| send(&app, &n.to_string()).await));

        let (answers, ()) = tokio::join!(send_all(), async {
            until_waiting(&books, 10).await;
            eventually("all started", async || {
                books.starts_and_entries().await.0 == 100
            })
            .await;
            for duplicate in send_all().await {
                assert_eq!(duplicate, "409 request_in_progress");
            }
            until_all_are_renewed(&books.pool).await;
            gate.add_permits(100);
        });
        for (first, retry) in answers.iter().zip(send_all().await) {
            assert!(first.starts_with("201 "), "{level:?}: {first}");
            assert_eq!(retry, format!("{first} replayed"));
        }
        assert_eq!(books.starts_and_entries().await, (100, 100));
    }
}

#[tokio::test]
async fn an_attempt_that_was_taken_over_rolls_back_and_answers_from_the_record() {
    for (level, successor_is_done) in LEVELS.into_iter().flat_map(|l| [(l, true), (l, false)]) {
        let books = Books::new().await;
        let layer = || {
            books
                .layer()
                .transaction(level)
                .on_abandoned(OnAbandoned::Rerun)
        };
        let ((old, old_gate), (new, new_gate)) = (gated(&books, layer()), gated(&books, layer()));
        let first = spawn(&old, "key");
        until_waiting(&books, 1).await;
        let_leases_lapse(&books.pool).await;
        let second = spawn(&new, "key");
        until_waiting(&books, 2).await;

        if successor_is_done {
            new_gate.add_permits(1);
            assert_eq!(second.await.unwrap(), "201 2");
            old_gate.add_permits(1);
            assert_eq!(first.await.unwrap(), "201 2 replayed");
        } else {
            old_gate.add_permits(1);
            assert_eq!(first.await.unwrap(), "409 request_in_progress");
            new_gate.add_permits(1);
            assert_eq!(second.await.unwrap(), "201 2");
        }
        assert_eq!(books.starts_and_entries().await, (2, 1), "{level:?}");
    }
}

#[tokio::test]
async fn a_serialization_failure_at_commit_is_retried_by_the_client() {
    let books = Books::new().await;
    let both_have_read = Arc::new(tokio::sync::Barrier::new(2));
    let layer = books.layer().transaction(Isolation::Serializable);
    let layer = layer.on_abandoned(OnAbandoned::Rerun);
    let app = books.app(layer, async move |mut t: Transaction, key: Idempotency| {
        run(&mut t, "SELECT count(*) FROM entries").await.unwrap();
        insert(&mut t).await;
        if key.attempt() == 1 {
            both_have_read.wait().await;
        }
    });
    let mut answers = join_all(["a", "b"].map(|key| send(&app, key))).await;
    answers.sort();
    assert_eq!(answers, ["200", "503 store_unavailable"]);
    let mut retries = [send(&app, "a").await, send(&app, "b").await];
    retries.sort();
    assert_eq!(retries, ["200", "200 replayed"]);
    assert_eq!(books.starts_and_entries().await, (3, 2));
}

const SILENCE: Duration = Duration::from_secs(3);

#[tokio::test(flavor = "multi_thread")]
async fn a_living_handler_may_idle_past_the_servers_limit() {
    let books = Books::new().await;
    let layer = books.layer().lock_timeout(SILENCE).store_timeout(SILENCE);
    let app = books.app(layer, async |transaction: Transaction| {
        let created = create(transaction).await;
        tokio::time::sleep(SILENCE + Duration::from_secs(1)).await;
        created
    });
    assert_eq!(send(&app, "key").await, "201 1");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_frozen_process_loses_its_locks_to_its_successor() {
    let books = Books::new().await;
    let (thaw, frozen) = mpsc::channel::<()>();
    let frozen = Arc::new(parking_lot::Mutex::new(frozen));
    let handler = async move |mut transaction: Transaction, key: Idempotency| {
        run(&mut transaction, "LOCK TABLE entries").await.unwrap();
        let created = create(transaction).await;
        if key.attempt() == 1 {
            // Blocks the only thread of its runtime, renewals and all.
            frozen.lock().recv().ok();
        }
        created
    };
    let layer = |books: &Books| books.layer().on_abandoned(OnAbandoned::Rerun);
    let (mut other, same_handler) = (books.clone(), handler.clone());
    let process = tokio::task::spawn_blocking(move || {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_all().build().unwrap().block_on(async {
            other.store = PostgresStore::connect(&other.url).await.unwrap();
            let layer = layer(&other)
                .lock_timeout(SILENCE / 10)
                .store_timeout(SILENCE);
            send(&other.app(layer, same_handler), "key").await
        })
    });
    let written = "SELECT is_called FROM entries_id_seq";
    eventually("it froze", async || {
        select(&books.pool, written).await == "true"
    })
    .await;

    let app = books.app(layer(&books), handler);
    eventually("the successor commits", async || {
        send(&app, "key").await == "201 2"
    })
    .await;
    drop(thaw);
    assert_eq!(process.await.unwrap(), "201 2 replayed");
    assert_eq!(books.starts_and_entries().await, (2, 1));
}

#[tokio::test]
async fn a_handler_does_not_wait_for_a_lock_for_ever() {
    let books = Books::new().await;
    let _holder = books
        .pool
        .begin_with("BEGIN; LOCK TABLE entries")
        .await
        .unwrap();
    let layer = books
        .layer()
        .lock_timeout(SILENCE / 2)
        .store_timeout(SILENCE / 2);
    let app = books.app(layer, async |mut transaction: Transaction| {
        let error = run(&mut transaction, "SELECT FROM entries")
            .await
            .unwrap_err();
        let code = error.as_database_error().unwrap().code().unwrap();
        (StatusCode::BAD_GATEWAY, code.into_owned())
    });
    assert_eq!(super::answer(&app, super::request(None)).await, "502 55P03");
}
