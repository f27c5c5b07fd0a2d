//! Seeded sequences of operations must give the same answers and leave the same record on a backend
//! as on the adapter, which has no fast path.

use std::{collections::BTreeSet, time::Duration};

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus, seq::IndexedRandom};
use tokio::time::sleep;
use tower_idempotency::{
    MemoryStore, OnAbandoned, Store,
    store::{
        Adapter, Bytes, Caller, Claim, ClaimOutcome, Entry, Fingerprint, Forget, KeyState,
        Ownership, ScopedKey, StepEntry, StoreAdmin,
    },
};

use crate::map::Map;

const SEQUENCES: u64 = 450;
const OPERATIONS: usize = 16;
const LEASE: Duration = Duration::from_mins(20);
const TTL: Duration = Duration::from_mins(30);
/// Redis counts whole milliseconds, so a record with no TTL can last this long.
const SHORTEST_LIFE: Duration = Duration::from_millis(2);

/// Each must be in some line of the form `{kind} {operation} {answer}`.
const SITUATIONS: &[&str] = &[
    "ordinary Claim Acquired { attempt: 1",
    "ordinary Claim Acquired { attempt: 2",
    "ordinary Claim Settled",
    "ordinary Renew Held",
    "ordinary Renew Lost",
    "ordinary Complete Held",
    "ordinary Complete Lost",
    "state: Completed",
    "resumable Claim Acquired { attempt: 1, steps: [] }",
    "resumable Claim Acquired { attempt: 1, steps: [StepEntry",
    "resumable Claim Acquired { attempt: 2, steps: [StepEntry",
    "resumable Claim Settled",
    "resumable Renew Held",
    "resumable Renew Lost",
    "resumable Complete Held",
    "resumable Complete Lost",
    "resumable RecordStep(\"a\") Held",
    "resumable RecordStep(\"a\") Lost",
    "resumable RecordStep(\"a\") Lost, and the record has that name",
    "resumable RecordStep(\"a\") Held, and the record has that name",
    "resumable CommitStep(\"a\") Held",
    "resumable CommitStep(\"a\") Lost, and the record has that name",
    "resumable Claim Acquired { attempt: 1, steps: [] }, after steps expired",
    "ordinary Claim Acquired { attempt: 1 }, after steps expired",
    "resumable Complete Held, after steps expired",
    "resumable Suspend None",
    "resumable Suspend Some",
    "ordinary Resolve true",
    "resumable Resolve true",
    "Resolve false",
];

