//! Which requests get a transaction, and what a wrong set-up does.

use std::sync::Arc;

use axum::http::{Method, StatusCode};
use tower_idempotency::{
    IdempotencyLayer, Isolation, KeySource, MemoryStore, Scope, Store, Transaction,
};

use super::{Books, answer, create, insert, request, send, wrapper::Wrapper};
use crate::{execute, select};

const RECORDS: &str = "SELECT count(*) FROM idempotency_records";

#[tokio::test]
async fn a_request_without_a_key_gets_the_transaction_and_no_record() {
    let books = Books::new().await;
    let app = books.app(books.layer(), create);
    assert_eq!(answer(&app, request(None)).await, "201 1");

    let mut other_method = request(Some("ignored"));
    *other_method.method_mut() = Method::GET;
    assert_eq!(answer(&app, other_method).await, "201 2");

    let app = books.app(
        books.layer().or_key_from(KeySource::form_field("key")),
        create,
    );
    let mut form = request(None);
    let media_type = "application/x-www-form-urlencoded".parse().unwrap();
    form.headers_mut().insert("content-type", media_type);
    assert_eq!(answer(&app, form).await, "201 3");

    let app = books.app(books.layer(), async |mut transaction: Transaction| {
        (StatusCode::CONFLICT, insert(&mut transaction).await)
    });
    assert_eq!(answer(&app, request(None)).await, "409 4");
    assert_eq!(books.starts_and_entries().await, (4, 3));
    assert_eq!(select(&books.pool, RECORDS).await, "0");
}

#[tokio::test]
async fn a_request_without_a_key_rolls_back_when_its_client_leaves() {
    let books = Books::new().await;
    let (elsewhere, mut handles) = tokio::sync::mpsc::unbounded_channel();
    let app = books.app(books.layer(), async move |mut transaction: Transaction| {
        insert(&mut transaction).await;
        elsewhere.send(transaction).unwrap();
        std::future::pending::<()>().await;
    });
    let _stray = tokio::select! {
        answer = answer(&app, request(None)) => panic!("answered {answer}"),
        handle = handles.recv() => handle,
    };
    let rolled_back = async || books.sessions_where("state = 'idle in transaction'").await == 0;
    crate::sql::eventually("it is rolled back", rolled_back).await;
    assert_eq!(books.starts_and_entries().await, (1, 0));
}

#[tokio::test]
async fn a_request_that_runs_unprotected_gets_the_transaction_and_no_record() {
    let books = Books::new().await;
    execute(&books.pool, "DROP TABLE idempotency_records_entries").await;
    let app = books.app(
        books.layer().run_unprotected_when_store_is_down(true),
        create,
    );
    assert_eq!(send(&app, "key").await, "201 1");
    assert_eq!(books.starts_and_entries().await, (1, 1));
    assert_eq!(select(&books.pool, RECORDS).await, "0");
}

#[tokio::test]
async fn a_handler_that_never_uses_the_transaction_takes_no_connection() {
    let books = Books::new().await;
    let app = books.app(books.layer(), async |_: Transaction| "ok");
    assert_eq!(send(&app, "key").await, "200 ok");
    assert_eq!(send(&app, "key").await, "200 ok replayed");
    assert_eq!(books.store.pool().size(), 0);
}

#[tokio::test]
async fn two_clones_of_the_layer_make_one_transaction() {
    let books = Books::new().await;
    books.note_responses().await;
    let layer = books.layer();
    let app = books.app(layer.clone(), create).layer(layer);
    assert_eq!(send(&app, "key").await, "201 1");
    books.assert_committed_together().await;
    assert_eq!(answer(&app, request(None)).await, "201 2");
    assert_eq!(books.starts_and_entries().await, (2, 2));
}

#[tokio::test]
async fn the_extractor_on_a_route_that_did_not_opt_in_is_refused_and_frees_the_key() {
    let books = Books::new().await;
    let plain = IdempotencyLayer::new(books.store.clone(), Scope::global());
    assert_eq!(
        send(&books.app(plain, create), "key").await,
        "500 misconfigured"
    );
    assert_eq!(
        send(&books.app(books.layer(), create), "key").await,
        "201 1"
    );
}

#[tokio::test]
async fn a_store_behind_a_pointer_has_transactions() {
    let books = Books::new().await;
    let store: Arc<dyn Store> = Arc::new(books.store.clone());
    let layer = IdempotencyLayer::new(store, Scope::global()).transaction(Isolation::default());
    assert_eq!(send(&books.app(layer, create), "key").await, "201 1");
}

#[tokio::test]
async fn a_wrapper_can_forward_its_stores_transactions() {
    let books = Books::new().await;
    books.note_responses().await;
    let layer = IdempotencyLayer::new(Wrapper::new(&books, |_| true), Scope::global());
    let app = books.app(layer.transaction(Isolation::default()), create);
    assert_eq!(send(&app, "key").await, "201 1");
    books.assert_committed_together().await;
    assert_eq!(send(&app, "key").await, "201 1 replayed");
}

#[test]
#[should_panic = "needs a layer made with a `PostgresStore`"]
fn a_transaction_on_another_store_is_refused_at_set_up() {
    let layer = IdempotencyLayer::new(MemoryStore::new(), Scope::global());
    let _ = layer.transaction(Isolation::default());
}
