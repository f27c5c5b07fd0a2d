//! A response commits as an entry, and is folded into its row's head after the answer.

use std::{sync::Arc, time::Duration};

use axum::{Router, http::Response};
use tower_idempotency::{
    IdempotencyLayer, Isolation, OnAbandoned, Scope, Transaction, resolve,
    store::{Filter, Forget, KeyState, StoreAdmin},
};

use super::{Books, create, insert, send, wrapper::Wrapper};
use crate::{
    execute, let_leases_lapse, select,
    sql::{HOUR, eventually},
};

const SECRET: &str = "SELECT count(*) FROM ( \
        SELECT head FROM idempotency_records UNION ALL SELECT value FROM idempotency_records_entries \
    ) AS stored WHERE position('secret' IN head) > 0";

/// A database in which a process died right after its commit, and an app that would run the key again.
async fn after_a_crash() -> (Books, Router) {
    let books = Books::new().await;
    let dying = Wrapper::new(&books, |write| write.purpose.starts_work());
    let layer = IdempotencyLayer::new(dying, Scope::global()).transaction(Isolation::default());
    let layer = layer.lock_timeout(HOUR).store_timeout(HOUR);
    let app = books.app(layer, async |mut transaction: Transaction| {
        insert(&mut transaction).await;
        "secret"
    });
    assert_eq!(send(&app, "key").await, "200 secret");
    let rerunning = books.app(books.layer().on_abandoned(OnAbandoned::Rerun), create);
    (books, rerunning)
}

#[tokio::test]
async fn a_response_is_folded_and_then_lasts_for_its_ttl() {
    let books = Books::new().await;
    let app = books.app(books.layer().ttl(5 * HOUR), create);
    assert_eq!(send(&app, "key").await, "201 1");
    eventually("it is folded", async || books.unfolded().await == 0).await;
    assert_eq!(send(&app, "key").await, "201 1 replayed");
    let record = books.record().await;
    let life = record.expires_at.duration_since(record.claimed_at).unwrap();
    assert!(
        life.abs_diff(5 * HOUR) < Duration::from_mins(10),
        "{life:?}"
    );
}

#[tokio::test]
async fn a_fold_does_not_store_a_response_whose_commit_was_lost() {
    let books = Books::new().await;
    // As after a failover to a replica that has the claim and lacks the commit.
    let lose = "CREATE FUNCTION lose() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN DELETE FROM entries; DELETE FROM idempotency_records_entries; RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER lost AFTER INSERT ON entries INITIALLY DEFERRED
            FOR EACH ROW WHEN (NEW.id = 1) EXECUTE FUNCTION lose()";
    execute(&books.pool, lose).await;
    let store = Arc::new(books.store.clone());
    let layer = IdempotencyLayer::new(Arc::clone(&store), Scope::global());
    let layer = layer.transaction(Isolation::default()).store_timeout(HOUR);
    assert_eq!(send(&books.app(layer, create), "key").await, "201 1");
    eventually("the fold has ended", async || {
        Arc::strong_count(&store) == 1
    })
    .await;

    let_leases_lapse(&books.pool).await;
    let rerunning = books.app(books.layer().on_abandoned(OnAbandoned::Rerun), create);
    assert_eq!(send(&rerunning, "key").await, "201 2");
    assert_eq!(books.starts_and_entries().await, (2, 1));
}

#[tokio::test]
async fn a_response_that_was_never_folded_replays_and_lists_as_completed() {
    let (books, app) = after_a_crash().await;
    for _ in ["under its lease", "after it"] {
        assert_eq!(send(&app, "key").await, "200 secret replayed");
        for (state, count) in [
            (KeyState::Running, 0),
            (KeyState::Abandoned, 0),
            (KeyState::Completed, 1),
        ] {
            let page = books
                .store
                .list(&Filter::new().with_state(state), None)
                .await;
            assert_eq!(page.unwrap().entries.len(), count, "{state:?}");
        }
        let seen = books.record().await;
        assert!(seen.record.response().is_some() && seen.steps.is_none());
        let_leases_lapse(&books.pool).await;
    }
    assert_eq!(books.unfolded().await, 1);
    assert_eq!(books.starts_and_entries().await, (1, 1));
}

#[tokio::test]
async fn an_operator_cannot_take_a_response_that_was_never_folded_for_abandoned() {
    let (books, app) = after_a_crash().await;
    let_leases_lapse(&books.pool).await;
    let (store, seen) = (&books.store, books.record().await);
    assert!(!resolve(store, &seen, Response::new("other")).await.unwrap());
    let abandoned = Forget::If(KeyState::Abandoned);
    assert!(
        !store
            .forget(&seen.key.storage_key(), abandoned)
            .await
            .unwrap()
    );
    assert_eq!(send(&app, "key").await, "200 secret replayed");
}

#[tokio::test]
async fn a_response_that_was_never_folded_is_erased_whole() {
    let (books, app) = after_a_crash().await;
    assert_eq!(select(&books.pool, SECRET).await, "1");
    assert_eq!(books.store.erase_all(&Filter::new()).await.unwrap(), 1);
    assert_eq!(select(&books.pool, SECRET).await, "0");
    assert_eq!(send(&app, "key").await, "500 response_erased");
    assert_eq!(books.starts_and_entries().await, (1, 1));
}

#[tokio::test]
async fn a_response_that_was_never_folded_is_forgotten_whole() {
    let (books, app) = after_a_crash().await;
    let key = books.record().await.key.storage_key();
    assert!(books.store.forget(&key, Forget::Always).await.unwrap());
    assert_eq!(select(&books.pool, SECRET).await, "0");
    assert_eq!(send(&app, "key").await, "201 2");
    assert_eq!(send(&app, "key").await, "201 2 replayed");
}
