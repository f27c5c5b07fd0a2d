use std::{
    collections::BTreeSet,
    future::pending,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
    time::Duration,
};

use futures_util::{FutureExt, future::join_all};
use test_servers::{Postgres, Proxy};
use tokio::{
    sync::Notify,
    task::yield_now,
    time::{sleep, timeout},
};
use tower::BoxError;
use tower_idempotency::{
    OnAbandoned, PostgresStore,
    job::Jobs,
    store::{Filter, KeyState, StoreAdmin, StoreErrorKind, Written},
};

use crate::{
    SERVER, let_leases_lapse, select,
    sql::{HOUR, assert_replays, claim, eventually, finish},
    store, store_behind,
};

#[tokio::test]
async fn records_outlive_a_crash_and_the_first_request_after_it_succeeds() {
    let mut server = Postgres::start();
    let store = PostgresStore::connect(server.url()).await.unwrap();
    join_all((0..20).map(async |n| finish(&store, &claim(&n.to_string())).await)).await;

    server.kill();
    server.restart();
    for n in 0..20 {
        assert_replays(&store, &n.to_string()).await;
    }

    server.stop();
    let error = claim("0").start(&store).await.unwrap_err();
    assert_eq!(error.kind(), StoreErrorKind::Unavailable);
    assert!(error.to_string().contains("refused"), "{error}");
}

#[tokio::test]
async fn cut_connections_are_replaced_without_an_error() {
    let proxy = Proxy::start(SERVER.port());
    let url = proxy.reroute(&SERVER.create_database());
    let builder = PostgresStore::builder().max_connections(1);
    let store = builder.connect(url).await.unwrap();
    for n in 0..5 {
        finish(&store, &claim(&n.to_string())).await;
        proxy.cut();
    }
}

fn jobs(store: &PostgresStore) -> Jobs {
    let jobs = Jobs::new(store.clone(), "").on_abandoned(OnAbandoned::Rerun);
    jobs.lock_timeout(HOUR).store_timeout(HOUR)
}

/// Sends the claim of a job, and drops the job after `wait`, without polling it again. Returns whether
/// it had started: a thread that is preempted can find its claim answered within the first poll.
async fn drop_while_claiming(jobs: &Jobs, key: &str, wait: impl Future<Output = ()>) -> bool {
    let has_started = AtomicBool::new(false);
    let mut job = Box::pin(jobs.run(key, [], |_| {
        has_started.store(true, SeqCst);
        pending::<Result<(), BoxError>>()
    }));
    assert!(job.as_mut().now_or_never().is_none());
    wait.await;
    has_started.load(SeqCst)
}

#[tokio::test(flavor = "multi_thread")]
async fn a_release_that_races_its_own_claim_always_wins() {
    let store = store().await;
    let jobs = jobs(&store);
    let mut started = BTreeSet::new();
    for key in 0..300 {
        let wait = async {
            for _ in 0..key % 10 {
                yield_now().await;
            }
        };
        if drop_while_claiming(&jobs, &key.to_string(), wait).await {
            started.insert(key.to_string());
        }
    }
    jobs.drain().await;
    let page = store.list(&Filter::new(), None).await.unwrap();
    let left = page.entries.iter().map(|entry| entry.key.key().to_owned());
    assert_eq!(BTreeSet::from_iter(left), started);
    assert!(started.len() < 100, "too few claims were raced");
}

#[tokio::test]
async fn a_takeover_dropped_at_any_point_is_undone_and_leaves_no_open_transaction() {
    let proxy = Proxy::start(SERVER.port());
    let store = store_behind(&proxy, &SERVER.create_database()).await;
    proxy.delay_requests(Duration::from_millis(2));
    for millis in 0..40 {
        let (key, started) = (millis.to_string(), Notify::new());
        let first = jobs(&store);
        let crashes = first.run(&key, [], async |_| {
            started.notify_one();
            pending::<Result<(), BoxError>>().await
        });
        tokio::select! {
            ran = crashes => panic!("{ran:?}"),
            () = started.notified() => {}
        }
        let_leases_lapse(store.pool()).await;

        let second = jobs(&store);
        drop_while_claiming(&second, &key, sleep(Duration::from_millis(millis))).await;
        second.drain().await;
        let page = store
            .list(&Filter::new().with_key(&key), None)
            .await
            .unwrap();
        let record = &page.entries[0].record;
        let found = (record.attempt(), record.state());
        assert_eq!(found, (1, KeyState::Abandoned), "dropped after {millis} ms");
    }
    let open = "SELECT count(*) FROM pg_stat_activity \
        WHERE datname = current_database() AND state LIKE 'idle in transaction%'";
    assert_eq!(select(store.pool(), open).await, "0");
}

#[tokio::test]
async fn operations_that_time_out_on_a_blocked_table_do_not_pile_up_connections() {
    let builder = PostgresStore::builder().max_connections(2);
    let store = builder.connect(SERVER.create_database()).await.unwrap();
    let mut migration = store.pool().begin().await.unwrap();
    let lock = sqlx::query("LOCK TABLE idempotency_records");
    lock.execute(&mut *migration).await.unwrap();
    for _ in 0..10 {
        let brief = Duration::from_millis(50);
        assert!(timeout(brief, claim("key").start(&store)).await.is_err());
    }
    let waiting = "SELECT count(*) <= 2 FROM pg_stat_activity \
        WHERE datname = current_database() AND wait_event_type = 'Lock'";
    assert_eq!(select(store.pool(), waiting).await, "true");

    migration.rollback().await.unwrap();
    eventually("the store recovers", async || {
        let outcome = claim("another").start(&store).await;
        outcome.is_ok_and(|outcome| outcome == Written::Yes)
    })
    .await;
}
