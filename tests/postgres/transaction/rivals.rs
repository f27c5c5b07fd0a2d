//! What else happens to a key while its transaction has passed the fence and is committing.

use std::time::Duration;

use axum::{Router, http::Response};
use futures_util::future::join_all;
use tower_idempotency::{
    Isolation, OnAbandoned, resolve,
    store::{Entry, Forget, KeyState, StoreAdmin},
};

use super::{
    Books, LEVELS,
    commits::{gate, intercept_commits, waits_for},
    create, send, spawn,
};
use crate::{
    execute, let_leases_lapse, serializable_database, sql::eventually, until_all_are_renewed,
};

/// Another instance, whose retries would run an abandoned key.
fn rerunning(books: &Books, level: Isolation) -> Router {
    let layer = books.layer().transaction(level);
    books.app(layer.on_abandoned(OnAbandoned::Rerun), create)
}

/// Runs `rival` on a key that looks abandoned while its commit is under way, and checks that it
/// waits for that. The commit fails if `failing` is 1. Returns the rival's outcome.
async fn race<T>(
    books: &Books,
    level: Isolation,
    failing: u32,
    rival: impl AsyncFnOnce(Entry) -> T,
) -> T {
    intercept_commits(books, failing).await;
    let (gate, first) = (gate(books).await, spawn(&rerunning(books, level), "key"));
    waits_for(books, "advisory").await;
    let_leases_lapse(&books.pool).await;
    let seen = books.record().await;
    assert_eq!(seen.record.state(), KeyState::Abandoned);

    let (outcome, ()) = tokio::join!(rival(seen), async {
        waits_for(books, "transactionid").await;
        gate.rollback().await.unwrap();
    });
    assert_eq!(first.await.unwrap() == "201 1", failing != 1);
    outcome
}

#[tokio::test]
async fn a_takeover_waits_for_the_commit_and_replays_its_response() {
    for level in LEVELS {
        let books = Books::new().await;
        let retry = async |_| send(&rerunning(&books, level), "key").await;
        assert_eq!(race(&books, level, 0, retry).await, "201 1 replayed");
        assert_eq!(books.starts_and_entries().await, (1, 1), "{level:?}");
    }
}

#[tokio::test]
async fn a_takeover_waits_for_a_commit_that_fails_and_then_runs() {
    for level in LEVELS {
        let books = Books::new().await;
        let retry = async |_| send(&rerunning(&books, level), "key").await;
        assert_eq!(race(&books, level, 1, retry).await, "201 2");
        assert_eq!(books.starts_and_entries().await, (2, 1), "{level:?}");
    }
}

#[tokio::test]
async fn erasing_waits_for_the_commit_and_removes_its_response() {
    for level in LEVELS {
        let books = Books::new().await;
        let erase = async |seen: Entry| books.store.erase(&seen.key.storage_key()).await;
        assert!(race(&books, level, 0, erase).await.unwrap());
        assert_eq!(books.unfolded().await, 0);
        let retry = send(&rerunning(&books, level), "key").await;
        assert_eq!(retry, "500 response_erased", "{level:?}");
    }
}

#[tokio::test]
async fn forgetting_waits_for_the_commit_and_finds_the_key_completed() {
    for level in LEVELS {
        for (when, is_forgotten, retry) in [
            (Forget::If(KeyState::Abandoned), false, "201 1 replayed"),
            (Forget::Always, true, "201 2"),
        ] {
            let books = Books::new().await;
            let forget =
                async |seen: Entry| books.store.forget(&seen.key.storage_key(), when).await;
            assert_eq!(race(&books, level, 0, forget).await.unwrap(), is_forgotten);
            assert_eq!(send(&rerunning(&books, level), "key").await, retry);
        }
    }
}

#[tokio::test]
async fn resolving_waits_for_the_commit_and_loses_to_it() {
    for level in LEVELS {
        let books = Books::new().await;
        let answer = async |seen| resolve(&books.store, &seen, Response::new("no entry")).await;
        assert!(!race(&books, level, 0, answer).await.unwrap());
        let retry = send(&rerunning(&books, level), "key").await;
        assert_eq!(retry, "201 1 replayed", "{level:?}");
    }
}

#[tokio::test]
async fn renewals_and_duplicates_do_not_wait_for_the_commit() {
    for level in LEVELS {
        let books = Books::new().await;
        intercept_commits(&books, 0).await;
        let layer = books.layer().transaction(level);
        let app = books.app(layer.lock_timeout(Duration::from_secs(5)), create);
        let (gate, first) = (gate(&books).await, spawn(&app, "key"));
        waits_for(&books, "advisory").await;
        until_all_are_renewed(&books.pool).await;
        let duplicate = send(&rerunning(&books, level), "key").await;
        assert_eq!(duplicate, "409 request_in_progress");
        gate.rollback().await.unwrap();
        assert_eq!(first.await.unwrap(), "201 1", "{level:?}");
    }
}

#[tokio::test]
async fn serializable_transactions_for_different_keys_do_not_conflict() {
    let books = Books::in_database(serializable_database()).await;
    intercept_commits(&books, 0).await;
    let app = books.app(books.layer().transaction(Isolation::Serializable), create);
    // In the second round the planner knows that the tables are small, and reads them whole.
    for round in ["first", "second"] {
        let gate = gate(&books).await;
        let answers = join_all((0..8).map(async |n| send(&app, &format!("{round}{n}")).await));
        let (answers, ()) = tokio::join!(answers, async {
            let held = async || books.sessions_where("wait_event = 'advisory'").await == 8;
            eventually("all have passed the fence", held).await;
            gate.rollback().await.unwrap();
        });
        assert!(
            answers.iter().all(|it| it.starts_with("201")),
            "{answers:?}"
        );
        execute(&books.pool, "ANALYZE").await;
    }
    assert_eq!(books.starts_and_entries().await, (16, 16));
}
