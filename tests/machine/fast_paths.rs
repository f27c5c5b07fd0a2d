//! Seeded sequences of operations must give the same answers and leave the same record on a backend
//! as on the adapter, which has no fast path.

use std::{collections::BTreeSet, time::Duration};

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus, seq::IndexedRandom};
use tower_idempotency::{
    MemoryStore, OnAbandoned, Store,
    store::{Adapter, Bytes, Caller, Claim, Fingerprint, Forget, KeyState, ScopedKey, StoreAdmin},
};

use crate::map::Map;

const SEQUENCES: u64 = 150;
const OPERATIONS: usize = 14;
const LEASE: Duration = Duration::from_mins(20);
const TTL: Duration = Duration::from_mins(30);

#[derive(Clone, Copy, Debug)]
enum Operation {
    Claim,
    Renew,
    Complete,
    Release,
    Forget(Forget),
}

async fn answer(store: &(impl Store + StoreAdmin), operation: Operation, claim: &Claim) -> String {
    let response = Bytes::copy_from_slice(claim.owner().as_bytes());
    match operation {
        Operation::Claim => format!("{:?}", store.claim(claim).await.unwrap()),
        Operation::Renew => format!("{:?}", store.renew(claim).await.unwrap()),
        Operation::Complete => format!("{:?}", store.complete(claim, response).await.unwrap()),
        Operation::Release => format!("{:?}", store.release(claim).await.unwrap()),
        Operation::Forget(when) => {
            (store.forget(claim.storage_key(), when).await.unwrap()).to_string()
        }
    }
}

async fn agrees_with_the_state_machine(store: impl Store + StoreAdmin) {
    let (machine, mut seen) = (Adapter::new(Map::default()), BTreeSet::new());
    for seed in 0..SEQUENCES {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
        let key = ScopedKey::new("", Caller::Global, &seed.to_string());
        let owners = [0, 0, 0, 0, 1].map(|request| {
            let policy = [OnAbandoned::Refuse, OnAbandoned::Rerun, OnAbandoned::Rerun];
            Claim::new(key.clone(), Fingerprint::new(1, [request; 32]), LEASE, TTL)
                .with_on_abandoned(*policy.choose(&mut rng).unwrap())
        });
        let mut trace = format!("seed {seed}:");
        for _ in 0..OPERATIONS {
            let operation = match rng.random_range(0..20) {
                0..9 => Operation::Claim,
                9..12 => Operation::Renew,
                12..14 => Operation::Complete,
                14..18 => Operation::Release,
                18 => Operation::Forget(Forget::If(KeyState::Abandoned)),
                _ => Operation::Forget(Forget::Always),
            };
            let (index, lease) = (
                rng.random_range(0..owners.len()),
                LEASE * rng.random_range(0..2),
            );
            let claim = owners[index].clone().with_lease(lease);
            trace += &format!("\n{operation:?} by {index} with a lease of {lease:?}");

            let expected = answer(&machine, operation, &claim).await;
            assert_eq!(answer(&store, operation, &claim).await, expected, "{trace}");
            seen.insert(format!("{operation:?} {expected}"));

            let found = store.get(claim.storage_key()).await.unwrap();
            let expected = machine.get(claim.storage_key()).await.unwrap();
            let [found, expected] =
                [found, expected].map(|it| it.map(|it| (it.record, it.expires_at)).unzip());
            assert_eq!(found.0, expected.0, "{trace}");
            if let (Some(found), Some(expected)) = (found.1, expected.1) {
                let apart = found
                    .duration_since(expected)
                    .unwrap_or_else(|early| early.duration());
                assert!(
                    apart < LEASE / 4,
                    "{trace}\nthe expiries are {apart:?} apart"
                );
            }
        }
    }
    for situation in [
        "Acquired { attempt: 1",
        "Acquired { attempt: 2",
        "Claim Settled",
        "Renew Held",
        "Renew Lost",
        "Complete Held",
        "Complete Lost",
        "state: Completed",
    ] {
        assert!(
            seen.iter().any(|it| it.contains(situation)),
            "no `{situation}`"
        );
    }
}

#[tokio::test]
async fn the_memory_store_agrees_with_the_state_machine() {
    agrees_with_the_state_machine(MemoryStore::new()).await;
}

#[cfg(feature = "redis")]
#[tokio::test]
async fn redis_agrees_with_the_state_machine() {
    let server = test_servers::Redis::start();
    let store = tower_idempotency::RedisStore::connect(server.url()).await;
    agrees_with_the_state_machine(store.unwrap()).await;
}

#[cfg(feature = "postgres")]
#[tokio::test]
async fn postgres_agrees_with_the_state_machine() {
    let server = test_servers::Postgres::start();
    let store = tower_idempotency::PostgresStore::connect(server.url()).await;
    agrees_with_the_state_machine(store.unwrap()).await;
}

#[cfg(feature = "sqlite")]
#[tokio::test]
async fn sqlite_agrees_with_the_state_machine() {
    let folder = tempfile::tempdir().unwrap();
    let store = tower_idempotency::SqliteStore::open(folder.path().join("keys.db")).await;
    agrees_with_the_state_machine(store.unwrap()).await;
}