#[derive(Clone, Copy, Debug)]
enum Operation {
    Claim,
    Renew,
    Complete,
    Release,
    RecordStep(&'static str),
    /// By the statement of a `transaction` step, where the store has one.
    CommitStep(&'static str),
    Suspend,
    Forget(Forget),
    /// With the entry that the operator saw last.
    Resolve,
}

impl Operation {
    fn choose(rng: &mut Xoshiro256PlusPlus, claim: &Claim) -> Self {
        match rng.random_range(0..if claim.is_resumable() { 35 } else { 22 }) {
            0..9 => Self::Claim,
            9..12 => Self::Renew,
            12..14 => Self::Complete,
            14..18 => Self::Release,
            18 => Self::Forget(Forget::If(KeyState::Abandoned)),
            19 => Self::Forget(Forget::Always),
            20..22 => Self::Resolve,
            22..24 => Self::Suspend,
            24..27 => Self::CommitStep(["a", "b"].choose(rng).unwrap()),
            _ => Self::RecordStep(["a", "b", "c"].choose(rng).unwrap()),
        }
    }
}

/// What the statement of a `transaction` step must do: record it, unless its name is taken.
async fn commit_step(
    store: &(impl Store + StoreAdmin),
    claim: &Claim,
    step: StepEntry,
) -> Ownership {
    let entry = store.get(claim.storage_key()).await.unwrap();
    if has_step(entry.as_ref(), &step.name) {
        return Ownership::Lost;
    }
    store.record_step(claim, step).await.unwrap()
}

fn has_step(entry: Option<&Entry>, name: &[u8]) -> bool {
    let steps = entry.and_then(|entry| entry.steps.as_ref());
    steps.is_some_and(|steps| steps.iter().any(|step| step.name == name))
}

async fn answer<S: Store + StoreAdmin>(
    store: &S,
    commit_step: &impl AsyncFn(&S, &Claim, StepEntry) -> Ownership,
    operation: Operation,
    claim: &Claim,
    seen: Option<&Entry>,
) -> String {
    let bytes = Bytes::copy_from_slice(claim.owner().as_bytes());
    match operation {
        Operation::Claim => format!("{:?}", store.claim(claim).await.unwrap()),
        Operation::Renew => format!("{:?}", store.renew(claim).await.unwrap()),
        Operation::Complete => format!("{:?}", store.complete(claim, bytes).await.unwrap()),
        Operation::Release => format!("{:?}", store.release(claim).await.unwrap()),
        Operation::RecordStep(name) => {
            let step = StepEntry::new(name.into(), bytes);
            format!("{:?}", store.record_step(claim, step).await.unwrap())
        }
        Operation::CommitStep(name) => {
            let step = StepEntry::new(name.into(), bytes);
            format!("{:?}", commit_step(store, claim, step).await)
        }
        Operation::Suspend => format!("{:?}", store.suspend(claim).await.unwrap()),
        Operation::Forget(when) => {
            (store.forget(claim.storage_key(), when).await.unwrap()).to_string()
        }
        Operation::Resolve => match seen {
            Some(seen) => (store.complete_abandoned(seen, bytes).await.unwrap()).to_string(),
            None => "nothing seen".into(),
        },
    }
}

/// Whether the key starts with an expired record that had a step, and some owners have no TTL, so
/// that their records expire as soon as they end or lapse.
fn has_expiry(seed: u64) -> bool {
    seed.is_multiple_of(4)
}

/// In half of the cases an ordinary record follows it, and is forgotten.
async fn leave_an_expired_step(store: &(impl Store + StoreAdmin), seed: u64, key: &ScopedKey) {
    let claim = || {
        Claim::new(
            key.clone(),
            Fingerprint::new(1, [0; 32]),
            LEASE,
            Duration::ZERO,
        )
    };
    let (first, step) = (
        claim().resumable(),
        StepEntry::new("a".into(), "old".into()),
    );
    store.claim(&first).await.unwrap();
    assert_eq!(
        store.record_step(&first, step).await.unwrap(),
        Ownership::Held
    );
    store.complete(&first, Bytes::new()).await.unwrap();
    sleep(SHORTEST_LIFE).await;
    if seed.is_multiple_of(8) {
        assert_eq!(
            store.claim(&claim()).await.unwrap(),
            ClaimOutcome::acquired(1)
        );
        assert!(
            store
                .forget(&key.storage_key(), Forget::Always)
                .await
                .unwrap()
        );
    }
}

/// Of three seeds, one has only ordinary owners, one only resumable ones, and one has both.
fn owners(seed: u64, rng: &mut Xoshiro256PlusPlus) -> [Claim; 5] {
    let key = ScopedKey::new("", Caller::Global, &seed.to_string());
    [0, 0, 0, 0, 1].map(|request| {
        let policy = [OnAbandoned::Refuse, OnAbandoned::Rerun, OnAbandoned::Rerun];
        let expires = has_expiry(seed) && rng.random_bool(0.5);
        let ttl = if expires { Duration::ZERO } else { TTL };
        let claim = Claim::new(key.clone(), Fingerprint::new(1, [request; 32]), LEASE, ttl)
            .with_on_abandoned(*policy.choose(rng).unwrap());
        if rng.random_bool([0.0, 1.0, 0.5][seed as usize % 3]) {
            claim.resumable()
        } else {
            claim
        }
    })
}

#[track_caller]
fn assert_same_entry(found: Option<&Entry>, expected: Option<&Entry>, trace: &str) {
    let contents = |it: &Entry| (it.key.clone(), it.record.clone(), it.steps.clone());
    assert_eq!(found.map(contents), expected.map(contents), "{trace}");
    if let (Some(found), Some(expected)) = (found, expected) {
        let apart = (found.expires_at.duration_since(expected.expires_at))
            .unwrap_or_else(|early| early.duration());
        assert!(
            apart < LEASE / 4,
            "{trace}\nthe expiries are {apart:?} apart"
        );
    }
}

async fn agrees_with_the_state_machine<S: Store + StoreAdmin>(
    store: S,
    stores_commit_step: impl AsyncFn(&S, &Claim, StepEntry) -> Ownership,
) {
    let (machine, mut reached) = (Adapter::new(Map::default()), BTreeSet::new());
    for seed in 0..SEQUENCES {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
        let owners = owners(seed, &mut rng);
        let (mut trace, mut index) = (format!("seed {seed}:"), 0);
        let (mut seen_in_store, mut seen_in_machine) = (None, None);
        let (mut before, mut have_steps_expired) = (None::<Entry>, has_expiry(seed));
        if has_expiry(seed) {
            leave_an_expired_step(&machine, seed, owners[0].key()).await;
            leave_an_expired_step(&store, seed, owners[0].key()).await;
        }
        for _ in 0..OPERATIONS {
            // An owner has to act several times in a row to get far.
            if rng.random_bool(0.6) {
                index = rng.random_range(0..owners.len());
            }
            let lease = LEASE * rng.random_range(0..2);
            let claim = owners[index].clone().with_lease(lease);
            let operation = Operation::choose(&mut rng, &claim);
            let kind = ["ordinary", "resumable"][usize::from(claim.is_resumable())];
            let ttl = claim.ttl();
            trace += &format!("\n{operation:?} by {index}, {kind}, lease {lease:?}, TTL {ttl:?}");
            // The statement may not read leases, so it cannot see that a record has expired.
            if matches!(operation, Operation::CommitStep(_)) && before.is_none() && has_expiry(seed)
            {
                continue;
            }

            let expected = answer(
                &machine,
                &commit_step,
                operation,
                &claim,
                seen_in_machine.as_ref(),
            )
            .await;
            let got = answer(
                &store,
                &stores_commit_step,
                operation,
                &claim,
                seen_in_store.as_ref(),
            )
            .await;
            assert_eq!(got, expected, "{trace}");
            let circumstance = match operation {
                _ if have_steps_expired => ", after steps expired",
                Operation::RecordStep(name) | Operation::CommitStep(name)
                    if has_step(before.as_ref(), name.as_bytes()) =>
                {
                    ", and the record has that name"
                }
                _ => "",
            };
            reached.insert(format!("{kind} {operation:?} {expected}{circumstance}"));
            if ttl.is_zero() && matches!(operation, Operation::Claim | Operation::Complete) {
                sleep(SHORTEST_LIFE).await;
            }

            let found = store.get(claim.storage_key()).await.unwrap();
            let expected = machine.get(claim.storage_key()).await.unwrap();
            assert_same_entry(found.as_ref(), expected.as_ref(), &trace);
            have_steps_expired &= expected.is_none();
            before = expected.clone();
            // What the operator saw may go stale, but never outlives its record: whether two
            // records have the same time of claim depends on each store's clock.
            if found.is_none() || rng.random_bool(0.6) {
                (seen_in_store, seen_in_machine) = (found, expected);
            }
        }
    }
    for situation in SITUATIONS {
        assert!(
            reached.iter().any(|it| it.contains(situation)),
            "no `{situation}`"
        );
    }
}

#[tokio::test]
async fn the_memory_store_agrees_with_the_state_machine() {
    agrees_with_the_state_machine(MemoryStore::new(), commit_step).await;
}

#[cfg(feature = "redis")]
#[tokio::test]
async fn redis_agrees_with_the_state_machine() {
    let server = test_servers::Redis::start();
    let store = tower_idempotency::RedisStore::connect(server.url()).await;
    agrees_with_the_state_machine(store.unwrap(), commit_step).await;
}

#[cfg(all(feature = "postgres", feature = "testkit"))]
#[tokio::test]
async fn postgres_agrees_with_the_state_machine() {
    let server = test_servers::Postgres::start();
    let store = tower_idempotency::PostgresStore::connect(server.url()).await;
    let pool = sqlx::PgPool::connect(&server.url()).await.unwrap();
    let by_statement = async |store: &tower_idempotency::PostgresStore, claim: &Claim, step| {
        let steps = tower_idempotency::store::transaction::steps_of(store.transactions().unwrap());
        let steps = steps.unwrap();
        let statement = sqlx::query(sqlx::AssertSqlSafe(steps.sql()));
        match statement
            .bind(steps.parameter(claim, &step))
            .execute(&pool)
            .await
        {
            Ok(_) => Ownership::Held,
            Err(sqlx::Error::Database(_)) => Ownership::Lost,
            Err(error) => panic!("{error}"),
        }
    };
    agrees_with_the_state_machine(store.unwrap(), by_statement).await;
}

#[cfg(feature = "sqlite")]
#[tokio::test]
async fn sqlite_agrees_with_the_state_machine() {
    let folder = tempfile::tempdir().unwrap();
    let store = tower_idempotency::SqliteStore::open(folder.path().join("keys.db")).await;
    agrees_with_the_state_machine(store.unwrap(), commit_step).await;
}
