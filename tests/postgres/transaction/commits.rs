//! Commits that fail, and commits whose reply is lost.

use axum::Router;
use test_servers::{Proxy, ProxyMode};
use tokio::task::JoinHandle;
use tower_idempotency::OnAbandoned;

use super::{Books, answer, create, request, send, spawn};
use crate::{execute, sql::eventually};

/// Makes each commit wait for an advisory lock, and then fail if its entry's id is `failing`.
pub(super) async fn intercept_commits(books: &Books, failing: u32) {
    let trigger = format!(
        "CREATE FUNCTION at_commit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            PERFORM pg_advisory_xact_lock(1);
            ASSERT NEW.id <> {failing};
            RETURN NULL;
        END $$;
        CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON entries INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION at_commit()"
    );
    execute(&books.pool, &trigger).await;
}

#[tokio::test]
async fn a_failed_commit_under_rerun_is_a_503_and_the_retry_runs() {
    let books = Books::new().await;
    intercept_commits(&books, 1).await;
    let app = books.app(books.layer().on_abandoned(OnAbandoned::Rerun), create);
    assert_eq!(send(&app, "key").await, "503 store_unavailable");
    assert_eq!(send(&app, "key").await, "201 2");
    assert_eq!(send(&app, "key").await, "201 2 replayed");
    assert_eq!(books.starts_and_entries().await, (2, 1));
}

#[tokio::test]
async fn a_failed_commit_under_refuse_leaves_the_claim_abandoned() {
    let books = Books::new().await;
    intercept_commits(&books, 1).await;
    let app = books.app(books.layer(), create);
    assert_eq!(send(&app, "key").await, "500 outcome_unknown");
    assert_eq!(send(&app, "key").await, "500 outcome_unknown");
    assert_eq!(books.starts_and_entries().await, (1, 0));
}

#[tokio::test]
async fn a_failed_commit_without_a_key_is_a_503() {
    let books = Books::new().await;
    intercept_commits(&books, 1).await;
    let app = books.app(books.layer(), create);
    assert_eq!(answer(&app, request(None)).await, "503 store_unavailable");
    assert_eq!(books.starts_and_entries().await, (1, 0));
}

/// Holds each [intercepted](intercept_commits) commit back until it ends.
pub(super) async fn gate(books: &Books) -> sqlx::PgTransaction<'static> {
    let gate = (books.pool).begin_with("BEGIN; SELECT pg_advisory_xact_lock(1)");
    gate.await.unwrap()
}

/// A request whose `COMMIT` has reached the server through a proxy, and is held there.
struct HeldCommit {
    books: Books,
    app: Router,
    proxy: Proxy,
    answer: JoinHandle<String>,
    gate: sqlx::Transaction<'static, sqlx::Postgres>,
}

impl HeldCommit {
    async fn new(key: Option<&'static str>, failing: u32) -> Self {
        let mut books = Books::new().await;
        intercept_commits(&books, failing).await;
        let proxy = books.add_a_proxy().await;
        let app = books.app(books.layer().on_abandoned(OnAbandoned::Rerun), create);
        let gate = gate(&books).await;
        let client = app.clone();
        let answer = tokio::spawn(async move { answer(&client, request(key)).await });
        waits_for(&books, "advisory").await;
        Self {
            books,
            app,
            proxy,
            answer,
            gate,
        }
    }
}

pub(super) async fn waits_for(books: &Books, lock: &str) {
    let condition = format!("wait_event = '{lock}'");
    eventually(&condition, async || {
        books.sessions_where(&condition).await == 1
    })
    .await;
}

#[tokio::test]
async fn after_a_lost_reply_the_commit_is_waited_out_and_its_response_sent() {
    let held = HeldCommit::new(Some("key"), 0).await;
    held.proxy.cut();
    waits_for(&held.books, "transactionid").await;
    assert!(!held.answer.is_finished());
    held.gate.rollback().await.unwrap();
    assert_eq!(held.answer.await.unwrap(), "201 1");
    assert_eq!(send(&held.app, "key").await, "201 1 replayed");
    assert_eq!(held.books.starts_and_entries().await, (1, 1));
}

#[tokio::test]
async fn after_a_lost_reply_a_commit_that_failed_never_replays() {
    let held = HeldCommit::new(Some("key"), 1).await;
    held.proxy.cut();
    waits_for(&held.books, "transactionid").await;
    held.gate.rollback().await.unwrap();
    assert_eq!(held.answer.await.unwrap(), "503 store_unavailable");
    assert_eq!(send(&held.app, "key").await, "201 2");
    assert_eq!(held.books.starts_and_entries().await, (2, 1));
}

#[tokio::test]
async fn a_lost_reply_and_an_unreachable_database_give_503_and_no_later_completion() {
    for (failing, retry, entries) in [(0, "201 1 replayed", 1), (1, "409 request_in_progress", 0)] {
        let held = HeldCommit::new(Some("key"), failing).await;
        held.proxy.set_mode(ProxyMode::Refuse);
        assert_eq!(held.answer.await.unwrap(), "503 store_unavailable");
        held.proxy.set_mode(ProxyMode::Forward);
        held.gate.rollback().await.unwrap();
        // An idle session still shows its last statement, and a pooler keeps its sessions open.
        let committing = "query = 'COMMIT' AND state = 'active'";
        let has_ended = async || held.books.sessions_where(committing).await == 0;
        eventually("the commit has ended", has_ended).await;
        assert_eq!(send(&held.app, "key").await, retry);
        assert_eq!(held.books.starts_and_entries().await, (1, entries));
    }
}

#[tokio::test]
async fn a_lost_reply_without_a_key_is_an_unknown_outcome() {
    let held = HeldCommit::new(None, 0).await;
    held.proxy.cut();
    assert_eq!(held.answer.await.unwrap(), "500 outcome_unknown");
}

#[tokio::test]
async fn a_client_that_hangs_up_does_not_stop_the_commit() {
    let held = HeldCommit::new(Some("key"), 0).await;
    held.answer.abort();
    assert!(held.answer.await.unwrap_err().is_cancelled());
    assert_eq!(
        spawn(&held.app, "key").await.unwrap(),
        "409 request_in_progress"
    );
    held.gate.rollback().await.unwrap();
    eventually("it replays", async || {
        send(&held.app, "key").await == "201 1 replayed"
    })
    .await;
    assert_eq!(held.books.starts_and_entries().await, (1, 1));
}
