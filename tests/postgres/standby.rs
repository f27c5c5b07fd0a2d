//! A commit that a standby lacks. It can be read once its wait for that has been cut short.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use axum::{Router, http::StatusCode};
use sqlx::PgPool;
use test_servers::PostgresPair;
use tokio::{sync::Barrier, task::JoinHandle, time::sleep};
use tower::BoxError;
use tower_idempotency::{
    IdempotencyLayer, OnAbandoned, PostgresStore, Scope, Steps, Transaction,
    store::{Filter, StoreAdmin},
};

use crate::{
    commit_step,
    durability::assert_refused,
    select,
    sql::{HOUR, claim, eventually, finish},
    transaction::{Books, create, insert, send},
};

const WAITING: &str = "FROM pg_stat_activity WHERE wait_event = 'SyncRep'";

async fn books(pair: &PostgresPair) -> Books {
    let url = pair.primary.url();
    let builder = PostgresStore::builder().purge_interval(HOUR);
    Books::with_store(builder.connect(&url).await.unwrap(), &url).await
}

fn spawn(app: &Router, key: &'static str) -> JoinHandle<String> {
    let app = app.clone();
    tokio::spawn(async move { send(&app, key).await })
}

/// Waits until a commit waits for the standby, and checks that `answer` has not come instead.
async fn until_a_commit_waits<T: std::fmt::Debug>(pool: &PgPool, answer: &mut JoinHandle<T>) {
    let count = format!("SELECT count(*) {WAITING}");
    tokio::select! {
        answer = answer => panic!("answered {answer:?} without the standby"),
        () = eventually("a commit waits", async || select(pool, &count).await != "0") => {}
    }
}

/// Cuts the waiting commits short, and returns once their processes have gone.
async fn terminate(pool: &PgPool) {
    let end = format!("SELECT bool_and(pg_terminate_backend(pid, 60000)) {WAITING}");
    assert_eq!(select(pool, &end).await, "true");
}

/// The same, but each reports success. The store can suspect that only of a long wait.
async fn cancel(pool: &PgPool) {
    sleep(Duration::from_millis(1100)).await;
    let cancel = format!("SELECT max(query_start) FILTER (WHERE pg_cancel_backend(pid)) {WAITING}");
    let latest = select(pool, &cancel).await;
    let left = format!("SELECT count(*) {WAITING} AND query_start <= '{latest}'");
    eventually("it has ended", async || select(pool, &left).await == "0").await;
}

/// Sends a request whose handler meets `gate` twice, and stops the standby in between.
async fn send_and_stop_standby(
    pair: &mut PostgresPair,
    app: &Router,
    gate: &Barrier,
    key: &'static str,
) -> JoinHandle<String> {
    let answer = spawn(app, key);
    gate.wait().await;
    pair.standby.stop();
    gate.wait().await;
    answer
}

fn gated_transaction(books: &Books, gate: &Arc<Barrier>) -> Router {
    let gate = Arc::clone(gate);
    books.app(books.layer(), async move |mut transaction: Transaction| {
        gate.wait().await;
        gate.wait().await;
        insert(&mut transaction).await
    })
}

