//! `Jobs::run` beside the function API of `idempotent`, each on the runtime that suits it best.

use std::{ops::Range, time::Duration};

use idempotent::{ExecutionOutcome, IdempotencyKey, IdempotencyStore, valkey::ValkeyStore};
use test_servers::{Redis, RedisConfig};
use tokio::time::Instant;
use tower::BoxError;
use tower_idempotency::{MemoryStore, RedisStore, job::Jobs};

use crate::{
    contender::{DAY, Expect, peers_memory},
    rounds::interleaved,
    runtime::Runtime,
    workload::{PAYMENT, fresh_keys},
};

const LEASE: Duration = Duration::from_secs(30);

#[derive(Clone, Copy)]
enum Library {
    Ours,
    Idempotent,
}

#[derive(Clone, Copy)]
struct Load {
    messages: u64,
    tasks: usize,
}

pub async fn compare() {
    let redis = Redis::start_with(RedisConfig::new().in_memory());
    for (server, rounds, messages, tasks) in [
        (None, 15, 20_000, 1),
        (None, 15, 20_000, 64),
        (Some(&redis), 9, 1_500, 1),
        (Some(&redis), 9, 10_000, 64),
    ] {
        let cases = [
            (Library::Ours, Runtime::CurrentThread),
            (Library::Ours, Runtime::TwoWorkers),
            (Library::Idempotent, Runtime::CurrentThread),
            (Library::Idempotent, Runtime::TwoWorkers),
        ];
        let times = interleaved(rounds, cases, async |&(library, runtime)| {
            if let Some(server) = server {
                server.cli(&["FLUSHALL"]);
            }
            let round = round(library, server.map(Redis::url), Load { messages, tasks });
            runtime.run(round).await
        })
        .await;
        let store = server.map_or("memory", |_| "Redis");
        for (figure, path) in ["first run", "replay"].into_iter().enumerate() {
            let [ours, ours_on_two, peer, peer_on_two] = times.map(|times| times[figure]);
            println!(
                "Jobs, {store}, {tasks} at once, {path}; µs on the current thread and on two workers: \
                 ours {ours:.2} and {ours_on_two:.2}, idempotent {peer:.2} and {peer_on_two:.2}; \
                 {:.2}x the peer, best against best",
                ours.min(ours_on_two) / peer.min(peer_on_two),
            );
        }
    }
}

/// The store is made here, so that its own tasks are on the runtime that is measured.
async fn round(library: Library, redis: Option<String>, load: Load) -> [f64; 2] {
    match (library, redis) {
        (Library::Ours, None) => {
            let store = MemoryStore::new().max_bytes(usize::MAX);
            load.twice(Jobs::new(store, "orders")).await
        }
        (Library::Ours, Some(url)) => {
            let store = RedisStore::connect(url + "?accept_loss=true")
                .await
                .unwrap();
            load.twice(Jobs::new(store, "orders")).await
        }
        (Library::Idempotent, None) => load.twice(Peer(peers_memory())).await,
        (Library::Idempotent, Some(url)) => {
            let store = ValkeyStore::with_url(url).try_build().await;
            load.twice(Peer(store.unwrap())).await
        }
    }
}

impl Load {
    /// The time of a first run, and of a replay.
    async fn twice(self, consumer: impl Consumer) -> [f64; 2] {
        let keys = fresh_keys(self.messages);
        let first = self.time(&consumer, &keys, Expect::First).await;
        [first, self.time(&consumer, &keys, Expect::Replay).await]
    }

    /// Microseconds of wall time for each message, with the keys shared out among the tasks.
    async fn time(self, consumer: &impl Consumer, keys: &Range<u64>, expect: Expect) -> f64 {
        let started = Instant::now();
        let spawn = |task| {
            let (consumer, keys) = (consumer.clone(), keys.clone());
            tokio::spawn(async move {
                for number in keys.skip(task).step_by(self.tasks) {
                    let key = format!("5f0c3a52-9d1e-4b7a-8c26-{number:012x}");
                    let (path, (parcel, _)) = consumer.deliver(key, number).await;
                    assert!(path == expect && parcel == number);
                    // A job that never waits would otherwise starve the background tasks.
                    tokio::task::coop::consume_budget().await;
                }
            })
        };
        for task in Vec::from_iter((0..self.tasks).map(spawn)) {
            task.await.unwrap();
        }
        started.elapsed().as_secs_f64() * 1e6 / self.messages as f64
    }
}

type Parcel = (u64, String);

async fn ship(number: u64) -> Result<Parcel, BoxError> {
    Ok((number, "two tickets for the evening show".to_owned()))
}

trait Consumer: Clone + Send + Sync + 'static {
    fn deliver(&self, key: String, number: u64) -> impl Future<Output = (Expect, Parcel)> + Send;
}

impl Consumer for Jobs {
    async fn deliver(&self, key: String, number: u64) -> (Expect, Parcel) {
        match self.run(key, PAYMENT, |_| ship(number)).await.unwrap() {
            ran if ran.replayed() => (Expect::Replay, ran.into_value()),
            ran => (Expect::First, ran.into_value()),
        }
    }
}

/// Without `keep_alive`, as by default: it renews no lease, which can only make it faster.
#[derive(Clone)]
struct Peer<S>(S);

impl<S: IdempotencyStore + Clone + Send + Sync + 'static> Consumer for Peer<S> {
    async fn deliver(&self, key: String, number: u64) -> (Expect, Parcel) {
        let key = IdempotencyKey::new(key).unwrap();
        let claim = (self.0.claim(&key, LEASE)).fingerprint("orders", PAYMENT.as_bytes());
        let outcome = claim.json().execute_or_replay(DAY, |_| ship(number)).await;
        match outcome.unwrap() {
            ExecutionOutcome::Executed(parcel) => (Expect::First, parcel),
            ExecutionOutcome::Replayed(parcel) => (Expect::Replay, parcel),
            other => panic!("{other:?}"),
        }
    }
}
