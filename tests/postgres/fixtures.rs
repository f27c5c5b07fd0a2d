//! Data that an earlier version stored. A fixture is never rewritten: a new format adds another.

#[path = "../sql/resumable.rs"]
mod resumable;

use std::sync::Arc;

use axum::{Router, routing::post};
use futures_util::FutureExt;
use resumable::Checkout;
use tower_idempotency::{Isolation, PostgresStore, Step, Transaction};

use crate::{SERVER, commit_step, sql::fixture, store};

pub(crate) const V1: &str = include_str!("fixtures/v1.sql");
pub(crate) const V2: &str = include_str!("fixtures/v2.sql");

async fn store_with(fixture: &str) -> PostgresStore {
    let url = SERVER.create_database();
    SERVER.psql(&url, fixture);
    PostgresStore::connect(url).await.unwrap()
}

fn in_transaction(store: &PostgresStore) -> Router {
    let layer = fixture::layer(store.clone()).transaction(Isolation::default());
    let handler = async |mut transaction: Transaction| {
        transaction.connection().await.unwrap();
    };
    Router::new().route("/committed", post(handler).layer(layer))
}

fn checkout(store: &PostgresStore) -> Checkout {
    let pool = store.pool().clone();
    Checkout::new(Some(Arc::new(move |step: Step| {
        let pool = pool.clone();
        async move { commit_step(pool.begin().await?, &step, step.key().to_owned()).await }.boxed()
    })))
}

pub(crate) async fn assert_has_v1(store: PostgresStore) {
    let committed = fixture::send(&in_transaction(&store), "committed").await;
    assert_eq!(committed.headers()["idempotency-replayed"], "true");
    fixture::assert_replays(store).await;
}

pub(crate) async fn assert_has_v2(store: PostgresStore) {
    checkout(&store).assert_lists(store.clone()).await;
    checkout(&store).assert_resumes(store).await;
}

#[tokio::test]
async fn data_stored_in_format_1_replays() {
    assert_has_v1(store_with(V1).await).await;
}

#[tokio::test]
async fn data_stored_in_format_2_lists_resumes_and_replays() {
    assert_has_v2(store_with(V2).await).await;
}

#[tokio::test]
async fn the_fixtures_requests_get_the_same_answers_in_the_current_format() {
    let (first, second) = (store().await, store().await);
    fixture::write(first.clone()).await;
    let committed = fixture::send(&in_transaction(&first), "committed").await;
    assert_eq!(committed.status(), 200);
    assert_has_v1(first).await;

    checkout(&second).write(second.clone()).await;
    assert_has_v2(second).await;
}
