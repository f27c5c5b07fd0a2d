//! The memory store's limit, and its freeing of expired rows.

use std::{
    convert::Infallible,
    future::{pending, ready},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use http::{Request, Response};
use http_body_util::Full;
use parking_lot::Mutex;
use tokio::{
    runtime,
    time::{sleep, timeout},
};
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_idempotency::{
    IdempotencyLayer, MemoryStore, OnAbandoned, Scope,
    job::{Job, Jobs},
    store::{
        Bytes, Caller, Expiry, Filter, Forget, KeyState, Lease, Purpose, ScopedKey, StorageKey,
        Store, StoreAdmin, StoreError, StoreErrorKind, Version, Write, Written,
    },
};

const LEASE: Duration = Duration::from_secs(30);
const TTL: Duration = Duration::from_secs(60);
/// How long the row of a released key lasts.
const FREE_FOR: Duration = Duration::from_mins(10);
const LIMIT: usize = 64 << 10;
/// Longer than the store waits between sweeps.
const SWEEP: Duration = Duration::from_secs(2);

fn storage_key(key: impl ToString) -> StorageKey {
    ScopedKey::new("", Caller::Global, &key.to_string()).storage_key()
}

fn response() -> Bytes {
    Bytes::from_static(&[1; 1000])
}

/// The write of a claim that expects its key to be new.
async fn claim(store: &MemoryStore, key: impl ToString) -> Result<Written, StoreError> {
    let mut write = Write::new(Purpose::Start, "running".into(), Expiry::In(LEASE + TTL));
    write.lease = Lease::For(LEASE);
    store.write(&storage_key(key), None, &write).await
}

async fn version(store: &MemoryStore, key: &StorageKey) -> Option<Version> {
    store.read(key).await.unwrap().map(|(row, _)| row.version)
}

async fn overwrite(
    store: &MemoryStore,
    key: impl ToString,
    purpose: Purpose,
    head: Bytes,
    ttl: Duration,
) {
    let (key, write) = (storage_key(key), Write::new(purpose, head, Expiry::In(ttl)));
    let written = store.write(&key, version(store, &key).await, &write).await;
    assert_eq!(written.unwrap(), Written::Yes);
}

async fn acquire(store: &MemoryStore, key: &str) {
    assert_eq!(claim(store, key).await.unwrap(), Written::Yes);
}

async fn store_response(store: &MemoryStore, key: &str, ttl: Duration) {
    acquire(store, key).await;
    overwrite(store, key, Purpose::Other, response(), ttl).await;
}

/// Stores responses under the keys 0, 1, 2… until one is refused, and returns how many fitted.
async fn fill(store: &MemoryStore) -> usize {
    for key in 0..LIMIT {
        if let Err(error) = claim(store, key).await {
            assert_eq!(error.kind(), StoreErrorKind::Full);
            return key;
        }
        overwrite(store, key, Purpose::Other, response(), TTL).await;
    }
    panic!("the store never filled");
}

fn jobs(store: &MemoryStore) -> Jobs {
    let jobs = Jobs::new(store.clone(), "").lock_timeout(LEASE);
    jobs.ttl(TTL).keep_unfinished(TTL)
}

/// The key's result, which is `result` unless it is replayed.
async fn deliver(jobs: &Jobs, key: &str, result: &str) -> String {
    let ran = jobs.run(key, "", async |_| Ok::<_, Infallible>(result.to_owned()));
    ran.await.unwrap().into_value()
}

/// Leaves a claim that nobody renews.
async fn abandon(jobs: &Jobs, key: &str) {
    let stuck = jobs.run(key, "", async |_| pending::<Result<(), ()>>().await);
    assert!(timeout(Duration::ZERO, stuck).await.is_err());
}

#[test]
fn the_default_limit_is_256_mib() {
    assert!(format!("{:?}", MemoryStore::new()).contains("max_bytes: 268435456"));
}

#[tokio::test(start_paused = true)]
async fn new_keys_are_refused_at_the_limit() {
    let store = MemoryStore::new().max_bytes(LIMIT);
    let stored = fill(&store).await;
    assert!((LIMIT / 1300..=LIMIT / 1000).contains(&stored), "{stored}");
    let used = store.used_bytes();
    assert!((LIMIT..LIMIT + 1300).contains(&used), "{used}");

    for key in stored..stored + 1000 {
        claim(&store, key).await.unwrap_err();
    }
    assert_eq!(store.used_bytes(), used, "a refusal takes no room");
}

#[tokio::test(start_paused = true)]
async fn a_full_store_replays_every_response_and_evicts_none() {
    let store = MemoryStore::new().max_bytes(LIMIT);
    let stored = fill(&store).await;
    sleep(TTL - SWEEP).await;
    claim(&store, "new").await.unwrap_err();
    for key in 0..stored {
        let written = claim(&store, key).await.unwrap();
        assert!(matches!(written, Written::Conflict(Some(row)) if row.head == response()));
    }
}

#[tokio::test(start_paused = true)]
async fn a_full_store_gives_a_new_key_503_and_a_known_one_its_replay() {
    let starts = Arc::new(AtomicUsize::new(0));
    let counter = starts.clone();
    let layer = IdempotencyLayer::new(MemoryStore::new().max_bytes(1), Scope::global());
    let service = layer.layer(service_fn(move |_| {
        counter.fetch_add(1, SeqCst);
        async { Ok::<_, Infallible>(Response::new(String::new())) }
    }));
    for (key, status) in [("first", 200), ("second", 503), ("first", 200)] {
        let request = Request::post("/").header("idempotency-key", key);
        let response = service
            .clone()
            .oneshot(request.body(String::new()).unwrap());
        assert_eq!(response.await.unwrap().status(), status);
    }
    assert_eq!(starts.load(SeqCst), 1);
}

#[tokio::test(start_paused = true)]
async fn a_full_store_lets_claimed_keys_finish() {
    let store = MemoryStore::new().max_bytes(LIMIT);
    let (jobs, large) = (jobs(&store), "x".repeat(2 * LIMIT));
    abandon(&jobs, "abandoned").await;
    let running = jobs.run("running", "", async |_| {
        fill(&store).await;
        sleep(LEASE + SWEEP).await;
        let renewed = Filter::new()
            .with_state(KeyState::Running)
            .with_key("running");
        assert_eq!(store.list(&renewed, None).await.unwrap().entries.len(), 1);
        Ok::<_, Infallible>(large.clone())
    });
    running.await.unwrap();
    assert_eq!(deliver(&jobs, "running", "again").await, large);

    let rerunning = jobs.on_abandoned(OnAbandoned::Rerun);
    let rerun = rerunning.run("abandoned", "", async |job: Job| Ok::<_, ()>(job.attempt()));
    assert_eq!(rerun.await.unwrap().into_value(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_full_store_still_records_a_handler_that_outlived_its_record() {
    let store = MemoryStore::new().max_bytes(LIMIT);
    let jobs = jobs(&store);
    let slow = jobs.run("slow", "", async |_| {
        let key = ScopedKey::new("", Caller::Job, "slow").storage_key();
        let brief = Write::new(
            Purpose::Other,
            (store.read(&key).await?.unwrap().0).head,
            Expiry::In(SWEEP),
        );
        store
            .write(&key, version(&store, &key).await, &brief)
            .await?;
        sleep(2 * SWEEP).await;
        assert_eq!(store.used_bytes(), 0);
        fill(&store).await;
        Ok::<_, StoreError>("late".to_owned())
    });
    slow.await.unwrap();
    assert_eq!(deliver(&jobs, "slow", "again").await, "late");
}

#[tokio::test(start_paused = true)]
async fn a_full_store_takes_new_keys_as_soon_as_records_expire() {
    let store = MemoryStore::new().max_bytes(1);
    let ttl = Duration::from_millis(100);
    store_response(&store, "first", ttl).await;
    claim(&store, "second").await.unwrap_err();
    sleep(ttl).await;
    acquire(&store, "second").await;
}

#[tokio::test(start_paused = true)]
async fn an_idle_store_frees_each_kind_of_record_when_it_expires() {
    let store = MemoryStore::new();
    store_response(&store, "kept", 20 * TTL).await;
    let (kept, jobs, result) = (store.used_bytes(), jobs(&store), "x".repeat(1000));
    for key in 0..1000 {
        deliver(&jobs, &format!("completed {key}"), &result).await;
        abandon(&jobs, &format!("abandoned {key}")).await;
    }
    assert!(store.used_bytes() > 1000 * result.len());
    sleep(LEASE + TTL + SWEEP).await;
    assert_eq!(store.used_bytes(), kept);

    for key in 0..1000 {
        let key = format!("released {key}");
        (jobs.run(&key, "", async |_| Err::<(), _>(())).await).unwrap_err();
    }
    assert!(store.used_bytes() > kept);
    sleep(FREE_FOR + SWEEP).await;
    assert_eq!(store.used_bytes(), kept);
    sleep(20 * TTL).await;
    assert_eq!(store.used_bytes(), 0);
}

#[test]
fn an_idle_store_frees_records_after_its_first_runtime_has_gone() {
    let store = MemoryStore::new();
    let runtime = || {
        let mut builder = runtime::Builder::new_current_thread();
        builder.enable_time().start_paused(true).build().unwrap()
    };
    runtime().block_on(store_response(&store, "first", TTL));
    runtime().block_on(async {
        store_response(&store, "second", TTL).await;
        sleep(TTL + SWEEP).await;
    });
    assert_eq!(store.used_bytes(), 0);
}

#[tokio::test(start_paused = true)]
async fn the_sweeper_ends_with_the_store() {
    let tasks = || runtime::Handle::current().metrics().num_alive_tasks();
    let store = MemoryStore::new();
    store_response(&store, "key", TTL).await;
    assert_eq!(tasks(), 1);
    drop(store);
    sleep(SWEEP).await;
    assert_eq!(tasks(), 0);
}

#[tokio::test]
async fn a_record_does_not_keep_the_buffer_that_its_response_came_from() {
    let store = MemoryStore::new();
    let buffer = Bytes::from(vec![0; 1 << 20]);
    let layer = IdempotencyLayer::new(store.clone(), Scope::global());
    let response = Mutex::new(Some(Response::new(Full::new(buffer.slice(..10)))));
    let response = Arc::new(response);
    let service = layer.layer(service_fn(move |_| ready(response.lock().take().ok_or(()))));
    let request = Request::post("/").header("idempotency-key", "key");
    drop(
        service
            .oneshot(request.body(String::new()).unwrap())
            .await
            .unwrap(),
    );
    assert!(buffer.is_unique() && store.used_bytes() > 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_count_of_bytes_stays_exact_under_concurrent_use() {
    let store = MemoryStore::new();
    let workers = [0, 1, 2, 3].map(|worker| {
        let jobs = jobs(&store).ttl(100 * TTL).resumable();
        tokio::spawn(async move {
            for key in (0..2000).map(|key| key.to_string()) {
                let job = async |job: Job| {
                    job.steps()
                        .run("step", async |_| Ok::<_, BoxError>(key.clone()))
                        .await?;
                    (worker % 2 == 0)
                        .then(|| key.clone())
                        .ok_or(BoxError::from("suspended"))
                };
                // Another worker may have the key.
                let _ = jobs.run(&key, "", job).await;
            }
        })
    });
    for worker in workers {
        worker.await.unwrap();
    }
    let all_free = MemoryStore::new();
    for key in 0..2000 {
        let key = ScopedKey::new("", Caller::Job, &key.to_string()).storage_key();
        assert!(store.forget(&key, Forget::Always).await.unwrap());
        let (free, _) = store.read(&key).await.unwrap().unwrap();
        let write = Write::new(Purpose::Free, free.head, Expiry::In(FREE_FOR));
        all_free.write(&key, None, &write).await.unwrap();
    }
    assert_eq!(store.used_bytes(), all_free.used_bytes());
}
