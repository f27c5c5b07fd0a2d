use std::{
    fs::{self, File},
    sync::Arc,
    time::{Duration, Instant},
};

use test_servers::{Folder, Redis};
use tower_idempotency::{
    RedisStore, Store,
    store::{Bytes, Caller, Claim, ClaimOutcome, Fingerprint, Ownership, ScopedKey, StoreError},
};
use tracing::instrument::WithSubscriber;

pub(crate) const HOUR: Duration = Duration::from_secs(3600);
pub(crate) const RESPONSE: Bytes = Bytes::from_static(b"the response");

/// The access rules in the manual.
pub(crate) const DOCUMENTED_RULES: &str = "on >s3cret ~idempotency:* +set +get +getrange +strlen \
    +pttl +pexpire +pexpiretime +del +scan +time +eval +evalsha +ping +info +select +cluster|slots \
    +asking";

pub(crate) async fn connect(url: &str) -> RedisStore {
    RedisStore::connect(url).await.unwrap()
}

/// A claim with a new owner.
pub(crate) fn bid(key: &str) -> Claim {
    let key = ScopedKey::new("shop", Caller::User("ann"), key);
    Claim::new(key, Fingerprint::new(1, [0xfe; 32]), HOUR, HOUR)
}

/// The Redis key of `key`, under the default prefix.
pub(crate) fn name(key: &str) -> String {
    format!("idempotency:{}", bid(key).storage_key())
}

/// Enough keys to reach every primary of a cluster.
pub(crate) fn keys(stem: &str) -> impl Iterator<Item = String> {
    (0..20).map(move |number| format!("{stem}-{number}"))
}

/// Repeats a store call until the store answers, as the engine does.
pub(crate) async fn eventually<T>(call: impl AsyncFn() -> Result<T, StoreError>) -> T {
    let deadline = Instant::now() + Duration::from_secs(90);
    loop {
        match tokio::time::timeout(Duration::from_secs(1), call()).await {
            Ok(Ok(answer)) => return answer,
            failure => assert!(Instant::now() < deadline, "{:?}", failure.map(Result::err)),
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

/// Claims a new key and stores [`RESPONSE`].
pub(crate) async fn run_first(store: &RedisStore, key: &str) {
    let claim = bid(key);
    let outcome = eventually(async || store.claim(&claim).await).await;
    assert_eq!(outcome, ClaimOutcome::acquired(1));
    let ownership = eventually(async || store.complete(&claim, RESPONSE).await).await;
    assert_eq!(ownership, Ownership::Held);
}

pub(crate) async fn assert_replays(store: &RedisStore, key: &str) {
    match eventually(async || store.claim(&bid(key)).await).await {
        ClaimOutcome::Held(record) => assert_eq!(record.response(), Some(&RESPONSE)),
        outcome => panic!("{key} is not replayed: {outcome:?}"),
    }
}

/// A connection of the test's own, for binary values.
pub(crate) fn raw(url: &str) -> redis::Connection {
    redis::Client::open(url).unwrap().get_connection().unwrap()
}

/// The number after `label` in `INFO everything`, or zero.
pub(crate) fn statistic(redis: &Redis, label: &str) -> u64 {
    let info = redis.cli(&["INFO", "everything"]);
    let rest = info.split_once(label).map_or("0", |(_, rest)| rest);
    let digits = rest.split(|character: char| !character.is_ascii_digit());
    digits.take(1).collect::<String>().parse().unwrap()
}

pub(crate) async fn log_of(work: impl Future) -> String {
    let folder = Folder::create();
    let path = folder.path().join("log");
    let log = tracing_subscriber::fmt().with_writer(Arc::new(File::create(&path).unwrap()));
    work.with_subscriber(log.finish()).await;
    fs::read_to_string(path).unwrap()
}
