//! The fence in a handler's own transaction.

use std::{cell::Cell, time::Duration};

use futures_util::future::join_all;
use sqlx::{AssertSqlSafe, Executor, MySqlConnection, MySqlPool};
use test_servers::MySql;
use tokio::sync::Notify;
use tower::BoxError;
use tower_idempotency::{
    MySqlStore, Store,
    job::{Job, Jobs},
    store::{EntryId, FencedEntry, Holder, Purpose, Written, testkit},
};

use crate::{SERVER, execute, pool_of, select, session::Way, sql::*, store};

const ORDERS: &str = "CREATE TABLE orders (name VARCHAR(20)) ENGINE = InnoDB";

/// A key that is held for steps, and an entry for it whose transaction may idle for `max_idle`.
pub(crate) async fn held(
    store: &MySqlStore,
    key: &str,
    max_idle: Duration,
) -> (Claim, FencedEntry) {
    let owner = claim(key);
    let mut start = owner.holding(Purpose::Start);
    start.expects_entries = true;
    assert_eq!(owner.write(store, start).await.unwrap(), Written::Yes);
    let entry = FencedEntry {
        key: owner.storage_key,
        holder: owner.holder,
        id: EntryId(1),
        bytes: "result".into(),
        max_idle,
    };
    (owner, entry)
}

async fn take_over(store: &MySqlStore, owner: &Claim, entries_seen: usize) -> Written {
    let mut write = owner.holding(Purpose::TakeOver);
    (write.holder, write.expects_entries) = (Some(Holder(7)), true);
    write.entries_seen = Some(entries_seen);
    owner.write(store, write).await.unwrap()
}

