//! What requests and steps cost in round trips, in bytes on the wire, and in the server's log.

use std::sync::Arc;

use axum::http::StatusCode;
use base64::{Engine, prelude::BASE64_STANDARD};
use futures_util::future::join_all;
use test_servers::{Postgres, Proxy};
use tokio::sync::Barrier;
use tower::BoxError;
use tower_idempotency::{
    IdempotencyLayer, PostgresStore, Scope, Step, Steps,
    job::{Job, Jobs},
    store::{Purpose, Written},
};

use crate::{
    SERVER, commit_step, select,
    sql::{HOUR, acquire, claim, eventually},
    store_behind,
    transaction::{Books, create, send},
};

/// A store whose round trips the proxy counts.
async fn counted() -> (Proxy, Books) {
    let (proxy, url) = (Proxy::start(SERVER.port()), SERVER.create_database());
    let store = store_behind(&proxy, &url).await;
    (proxy, Books::with_store(store, &url).await)
}

/// The round trips of `work`, once its statements are prepared and the first purge has had its turns.
/// It is given a new key each time.
async fn round_trips(proxy: &Proxy, work: impl AsyncFn(&str)) -> u64 {
    for key in ["a", "b", "c", "d"] {
        work(key).await;
    }
    let before = proxy.round_trips();
    work("counted").await;
    proxy.round_trips() - before
}

fn jobs(store: &PostgresStore) -> Jobs {
    let jobs = Jobs::new(store.clone(), "").resumable();
    jobs.lock_timeout(HOUR).store_timeout(HOUR)
}

async fn no_work(_: Step) -> Result<(), BoxError> {
    Ok(())
}

#[tokio::test]
async fn a_first_request_is_two_statements_and_a_replay_one() {
    // A released key keeps its row, which its next claim meets and then overwrites.
    for (status, retry, of_retry) in [
        (StatusCode::CREATED, "201 replayed", 1),
        (StatusCode::TOO_MANY_REQUESTS, "429", 3),
    ] {
        let (proxy, books) = counted().await;
        let layer = IdempotencyLayer::new(books.store.clone(), Scope::global());
        let app = books.app(
            layer.lock_timeout(HOUR).store_timeout(HOUR),
            async move || status,
        );
        let first = async |key: &str| assert_eq!(send(&app, key).await, status.as_str());
        assert_eq!(round_trips(&proxy, first).await, 2, "{status}");
        let again = async |key: &str| assert_eq!(send(&app, key).await, retry);
        assert_eq!(round_trips(&proxy, again).await, of_retry);
    }
}

#[tokio::test]
async fn a_renewal_is_one_statement() {
    let ((proxy, books), owner) = (counted().await, claim("key"));
    acquire(&books.store, &owner).await;
    let renew = async |_: &str| {
        let renewed = owner.write(&books.store, owner.holding(Purpose::Renew));
        assert_eq!(renewed.await.unwrap(), Written::Yes);
    };
    assert_eq!(round_trips(&proxy, renew).await, 1);
}

#[tokio::test]
async fn a_run_step_is_two_statements_and_a_transaction_step_one_besides_its_own() {
    let (proxy, books) = counted().await;
    let jobs = jobs(&books.store);
    let ran = jobs.run("key", [], async |job: Job| {
        let steps = job.steps();
        let run = async |name: &str| steps.run(name, no_work).await.unwrap();
        let transaction = async |name: &str| {
            let work =
                async |step| commit_step(books.pool.begin().await?, &step, name.into()).await;
            steps.transaction(&name.to_uppercase(), work).await.unwrap();
        };
        let counts = [
            round_trips(&proxy, run).await,
            round_trips(&proxy, transaction).await,
        ];
        Ok::<_, BoxError>(counts)
    });
    assert_eq!(ran.await.unwrap().into_value(), [2, 1]);
}

#[tokio::test]
async fn the_steps_of_concurrent_requests_share_statements() {
    let (proxy, books) = counted().await;
    let layer = IdempotencyLayer::new(books.store.clone(), Scope::global()).resumable();
    let together = Arc::new(Barrier::new(20));
    let layer = layer.lock_timeout(HOUR).store_timeout(HOUR);
    let app = books.app(layer, async move |steps: Steps| {
        for name in ["one", "two", "three"] {
            together.wait().await;
            steps.run(name, no_work).await.unwrap();
        }
    });
    let twenty = async |prefix: &str| {
        let answers = join_all((0..20).map(async |n| send(&app, &format!("{prefix}{n}")).await));
        assert_eq!(answers.await, ["200"; 20]);
    };
    // These are 160 writes. However slow the store, the layer sends it four of a kind at a time.
    let round_trips = round_trips(&proxy, twenty).await;
    assert!(round_trips <= 48, "{round_trips}");
}

#[tokio::test]
async fn a_request_transaction_adds_six_round_trips_and_its_fold_one_after_the_answer() {
    let (proxy, books) = counted().await;
    let app = books.app(books.layer(), create);
    let first = async |key: &str| {
        let before = proxy.round_trips();
        assert!(send(&app, key).await.starts_with("201"));
        let until_the_answer = proxy.round_trips() - before;
        let is_back = async || books.store.pool().num_idle() == 1;
        eventually("the connection is back in the pool", is_back).await;
        eventually("it is folded", async || books.unfolded().await == 0).await;
        // It follows the fold on the store's one connection, and so that has been answered.
        assert!(send(&app, key).await.ends_with("replayed"));
        assert!(
            key != "counted" || until_the_answer == 7,
            "{until_the_answer}"
        );
    };
    // The claim, the handler's statement and the replay are the other three.
    assert_eq!(round_trips(&proxy, first).await, 10);
}

#[tokio::test]
async fn a_hundred_steps_move_and_log_at_most_fifteen_times_the_bytes_of_ten() {
    // The log is the whole server's, so no other test may share it.
    let server = Postgres::start_with(&["autovacuum=off"]);
    let proxy = Proxy::start(server.port());
    let store = store_behind(&proxy, &server.url()).await;
    let (pool, jobs) = (store.pool(), jobs(&store).max_response_body(2 << 20));
    let incompressible = || BASE64_STANDARD.encode(rand::random::<[u8; 7500]>());
    let logged = async || {
        let position = select(pool, "SELECT pg_current_wal_insert_lsn() - '0/0'");
        position.await.parse::<u64>().unwrap()
    };
    for kind in ["run", "transaction"] {
        let moved_and_logged = async |count: u32| {
            let before = [proxy.bytes(), logged().await];
            let ran = jobs.run(format!("{count} {kind}"), [], async |job: Job| {
                let steps = job.steps();
                for name in (0..count).map(|n| n.to_string()) {
                    let run = async |_| Ok::<_, BoxError>(incompressible());
                    let commit =
                        async |it| commit_step(pool.begin().await?, &it, incompressible()).await;
                    match kind {
                        "run" => steps.run(&name, run).await?,
                        _ => steps.transaction(&name, commit).await?,
                    };
                }
                Ok::<_, BoxError>(())
            });
            ran.await.unwrap();
            [proxy.bytes() - before[0], logged().await - before[1]]
        };
        // The first steps prepare statements, and log whole pages.
        moved_and_logged(5).await;
        let (ten, hundred) = (moved_and_logged(10).await, moved_and_logged(100).await);
        println!("{kind}: 10 steps moved and logged {ten:?} bytes, and 100 steps {hundred:?}");
        for (ten, hundred) in ten.into_iter().zip(hundred) {
            assert!(
                hundred > 1_000_000 && hundred <= 15 * ten,
                "{kind}: {ten}, {hundred}"
            );
        }
    }
}