#[tokio::test(flavor = "multi_thread")]
async fn a_request_transaction_that_the_standby_lacks_is_neither_answered_nor_replayed() {
    let (mut pair, gate) = (PostgresPair::start(), Arc::new(Barrier::new(2)));
    let books = books(&pair).await;
    let app = gated_transaction(&books, &gate);
    let mut answer = send_and_stop_standby(&mut pair, &app, &gate, "key").await;
    until_a_commit_waits(&books.pool, &mut answer).await;
    terminate(&books.pool).await;
    assert_eq!(books.starts_and_entries().await, (1, 1));
    until_a_commit_waits(&books.pool, &mut answer).await;

    let other = PostgresStore::connect(pair.primary.url()).await.unwrap();
    let other = IdempotencyLayer::new(other, Scope::global()).transaction(Default::default());
    let other = other.on_abandoned(OnAbandoned::Rerun);
    let impatient = books.app(
        other.clone().store_timeout(Duration::from_millis(500)),
        create,
    );
    assert_eq!(send(&impatient, "key").await, "503 store_unavailable");
    assert!(!answer.is_finished());

    pair.standby.restart();
    assert_eq!(answer.await.unwrap(), "200 1");
    let patient = books.app(other.store_timeout(HOUR), create);
    assert_eq!(send(&patient, "key").await, "200 1 replayed");
    assert_eq!(books.starts_and_entries().await, (1, 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_step_that_was_only_found_by_reading_waits_for_the_standby() {
    let (mut pair, gate) = (PostgresPair::start(), Arc::new(Barrier::new(2)));
    let (books, went_on) = (books(&pair).await, Arc::new(AtomicBool::new(false)));
    let layer = IdempotencyLayer::new(books.store.clone(), Scope::global()).resumable();
    let shared = (books.pool.clone(), Arc::clone(&gate), Arc::clone(&went_on));
    let layer = layer.store_timeout(HOUR).lock_timeout(HOUR);
    let app = books.app(layer, async move |steps: Steps| {
        let (pool, gate, went_on) = shared;
        gate.wait().await;
        gate.wait().await;
        let step = steps.transaction("step", async |step| {
            commit_step(pool.begin().await?, &step, "done".into()).await
        });
        let done = step.await.map_err(|_: BoxError| StatusCode::BAD_GATEWAY);
        went_on.store(true, SeqCst);
        done
    });
    let mut answer = send_and_stop_standby(&mut pair, &app, &gate, "key").await;
    until_a_commit_waits(&books.pool, &mut answer).await;
    cancel(&books.pool).await;
    until_a_commit_waits(&books.pool, &mut answer).await;
    assert!(!went_on.load(SeqCst));
    pair.standby.restart();
    assert_eq!(answer.await.unwrap(), "200 done");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_whose_long_wait_was_cancelled_is_not_acknowledged() {
    let (mut pair, gate) = (PostgresPair::start(), Arc::new(Barrier::new(2)));
    let books = books(&pair).await;
    let app = gated_transaction(&books, &gate);
    let mut answer = send_and_stop_standby(&mut pair, &app, &gate, "key").await;
    let store = books.store.clone();
    let mut claimed = tokio::spawn(async move { claim("other").start(&store).await });
    let count = format!("SELECT count(*) {WAITING}");
    let both_wait = async || select(&books.pool, &count).await == "2";
    eventually("both commits wait", both_wait).await;

    cancel(&books.pool).await;
    tokio::select! {
        answer = &mut answer => panic!("answered {answer:?} without the standby"),
        claimed = &mut claimed => panic!("answered {claimed:?} without the standby"),
        () = eventually("both wait again", both_wait) => {}
    }
    pair.standby.restart();
    assert_eq!(answer.await.unwrap(), "200 1");
    assert_eq!(
        claimed.await.unwrap().unwrap(),
        tower_idempotency::store::Written::Yes
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_primary_that_waits_for_none_of_its_standbys_is_refused() {
    let pair = PostgresPair::start_asynchronous();
    let (url, password) = (pair.primary.url(), test_servers::Postgres::PASSWORD);
    let role =
        format!("CREATE ROLE app LOGIN PASSWORD '{password}'; GRANT ALL ON SCHEMA public TO app");
    pair.primary.psql(&url, &role);
    let url = url.replace("//postgres:", "//app:");
    assert_refused(
        PostgresStore::connect(&url).await,
        "synchronous_standby_names",
    );
    let store = PostgresStore::connect(format!("{url}?accept_loss=true")).await;
    finish(&store.unwrap(), &claim("key")).await;

    // Reading a standby loses nothing.
    let reader = PostgresStore::builder().create_if_missing(false);
    eventually("the standby can be listed", async || {
        let store = reader.clone().connect(pair.standby.url()).await;
        store.is_ok() && store.unwrap().list(&Filter::new(), None).await.is_ok()
    })
    .await;
}
