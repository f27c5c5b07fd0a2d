//! Connections that go silent, and handlers that would wait for ever.

use std::{sync::Arc, time::Duration};

use axum::http::StatusCode;
use futures_util::future::join_all;
use test_servers::Proxy;
use tokio::sync::Semaphore;
use tower_idempotency::{Idempotency, IdempotencyLayer, OnAbandoned, Transaction};

use super::{Books, insert, run, send, spawn};
use crate::sql::eventually;

const SILENCE: Duration = Duration::from_secs(2);

async fn behind_a_proxy() -> (Books, Proxy, IdempotencyLayer) {
    let mut books = Books::new().await;
    let proxy = books.add_a_proxy().await;
    let layer = books.layer().lock_timeout(SILENCE).store_timeout(SILENCE);
    let layer = layer.on_abandoned(OnAbandoned::Rerun);
    (
        books,
        proxy,
        layer.store_if(|head| head.status.is_success()),
    )
}

#[tokio::test(flavor = "multi_thread")]
async fn ten_transactions_that_go_silent_give_their_places_in_the_pool_back() {
    for status in [StatusCode::CREATED, StatusCode::BAD_GATEWAY] {
        let (books, proxy, layer) = behind_a_proxy().await;
        let gate = Arc::new(Semaphore::new(0));
        let permits = Arc::clone(&gate);
        let app = books.app(layer, async move |mut transaction: Transaction| {
            insert(&mut transaction).await;
            drop(permits.acquire().await);
            status
        });
        let keys = ["0", "1", "2", "3", "4", "5", "6", "7", "8", "9"];
        let answers = keys.map(|key| spawn(&app, key));
        let inserted = "state = 'idle in transaction' AND query LIKE 'INSERT INTO entries%'";
        eventually("all have written", async || {
            books.sessions_where(inserted).await == 10
        })
        .await;
        proxy.silence();
        gate.add_permits(1);
        for answer in join_all(answers).await {
            assert!(answer.unwrap().starts_with("50"));
        }
        eventually("the pool has room", async || books.store.pool().size() == 0).await;
        assert_eq!(books.starts_and_entries().await, (10, 0));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_handler_whose_statement_was_cut_off_is_dropped_and_its_retry_runs() {
    let (books, proxy, layer) = behind_a_proxy().await;
    let proxy = Arc::new(proxy);
    let app = books.app(
        layer,
        async move |mut transaction: Transaction, key: Idempotency| {
            let id = insert(&mut transaction).await;
            if key.attempt() == 1 {
                proxy.silence();
                run(&mut transaction, "SELECT 1").await.ok();
            }
            id
        },
    );
    assert_eq!(send(&app, "key").await, "503 store_unavailable");
    eventually("the retry runs", async || {
        send(&app, "key").await == "200 2"
    })
    .await;
    assert_eq!(books.starts_and_entries().await, (2, 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_statement_may_run_for_longer_than_a_silence() {
    let (books, _proxy, layer) = behind_a_proxy().await;
    let app = books.app(layer, async |mut transaction: Transaction| {
        run(&mut transaction, "SELECT pg_sleep(4)").await.unwrap();
        insert(&mut transaction).await
    });
    assert_eq!(send(&app, "key").await, "200 1");
}

#[tokio::test]
async fn asking_a_clone_for_the_connection_while_holding_it_is_an_error_that_says_so() {
    let books = Books::new().await;
    let app = books.app(books.layer(), async |mut first: Transaction| {
        let mut second = first.clone();
        let _held = first.connection().await.unwrap();
        second.connection().await.unwrap_err().to_string()
    });
    let answer = send(&app, "key").await;
    assert!(
        answer.contains("a clone of this `Transaction` holds its connection"),
        "{answer}"
    );
}

#[tokio::test]
async fn clones_that_each_use_the_connection_take_turns() {
    let books = Books::new().await;
    let app = books.app(books.layer(), async |mut first: Transaction| {
        let mut second = first.clone();
        let (slept, id) =
            tokio::join!(run(&mut first, "SELECT pg_sleep(3.5)"), insert(&mut second));
        slept.unwrap();
        id
    });
    assert_eq!(send(&app, "key").await, "200 1");
}