/// Runs `test` in every way at once, each in a database of its own with a table of orders.
async fn in_every_way(test: impl AsyncFn(MySqlStore, MySqlPool, Way)) {
    join_all(Way::all().map(async |way| {
        let store = store().await;
        let pool = pool_of(&store);
        execute(&pool, ORDERS).await;
        test(store, pool, way).await;
    }))
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_fence_passes_the_conformance_kit_in_every_way() {
    in_every_way(async |store, _, way| {
        let pool = store.pool().clone();
        let checked = testkit::check_fence(store, move || way.begin(pool.clone())).await;
        checked.unwrap_or_else(|violations| panic!("{way:?}: {violations}"));
    })
    .await;
}

#[tokio::test]
async fn an_attempt_that_was_taken_over_commits_nothing_even_if_it_ignores_the_refusal() {
    in_every_way(async |store, pool, way| {
        let (owner, entry) = held(&store, "key", HOUR).await;
        let mut stale = way.begin(store.pool().clone()).await.unwrap();
        stale
            .run("INSERT INTO orders VALUES ('before')")
            .await
            .unwrap();
        assert_eq!(take_over(&store, &owner, 0).await, Written::Yes);
        assert!(stale.pass(&store, &entry).await.is_err(), "{way:?}");
        assert!(
            stale
                .run("INSERT INTO orders VALUES ('after')")
                .await
                .is_err()
        );
        stale.run("COMMIT").await.unwrap();
        assert_eq!(select(&pool, "SELECT COUNT(*) FROM orders").await, "0");
    })
    .await;
}

#[tokio::test]
async fn a_process_that_freezes_after_its_statement_loses_the_lock_and_its_writes() {
    in_every_way(async |store, pool, way| {
        let (owner, entry) = held(&store, "key", Duration::from_secs(1)).await;
        let mut frozen = way.begin(store.pool().clone()).await.unwrap();
        frozen
            .run("INSERT INTO orders VALUES ('frozen')")
            .await
            .unwrap();
        frozen.pass(&store, &entry).await.unwrap();
        assert_eq!(take_over(&store, &owner, 0).await, Written::Yes, "{way:?}");
        assert!(frozen.run("COMMIT").await.is_err());
        assert_eq!(select(&pool, "SELECT COUNT(*) FROM orders").await, "0");
    })
    .await;
}

#[tokio::test]
async fn a_takeover_ends_no_connection_that_has_committed_or_is_within_its_time() {
    let store = store().await;
    let (owner, mut entry) = held(&store, "key", Duration::from_secs(1)).await;
    let mut pooled = Way::USUAL.begin(store.pool().clone()).await.unwrap();
    pooled.pass(&store, &entry).await.unwrap();
    pooled.run("COMMIT").await.unwrap();
    (entry.id, entry.max_idle) = (EntryId(2), HOUR);
    let mut slow = Way::USUAL.begin(store.pool().clone()).await.unwrap();
    slow.pass(&store, &entry).await.unwrap();
    let (written, ()) = tokio::join!(take_over(&store, &owner, 1), async {
        tokio::time::sleep(Duration::from_secs(3)).await;
        slow.run("COMMIT").await.unwrap();
    });
    assert!(matches!(written, Written::Conflict(Some(row)) if row.entries == 2));
    pooled.run("SELECT 1").await.unwrap();
}

#[tokio::test]
async fn a_frozen_transaction_does_not_keep_expired_rows_from_the_purge() {
    let builder = MySqlStore::builder().purge_interval(Duration::from_millis(50));
    let store = builder.connect(SERVER.create_database()).await.unwrap();
    let (pool, (_, entry)) = (
        pool_of(&store),
        held(&store, "key", Duration::from_secs(1)).await,
    );
    let mut frozen = Way::USUAL.begin(store.pool().clone()).await.unwrap();
    frozen.pass(&store, &entry).await.unwrap();
    execute(&pool, "UPDATE idempotency_records SET expires_at = 0").await;
    let count = "SELECT COUNT(*) FROM idempotency_records";
    eventually("the row has gone", async || {
        select(&pool, count).await == "0"
    })
    .await;
}

#[tokio::test]
async fn the_statement_is_refused_outside_a_transaction() {
    let store = store().await;
    let ((_, entry), fence) = (
        held(&store, "key", HOUR).await,
        store.abilities().fence.unwrap(),
    );
    let statement = sqlx::query(AssertSqlSafe(fence.sql())).bind(fence.parameter(&entry));
    let error = statement.execute(&pool_of(&store)).await.unwrap_err();
    assert!(
        error.to_string().contains("not in a transaction"),
        "{error}"
    );
    assert_eq!(fence.committed(&entry.key, entry.id).await.unwrap(), None);
}

#[tokio::test]
async fn with_a_pool_the_largest_result_commits_once_and_an_err_rolls_back() {
    let store = store().await;
    let (pool, largest) = (
        pool_of(&store),
        store.abilities().max_row_bytes.unwrap() / 3 - 2,
    );
    execute(&pool, ORDERS).await;
    for name in ["failed", "kept", "late"] {
        let (jobs, pool) = (
            Jobs::new(store.clone(), "").resumable().store_timeout(HOUR),
            pool.clone(),
        );
        // In a task, since a handler's future must be `Send` although the closure borrows.
        let ran = tokio::spawn(async move {
            let work = async move |job: Job| {
                let order = job.steps().transaction_on("order", &pool, async |tx| {
                    sqlx::query("INSERT INTO orders VALUES (?)")
                        .bind(name)
                        .execute(tx)
                        .await?;
                    (name != "failed")
                        .then(|| "x".repeat(largest))
                        .ok_or(BoxError::from("on purpose"))
                });
                let length = order.await?.len();
                (name == "late")
                    .then_some(length)
                    .ok_or(BoxError::from("afterwards"))
            };
            jobs.run("key", [], work)
                .await
                .map(|ran| ran.into_value())
                .ok()
        });
        assert_eq!(ran.await.unwrap(), (name == "late").then_some(largest));
    }
    assert_eq!(
        select(&pool, "SELECT GROUP_CONCAT(name) FROM orders").await,
        "kept"
    );
}

#[tokio::test]
async fn a_committed_entry_of_16_mib_is_found() {
    let server = MySql::start_with(&["max_allowed_packet=64M"]);
    let store = MySqlStore::connect(server.url()).await.unwrap();
    let (_, mut entry) = held(&store, "key", HOUR).await;
    entry.bytes = vec![b'x'; 16 << 20].into();
    let mut step = Way::USUAL.begin(store.pool().clone()).await.unwrap();
    step.pass(&store, &entry).await.unwrap();
    step.run("COMMIT").await.unwrap();
    let fence = store.abilities().fence.unwrap();
    let found = fence.committed(&entry.key, entry.id).await.unwrap();
    assert!(found == Some(entry.bytes));
}

/// Makes `victim`'s transaction lose a deadlock, and gives its error.
async fn deadlock(victim: &mut MySqlConnection, pool: &MySqlPool) -> sqlx::Error {
    let lock = |id: i32| sqlx::query("UPDATE locks SET n = n + 1 WHERE id = ?").bind(id);
    let mut other = pool.begin().await.unwrap();
    // InnoDB ends the transaction that has written less.
    for id in [2; 20] {
        lock(id).execute(&mut *other).await.unwrap();
    }
    lock(1).execute(&mut *victim).await.unwrap();
    let (lost, won) = tokio::join!(lock(2).execute(victim), lock(1).execute(&mut *other));
    won.unwrap();
    other.rollback().await.unwrap();
    lost.unwrap_err()
}

#[derive(Clone, Copy, PartialEq)]
enum AfterDeadlock {
    ReturnsIt,
    WritesAndFails,
    WritesAndSucceeds,
}

#[tokio::test]
async fn a_step_writes_once_at_most_whatever_it_does_after_a_deadlock() {
    use AfterDeadlock::*;
    let cases = [
        (ReturnsIt, 2, "1"),
        (WritesAndFails, 2, "1"),
        (WritesAndSucceeds, 1, "0"),
    ];
    for (autocommit, (then, runs, orders)) in
        cases.iter().flat_map(|it| [(true, *it), (false, *it)])
    {
        let store = store().await;
        let plain = pool_of(&store);
        execute(&plain, ORDERS).await;
        execute(
            &plain,
            "CREATE TABLE locks (id INT PRIMARY KEY, n INT) ENGINE = InnoDB",
        )
        .await;
        execute(&plain, "INSERT INTO locks VALUES (1, 0), (2, 0)").await;
        let pool = if autocommit { &plain } else { store.pool() };
        let (jobs, starts) = (Jobs::new(store.clone(), "").resumable(), Cell::new(0));
        for _ in 0..3 {
            let work = async |job: Job| {
                let order = async |tx: &mut MySqlConnection| {
                    let is_first = starts.replace(starts.get() + 1) == 0;
                    if is_first {
                        let error = deadlock(tx, &plain).await;
                        (then != ReturnsIt).then_some(()).ok_or(error)?;
                    }
                    tx.execute("INSERT INTO orders VALUES ('order')").await?;
                    let fails = is_first && then == WritesAndFails;
                    (!fails).then_some(()).ok_or(BoxError::from("on purpose"))
                };
                job.steps().transaction_on("order", pool, order).await
            };
            let ran = jobs.run("key", [], work).await;
            assert_eq!(ran.is_ok(), starts.get() == 2);
        }
        let found = select(&plain, "SELECT COUNT(*) FROM orders").await;
        assert_eq!((starts.get(), &*found), (runs, orders));
    }
}

#[tokio::test]
async fn a_pool_keeps_its_autocommit_however_a_step_ends() {
    let store = store().await;
    execute(store.pool(), ORDERS).await;
    let plain = pool_of(&store);
    let only_one = plain.options().clone().max_connections(1);
    let pool = only_one.connect_lazy_with((*plain.connect_options()).clone());
    let jobs = Jobs::new(store, "").resumable();
    for ending in ["commits", "fails", "is dropped"] {
        let before = select(&pool, "SELECT CONNECTION_ID()").await;
        let work = async |job: Job| {
            let has_written = Notify::new();
            let order = job.steps().transaction_on("order", &pool, async |tx| {
                let insert = sqlx::query("INSERT INTO orders VALUES (?)").bind(ending);
                insert.execute(tx).await?;
                if ending == "is dropped" {
                    has_written.notify_one();
                    std::future::pending().await
                }
                (ending == "commits")
                    .then_some(())
                    .ok_or(BoxError::from("on purpose"))
            });
            tokio::select! {
                ended = order => ended,
                () = has_written.notified() => Err("on purpose".into()),
            }
        };
        assert_eq!(
            jobs.run(ending, [], work).await.is_ok(),
            ending == "commits"
        );
        assert_eq!(select(&pool, "SELECT @@autocommit").await, "1");
        let is_kept = select(&pool, "SELECT CONNECTION_ID()").await == before;
        assert_eq!(is_kept, ending != "is dropped");
    }
    let found = select(&pool, "SELECT GROUP_CONCAT(name) FROM orders").await;
    assert_eq!(found, "commits");
}

#[tokio::test]
async fn a_step_gives_its_error_without_waiting_for_a_query_that_it_gave_up_on() {
    let store = store().await;
    let (pool, lock) = (pool_of(&store), "SELECT GET_LOCK(DATABASE(), 3600)");
    let mut blocker = pool.acquire().await.unwrap();
    blocker.execute(lock).await.unwrap();
    let is_waiting = "SELECT COUNT(*) FROM information_schema.processlist \
        WHERE db = DATABASE() AND state = 'User lock'";
    let work = async |job: Job| {
        let order = job.steps().transaction_on("order", &pool, async |tx| {
            tokio::select! {
                _ = tx.execute(lock) => Ok(()),
                () = async { while select(&pool, is_waiting).await != "1" {} } => Err("gave up".into()),
            }
        });
        Ok::<_, ()>(order.await.map_err(|error: BoxError| error.to_string()))
    };
    let jobs = Jobs::new(store, "").resumable().store_timeout(HOUR);
    let ended = jobs.run("key", [], work).await.unwrap().into_value();
    assert_eq!(ended, Err("gave up".into()));
    blocker.close().await.unwrap();
}
