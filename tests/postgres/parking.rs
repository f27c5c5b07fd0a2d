//! Futures that nobody polls, as in a `buffer_unordered` whose loop body awaits.

use std::{
    sync::atomic::{AtomicU32, Ordering::SeqCst},
    time::Duration,
};

use futures_util::{FutureExt, StreamExt, future::join_all, stream};
use tokio::{
    sync::Semaphore,
    time::{sleep, timeout},
};
use tower::BoxError;
use tower_idempotency::{
    IdempotencyLayer, OnAbandoned, PostgresStore, Scope, Store,
    job::{Job, Jobs},
    store::{EntryId, Purpose, Scan},
};

use crate::{
    SERVER,
    sql::{acquire, assert_replays, claim, eventually, finish},
    transaction::{Books, send},
};

const JOBS: u32 = 128;
const STEPS: u32 = 5;

/// Checks that other work on the store goes on, for as long as one request of `duration` runs.
async fn assert_others_go_on(
    books: &Books,
    layer: impl Fn() -> IdempotencyLayer,
    duration: Duration,
) {
    let rerunning = || layer().on_abandoned(OnAbandoned::Rerun);
    let slow = async move || sleep(duration).await;
    // Only another instance asks the store whether the lease has lapsed.
    let (owner, other) = (books.app(rerunning(), slow), books.app(rerunning(), slow));
    let bystanders = books.app(layer(), async || ());
    let healthy = tokio::spawn(async move { send(&owner, "healthy").await });
    eventually("it has started", async || {
        books.starts_and_entries().await.0 == 1
    })
    .await;
    let mut count = 0;
    while !healthy.is_finished() {
        count += 1;
        assert_eq!(send(&bystanders, &count.to_string()).await, "200");
        let retry = send(&other, "healthy").await;
        assert!(
            matches!(&*retry, "409 request_in_progress" | "200 replayed"),
            "{retry}"
        );
        sleep(Duration::from_millis(100)).await;
    }
    assert_eq!(healthy.await.unwrap(), "200");
    assert_eq!(books.starts_and_entries().await.0, 1 + count);
}

/// Parks the jobs for `duration`, once so many of their steps have begun. Leases are of `lease`, if
/// that is given.
async fn park_jobs(after_steps: u32, duration: Duration, lease: Option<Duration>) {
    let url = SERVER.create_database();
    let books = Books::with_store(PostgresStore::connect(&url).await.unwrap(), &url).await;
    let layer = || {
        let layer = IdempotencyLayer::new(books.store.clone(), Scope::global());
        (lease.into_iter()).fold(layer, |it, lease| {
            it.lock_timeout(lease).store_timeout(lease)
        })
    };
    let jobs = Jobs::new(books.store.clone(), "").resumable();
    let jobs = (lease.into_iter()).fold(jobs, |it, lease| {
        it.lock_timeout(lease).store_timeout(lease)
    });

    let (begun, runs) = (Semaphore::new(0), AtomicU32::new(0));
    let work = async |_| {
        begun.add_permits(1);
        Ok::<_, BoxError>(runs.fetch_add(1, SeqCst))
    };
    let job = async |job: Job| {
        for name in 0..STEPS {
            job.steps().run(&name.to_string(), work).await?;
        }
        Ok::<_, BoxError>(())
    };
    // The last item is no job. It ends first, and the loop's body then awaits.
    let item = async |number| match number {
        JOBS => drop(begun.acquire_many(after_steps).await),
        _ => drop(jobs.run(number.to_string(), [], job).await.unwrap()),
    };
    let items = stream::iter(0..=JOBS).map(|number| item(number).map(move |()| number));
    let mut items = items.buffer_unordered(JOBS as usize + 1);
    while let Some(number) = items.next().await {
        if number == JOBS {
            assert!(runs.load(SeqCst) < JOBS * STEPS);
            jobs.run("bystander", [], job).await.unwrap();
            assert_others_go_on(&books, layer, duration).await;
        }
    }
    assert_eq!(runs.load(SeqCst), (JOBS + 1) * STEPS);
}

/// In their claims, and in their steps.
const PARKED_AFTER_STEPS: [u32; 2] = [0, 2 * JOBS];

#[tokio::test(flavor = "multi_thread")]
async fn parked_jobs_hold_up_no_request_and_no_renewal() {
    let lease = Duration::from_secs(3);
    join_all(PARKED_AFTER_STEPS.map(|steps| park_jobs(steps, 3 * lease, Some(lease)))).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "it waits out the default lease"]
async fn parked_jobs_hold_up_nothing_with_the_default_options() {
    let duration = Duration::from_secs(40);
    join_all(PARKED_AFTER_STEPS.map(|steps| park_jobs(steps, duration, None))).await;
}

#[tokio::test]
async fn a_parked_call_does_not_hold_the_only_connection() {
    let builder = PostgresStore::builder().max_connections(1);
    let store = builder.connect(SERVER.create_database()).await.unwrap();
    for polls in 1..6 {
        let [new, renewed, taken, other] =
            ["new", "renewed", "taken", "other"].map(|it| claim(&format!("{it} {polls}")));
        acquire(&store, &renewed).await;
        acquire(&store, &taken).await;
        let mut takeover = claim("rival").holding(Purpose::TakeOver);
        takeover.entries_seen = Some(0);
        let (key, fence) = (&taken.storage_key, store.abilities().fence.unwrap());
        let mut calls = vec![
            new.start(&store).map(drop).boxed(),
            (renewed.write(&store, renewed.holding(Purpose::Renew)))
                .map(drop)
                .boxed(),
            taken.write(&store, takeover).map(drop).boxed(),
            store.read(key).map(drop).boxed(),
            store.scan(Scan::All, None, 10).map(drop).boxed(),
            fence.committed(key, EntryId(1)).map(drop).boxed(),
        ];
        for _ in 0..polls {
            calls.retain_mut(|call| call.now_or_never().is_none());
            tokio::task::yield_now().await;
        }
        assert!(polls > 1 || calls.len() == 6);
        let others = async {
            finish(&store, &other).await;
            assert_replays(&store, other.key.key()).await;
        };
        timeout(Duration::from_secs(30), others)
            .await
            .expect("the connection is free");
    }
}
