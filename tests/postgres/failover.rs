//! A synchronous standby takes over. The proxy stands for a DNS name, which changes late.

use std::sync::Arc;

use axum::http::StatusCode;
use futures_util::future::join_all;
use parking_lot::Mutex;
use sqlx::PgPool;
use test_servers::{PostgresPair, Proxy};
use tokio::task::block_in_place;
use tower::BoxError;
use tower_idempotency::{IdempotencyLayer, PostgresStore, Scope, Steps, store::Written};

use crate::{
    commit_step, select,
    sql::{HOUR, RESPONSE, assert_replays, claim, eventually},
    transaction::{Books, create, send},
};

async fn behind_a_name() -> (PostgresPair, Proxy, Books) {
    let pair = PostgresPair::start();
    let name = Proxy::start(pair.primary.port());
    let url = name.reroute(&pair.primary.url());
    let books = Books::with_store(PostgresStore::connect(&url).await.unwrap(), &url).await;
    (pair, name, books)
}

#[tokio::test(flavor = "multi_thread")]
async fn nothing_acknowledged_is_lost_when_primaries_die_under_load() {
    let (mut pair, name, books) = behind_a_name().await;
    let acknowledged = Arc::new(Mutex::new(Vec::new()));
    let writers = [0, 1, 2, 3].map(|writer| {
        let (store, acknowledged) = (books.store.clone(), Arc::clone(&acknowledged));
        tokio::spawn(async move {
            for key in (0..).map(|n| format!("{writer} {n}")) {
                let claim = claim(&key);
                if claim.start(&store).await.is_ok()
                    && matches!(claim.complete(&store, RESPONSE).await, Ok(Written::Yes))
                {
                    acknowledged.lock().push(key);
                } else {
                    tokio::time::sleep(std::time::Duration::from_millis(50)).await;
                }
            }
        })
    });
    let more_are_written = async || {
        let enough = acknowledged.lock().len() + 50;
        eventually("more are written", async || {
            acknowledged.lock().len() >= enough
        })
        .await;
    };
    for _ in 0..2 {
        more_are_written().await;
        block_in_place(|| {
            pair.primary.kill();
            pair.fail_over();
        });
        name.set_upstream(pair.primary.port());
    }
    more_are_written().await;
    writers.iter().for_each(|writer| writer.abort());

    let keys = acknowledged.lock().clone();
    join_all(keys.iter().map(|key| assert_replays(&books.store, key))).await;
}

#[tokio::test]
async fn connections_to_the_old_primary_come_back_read_only_are_replaced() {
    let (mut pair, name, books) = behind_a_name().await;
    let app = books.app(books.layer(), create);
    assert_eq!(send(&app, "before").await, "201 1");
    pair.primary.kill();
    pair.fail_over();

    let error = claim("early").start(&books.store).await.unwrap_err();
    assert!(error.to_string().contains("read-only"), "{error}");
    // Reads succeed there, and leave the pool full of connections that cannot write.
    let on_standby = || select(books.store.pool(), "SELECT pg_is_in_recovery()");
    assert_eq!(join_all((0..5).map(|_| on_standby())).await, ["true"; 5]);

    name.set_upstream(pair.primary.port());
    assert_eq!(send(&app, "before").await, "201 1 replayed");
    for key in ["a", "b", "c"] {
        let answer = send(&app, key).await;
        assert!(answer.starts_with("201"), "{answer}");
    }
    assert_eq!(books.starts_and_entries().await, (4, 4));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_standby_that_lags_is_not_asked_whether_a_step_committed() {
    let (pair, name, books) = behind_a_name().await;
    let primary = PgPool::connect_lazy(&pair.primary.url()).unwrap();
    // It still receives the log, so commits go on.
    (pair.standby).psql(&pair.standby.url(), "SELECT pg_wal_replay_pause()");
    let (name, standby) = (Arc::new(name), pair.standby.port());
    let misled = Arc::clone(&name);
    let layer = IdempotencyLayer::new(books.store.clone(), Scope::global());
    let layer = layer.resumable().lock_timeout(HOUR).store_timeout(HOUR);
    let app = books.app(layer, async move |steps: Steps| {
        let step = steps.transaction("entry", async |step| {
            let result = commit_step(primary.begin().await?, &step, String::new()).await?;
            misled.set_upstream(standby);
            misled.cut();
            Ok::<_, BoxError>(result)
        });
        step.await.map_err(|_| StatusCode::BAD_GATEWAY)
    });

    let (answer, ()) = tokio::join!(send(&app, "key"), async {
        let refusal = "in a read-only transaction";
        eventually(refusal, async || pair.standby.log().contains(refusal)).await;
        name.set_upstream(pair.primary.port());
    });
    assert_eq!(answer, "200");
}
