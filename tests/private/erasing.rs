//! What clients, running handlers and jobs see of an erased key.

use std::{convert::Infallible, sync::Arc};

use axum::extract::Request;
use test_servers::Postgres;
use tokio::sync::Barrier;
use tower_idempotency::{
    ErrorCode, Isolation, Keyring, MemoryStore, OnAbandoned, PostgresStore, StepError, Steps,
    StoredResponse, Transaction,
    job::Jobs,
    store::{Filter, StoreAdmin},
};

use crate::{shop::*, support::*};

async fn erase_ann(store: &impl StoreAdmin) -> u64 {
    let hers = Filter::new().with_caller(ANN);
    store.erase_all(&hers).await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_callers_keys_are_refused_until_their_ttl_ends_and_no_one_elses() {
    for keyring in [None, Some(Keyring::new(OLD))] {
        let (store, charges) = (MemoryStore::new(), Charges::default());
        let layer = layer_with(store.clone(), keyring).ttl(100 * SECOND);
        let app = charges.checkout(layer);
        for request in [
            order("done"),
            failing_order("half"),
            order_of("bob", "done"),
        ] {
            app.send(request).await;
        }
        tokio::time::sleep(50 * SECOND).await;
        assert_eq!([erase_ann(&store).await, erase_ann(&store).await], [2, 0]);

        tokio::time::sleep(49 * SECOND).await;
        let without_keys = echo(layer_with(store.clone(), None).on_abandoned(OnAbandoned::Rerun));
        for app in [&app, &without_keys] {
            let another = keyed("done").header("user", "ann").with("another body");
            for request in [order("done"), order("half"), another] {
                app.send(request).await.assert_error(500, "response_erased");
            }
        }
        app.send(order_of("bob", "done"))
            .await
            .assert_replay(SECRET);
        assert_eq!((app.starts(), without_keys.starts()), (3, 0));
        let erased = entry(&store, "half").await;
        let stored = StoredResponse::from_entry(&erased).unwrap();
        assert!(matches!(stored, Some(StoredResponse::Erased { .. })));
        assert!(erased.steps.is_none() && erased.step_key("charge").is_err());

        tokio::time::sleep(2 * SECOND).await;
        app.send(order("done")).await.assert_fresh(SECRET);
    }
}

#[tokio::test(start_paused = true)]
async fn a_running_handler_answers_its_client_and_stores_nothing() {
    let store = MemoryStore::new();
    let app = App::slow(layer_with(store.clone(), None), 99 * SECOND);
    let first = app.begin(order("k")).await;
    assert_eq!(erase_ann(&store).await, 1);
    first.await.unwrap().assert_fresh("charge 1");
    app.send(order("k"))
        .await
        .assert_error(500, "response_erased");
    assert_eq!(app.starts(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_running_handler_that_releases_its_key_does_not_free_it() {
    let store = MemoryStore::new();
    let app = App::new(layer_with(store.clone(), None), async |_, _| {
        tokio::time::sleep(SECOND).await;
        http::StatusCode::TOO_MANY_REQUESTS
    });
    let first = app.begin(order("k")).await;
    erase_ann(&store).await;
    assert_eq!(first.await.unwrap().status, 429);
    app.send(order("k"))
        .await
        .assert_error(500, "response_erased");
}

#[tokio::test(start_paused = true)]
async fn a_running_checkout_starts_no_step_after_the_one_that_it_is_in() {
    let (store, started) = (MemoryStore::new(), Starts::default());
    let counter = started.clone();
    let layer = layer_with(store.clone(), None).resumable();
    let app = App::new(layer, move |_, mut request: Request| {
        let counter = counter.clone();
        async move {
            let steps: Steps = request.extensions_mut().remove().unwrap();
            for name in ["first", "second"] {
                let step = steps.run(name, async |_| {
                    counter.start();
                    tokio::time::sleep(SECOND).await;
                    Ok::<_, StepError>(SECRET.to_owned())
                });
                step.await?;
            }
            Ok::<_, StepError>(())
        }
    });
    let first = app.begin(order("k")).await;
    erase_ann(&store).await;
    first.await.unwrap().assert_error(500, "response_erased");
    assert_eq!(started.count(), 1);
    assert!(entry(&store, "k").await.steps.is_none());
}

#[tokio::test]
async fn a_running_request_transaction_rolls_back() {
    let postgres = Postgres::start();
    postgres.psql(&postgres.url(), "CREATE TABLE orders ()");
    let store = PostgresStore::connect(postgres.url()).await.unwrap();
    let layer = layer_with(store.clone(), None).transaction(Isolation::ReadCommitted);
    let meeting = Arc::new(Barrier::new(2));
    let handlers = Arc::clone(&meeting);
    let app = App::new(layer, move |_, mut request: Request| {
        let meeting = Arc::clone(&handlers);
        async move {
            let mut transaction: Transaction = request.extensions_mut().remove().unwrap();
            let mut connection = transaction.connection().await.unwrap();
            let insert = sqlx::query("INSERT INTO orders DEFAULT VALUES");
            insert.execute(&mut *connection).await.unwrap();
            meeting.wait().await;
            meeting.wait().await;
        }
    });
    let erase = async {
        meeting.wait().await;
        assert_eq!(erase_ann(&store).await, 1);
        meeting.wait().await;
    };
    let (answer, ()) = tokio::join!(app.send(order("k")), erase);
    answer.assert_error(500, "response_erased");
    assert_eq!(
        postgres.psql(&postgres.url(), "SELECT count(*) FROM orders"),
        "0"
    );
}

#[tokio::test]
async fn a_redelivered_job_is_told_why_and_does_not_run() {
    let (store, starts) = (MemoryStore::new(), Starts::default());
    let jobs = Jobs::new(store.clone(), "");
    let deliver = || jobs.run("k", "", async |_| Ok::<_, Infallible>(starts.start()));
    deliver().await.unwrap();
    let id = entry(&store, "k").await.key.storage_key();
    assert!(store.erase(&id).await.unwrap());
    let code = deliver().await.unwrap_err().code();
    assert_eq!((code, starts.count()), (Some(ErrorCode::ResponseErased), 1));
}
