use std::{
    fs::{self, File},
    sync::Arc,
    time::{Duration, Instant},
};

use redis::{AsyncConnectionConfig, aio::MultiplexedConnection};
use test_servers::{Folder, Redis, RedisCluster, RedisConfig};
use tower_idempotency::{
    RedisStore, Store,
    store::{
        Bytes, Caller, Expiry, Lease, Purpose, Row, ScopedKey, StorageKey, StoreError,
        StoreErrorKind, Version, Write, Written,
    },
};

pub(crate) const HOUR: Duration = Duration::from_secs(3600);
pub(crate) const RESPONSE: Bytes = Bytes::from_static(b"the response");

pub(crate) const RUNNING: Bytes = Bytes::from_static(b"running");

/// The access rules in the manual.
pub(crate) fn documented_rules() -> String {
    let mut lines = include_str!("../../docs/redis.md").lines();
    let rules = lines.find_map(|line| line.strip_prefix("user app "));
    rules.unwrap().replace(">password", ">s3cret")
}

pub(crate) async fn connect(url: &str) -> RedisStore {
    RedisStore::connect(url).await.unwrap()
}

/// A connection such as an application has.
pub(crate) async fn own_connection(url: &str) -> MultiplexedConnection {
    let client = redis::Client::open(url).unwrap();
    let patient = AsyncConnectionConfig::new().set_response_timeout(None);
    let connection = client.get_multiplexed_async_connection_with_config(&patient);
    connection.await.unwrap()
}

/// Starts a replica, and waits until it is the `nth` that answers its primary.
pub(crate) fn replica_of(primary: &Redis, nth: usize) -> Redis {
    let follow = format!("replicaof 127.0.0.1 {}", primary.port());
    let replica = Redis::start_with(RedisConfig::new().in_memory().line(follow));
    primary.wait_for_replicas(nth);
    replica
}

/// A cluster with replicas, in which a stalled test machine causes no failover.
pub(crate) fn steady_cluster() -> RedisCluster {
    let cluster = RedisCluster::start_with_replicas(&RedisConfig::new().in_memory());
    for node in &cluster.nodes {
        node.cli(&["CONFIG", "SET", "cluster-node-timeout", "60000"]);
    }
    cluster
}

/// Polls, and lets the store's own tasks run meanwhile.
pub(crate) async fn until(mut condition: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition().await {
        assert!(Instant::now() < deadline, "the condition never came true");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

/// Claims new keys until one is refused with these words.
pub(crate) async fn until_refused(store: &RedisStore, words: &str) {
    until(async || {
        let key = rand::random::<u64>().to_string();
        start(store, &key).await.is_err_and(|error| {
            error.kind() == StoreErrorKind::Refused && error.to_string().contains(words)
        })
    })
    .await;
}

/// Where the row of `key` is kept, by these tests and by the [shop](crate::shop).
pub(crate) fn place(key: &str) -> StorageKey {
    ScopedKey::new("shop", Caller::User("ann"), key).storage_key()
}

/// The Redis key of `key`, under the default prefix.
pub(crate) fn name(key: &str) -> String {
    format!("idempotency:{}", place(key))
}

fn leased(purpose: Purpose) -> Write {
    let mut write = Write::new(purpose, RUNNING, Expiry::In(2 * HOUR));
    write.lease = Lease::For(HOUR);
    write
}

pub(crate) fn claim() -> Write {
    leased(Purpose::Start)
}

pub(crate) fn takeover() -> Write {
    leased(Purpose::TakeOver)
}

pub(crate) fn renewal() -> Write {
    leased(Purpose::Renew)
}

pub(crate) fn step() -> Write {
    let mut write = Write::new(Purpose::Other, RUNNING, Expiry::Keep);
    write.lease = Lease::Keep;
    write.appends.push("a result".into());
    resumable(write)
}

pub(crate) fn suspension() -> Write {
    let mut write = leased(Purpose::Other);
    write.lease = Lease::For(Duration::ZERO);
    write
}

pub(crate) fn completion() -> Write {
    Write::new(Purpose::Other, RESPONSE, Expiry::In(HOUR))
}

pub(crate) fn release() -> Write {
    let mut write = Write::new(Purpose::Free, "free".into(), Expiry::In(HOUR));
    write.clears = true;
    write
}

pub(crate) fn resumable(mut write: Write) -> Write {
    write.expects_entries = true;
    write
}

/// Claims a key that is expected to be new.
pub(crate) async fn start(store: &RedisStore, key: &str) -> Result<Written, StoreError> {
    store.write(&place(key), None, &claim()).await
}

/// Makes the write whatever is there, and gives its version.
pub(crate) async fn put(
    store: &RedisStore,
    key: &str,
    write: &Write,
) -> Result<Version, StoreError> {
    let key = place(key);
    let mut expected = store.read(&key).await?.map(|(row, _)| row.version);
    while let Written::Conflict(row) = store.write(&key, expected, write).await? {
        expected = row.map(|row| row.version);
    }
    Ok(write.version)
}

pub(crate) async fn row(store: &RedisStore, key: &str) -> Row {
    let key = place(key);
    eventually(async || store.read(&key).await).await.unwrap().0
}

#[track_caller]
pub(crate) fn conflict(written: Result<Written, StoreError>) -> Row {
    match written {
        Ok(Written::Conflict(Some(row))) => row,
        other => panic!("no row was in the way: {other:?}"),
    }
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
    let (key, mut expected) = (place(key), None);
    for write in [claim(), completion()] {
        match eventually(async || store.write(&key, expected, &write).await).await {
            Written::Yes => {}
            // An earlier copy has landed.
            other => assert_eq!(conflict(Ok(other)).version, write.version),
        }
        expected = Some(write.version);
    }
}

pub(crate) async fn assert_replays(store: &RedisStore, key: &str) {
    let written = eventually(async || start(store, key).await).await;
    assert_eq!(conflict(Ok(written)).head, RESPONSE, "{key}");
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

/// A script may carry on after a denial, which then shows only in the server's log.
pub(crate) fn assert_no_script_was_denied(redis: &Redis) {
    let denials = redis.cli(&["ACL", "LOG", "100"]);
    assert!(!denials.contains("context\nlua"), "{denials}");
}

pub(crate) async fn log_of(work: impl Future) -> String {
    let folder = Folder::create();
    let path = folder.path().join("log");
    let log = tracing_subscriber::fmt().with_writer(Arc::new(File::create(&path).unwrap()));
    // With one subscriber only, another test's thread could mark a message as unwanted by all.
    let _second = tracing::Dispatch::new(tracing::subscriber::NoSubscriber::new());
    // The test's runtime has one thread, so this covers the store's tasks too.
    let _logging = tracing::subscriber::set_default(log.finish());
    work.await;
    fs::read_to_string(path).unwrap()
}
