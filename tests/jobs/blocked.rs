//! A job or a handler that blocks its thread, on a runtime whose other workers are idle.

use std::{future::ready, sync::Arc};

use bytes::Bytes;
use parking_lot::{Condvar, Mutex};
use tokio::{sync::oneshot, time::sleep};
use tower_idempotency::{
    IdempotencyLayer, Scope, StepError, Store,
    job::Job,
    store::{
        Abilities, Cursor, Purpose, Row, Rows, Scan, StorageKey, StoreError, Version, Write,
        Written, async_trait,
    },
};

use crate::{
    support::{App, SECOND, payment},
    *,
};

/// Notes whose leases the store has renewed.
#[derive(Debug)]
struct Watched {
    store: Box<dyn Store>,
    renewed: Mutex<Vec<String>>,
    changed: Condvar,
}

impl Watched {
    fn new(store: impl Store) -> Arc<Self> {
        Arc::new(Self {
            store: Box::new(store),
            renewed: Mutex::default(),
            changed: Condvar::new(),
        })
    }

    fn jobs(self: &Arc<Self>) -> Jobs {
        (Jobs::new(Arc::clone(self), "orders").resumable()).lock_timeout(SECOND)
    }

    /// Blocks the thread until each key has been renewed twice. Returns whether that happened.
    fn block_until_renewed(&self, keys: &[&str]) -> bool {
        let mut renewed = self.renewed.lock();
        renewed.clear();
        let lacks_one = |renewed: &mut Vec<String>| {
            (keys.iter()).any(|key| renewed.iter().filter(|it| it == key).count() < 2)
        };
        !(self.changed)
            .wait_while_for(&mut renewed, lacks_one, 20 * SECOND)
            .timed_out()
    }
}

#[async_trait]
impl Store for Watched {
    async fn read(&self, key: &StorageKey) -> Result<Option<(Row, Vec<Bytes>)>, StoreError> {
        self.store.read(key).await
    }

    async fn write(
        &self,
        key: &StorageKey,
        expected: Option<Version>,
        write: &Write,
    ) -> Result<Written, StoreError> {
        // Like any store with a connection, it makes its caller wait.
        sleep(SECOND / 1000).await;
        let written = self.store.write(key, expected, write).await?;
        if let (Purpose::Renew, Written::Yes, Some(key)) = (write.purpose, &written, &write.caller)
        {
            self.renewed.lock().push(key.key().to_owned());
            self.changed.notify_all();
        }
        Ok(written)
    }

    async fn scan(
        &self,
        scan: Scan,
        after: Option<&Cursor>,
        limit: usize,
    ) -> Result<Rows, StoreError> {
        self.store.scan(scan, after, limit).await
    }

    fn abilities(&self) -> Abilities<'_> {
        self.store.abilities()
    }
}

/// The worker that wakes for a timer is the one that polled the runtime's timers and sockets, and
/// no other takes that over.
async fn costs_no_lease(store: impl Store) {
    let store = Watched::new(store);
    costs_none_with_a_layers_first_request(Arc::clone(&store)).await;
    let jobs = store.jobs();
    let (end, ended) = oneshot::channel::<()>();
    let bystander = tokio::spawn({
        let job = async |job: Job| {
            let wait = async |_| Ok::<_, StepError>(ended.await.is_ok());
            job.steps().run("wait", wait).await
        };
        let jobs = jobs.clone();
        async move { jobs.run("bystander", "", job).await }
    });
    let blocker = tokio::spawn(async move {
        let job = async |_| {
            sleep(SECOND / 10).await;
            Ok(store.block_until_renewed(&["bystander", "blocker"]))
        };
        jobs.run("blocker", "", job).await
    });
    assert_eq!(value(blocker.await.unwrap()), (true, false));
    end.send(()).unwrap();
    assert!(bystander.await.unwrap().unwrap().into_value());
}

/// It blocks in the very poll that has its claim, and so has just started the renewals.
async fn costs_none_with_a_layers_first_request(store: Arc<Watched>) {
    let layer = IdempotencyLayer::new(Arc::clone(&store), Scope::global()).lock_timeout(SECOND);
    let handler = move |_, _| ready(store.block_until_renewed(&["k"]).to_string());
    let first = App::new(layer, handler).begin(payment()).await;
    first.await.unwrap().assert_fresh("true");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 8)]
async fn it_costs_no_lease_in_memory() {
    costs_no_lease(MemoryStore::new()).await;
}

#[cfg(feature = "redis")]
#[tokio::test(flavor = "multi_thread", worker_threads = 8)]
async fn it_costs_no_lease_on_redis() {
    let server = test_servers::Redis::start();
    let store = tower_idempotency::RedisStore::connect(server.url());
    costs_no_lease(store.await.unwrap()).await;
}

#[cfg(feature = "postgres")]
#[tokio::test(flavor = "multi_thread", worker_threads = 8)]
async fn it_costs_no_lease_on_postgres() {
    let server = test_servers::Postgres::start();
    let store = tower_idempotency::PostgresStore::connect(server.url());
    costs_no_lease(store.await.unwrap()).await;
}

#[cfg(feature = "sqlite")]
#[tokio::test(flavor = "multi_thread", worker_threads = 8)]
async fn it_costs_no_lease_on_sqlite() {
    let folder = test_servers::Folder::create();
    let store = tower_idempotency::SqliteStore::open(folder.path().join("keys.db"));
    costs_no_lease(store.await.unwrap()).await;
}

/// A worker keeps the task that it spawned last to itself, and no other can steal that.
#[tokio::test(flavor = "multi_thread", worker_threads = 8)]
async fn a_claim_that_the_same_task_has_just_sent_is_renewed() {
    let store = Watched::new(MemoryStore::new());
    let jobs = store.jobs();
    let consumer = tokio::spawn(async move {
        let job = jobs.run("k", "", async |_| Ok(()));
        let blocker = async { store.block_until_renewed(&["k"]) };
        futures_util::future::join(job, blocker).await
    });
    let (job, was_renewed) = consumer.await.unwrap();
    assert_eq!((value(job), was_renewed), (((), false), true));
}
