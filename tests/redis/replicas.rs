use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use axum::{Router, body::Body, routing::post};
use futures_util::future::join_all;
use http::{Request, StatusCode};
use test_servers::{Proxy, Redis, RedisCluster, RedisConfig, RedisSentinel, wait_until};
use tower::ServiceExt;
use tower_idempotency::{
    IdempotencyLayer, RedisStore, Scope, Store,
    store::{Bytes, ClaimOutcome, Ownership, StepEntry, StoreErrorKind},
};

use crate::{
    conformance::conforms,
    support::{
        DOCUMENTED_RULES, RESPONSE, assert_replays, bid, connect, eventually, keys, log_of, name,
        run_first, statistic,
    },
};

fn replica_of(primary: &Redis) -> Redis {
    let follow = format!("replicaof 127.0.0.1 {}", primary.port());
    let replica = Redis::start_with(RedisConfig::new().line(follow));
    wait_until("the replica is in sync", || replica.is_synced_replica());
    replica
}

fn pair() -> (Redis, Redis) {
    let primary = Redis::start();
    let replica = replica_of(&primary);
    (primary, replica)
}

/// A store whose replicas have answered once.
async fn waiting(url: &str) -> RedisStore {
    let store = connect(url).await.wait_for_replicas(1);
    for key in keys("before") {
        run_first(&store, &key).await;
    }
    store
}

async fn until(condition: impl Fn() -> bool) {
    let poll = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    (tokio::time::timeout(Duration::from_secs(60), poll).await).expect("the condition comes true");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_primary_with_a_replica_keeps_every_rule() {
    let (primary, _replica) = pair();
    conforms(waiting(&primary.url()).await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cluster_with_replicas_keeps_every_rule() {
    let cluster = RedisCluster::start_with_replicas(&RedisConfig::new());
    for node in &cluster.nodes {
        node.cli(&["CONFIG", "SET", "cluster-node-timeout", "60000"]);
    }
    conforms(waiting(&cluster.url()).await).await;
}

#[tokio::test]
async fn no_write_is_reported_until_the_replica_has_it() {
    let (primary, replica) = pair();
    let store = waiting(&primary.url()).await;
    let [completing, releasing] = ["completing", "releasing"].map(bid);
    let [stepping, suspending] = ["stepping", "suspending"].map(|key| bid(key).resumable());
    for claim in [&completing, &releasing, &stepping, &suspending] {
        store.claim(claim).await.unwrap();
    }
    let (new, step) = (bid("new"), StepEntry::new("charge".into(), Bytes::new()));

    replica.pause();
    let kind = async || store.claim(&new).await.unwrap_err().kind();
    assert_eq!(kind().await, StoreErrorKind::Unavailable);
    // The second time each finds its own write on the primary, and must not take that for enough.
    for _ in 0..2 {
        assert_eq!(kind().await, StoreErrorKind::Refused);
        assert!(store.complete(&completing, RESPONSE).await.is_err());
        assert!(store.release(&releasing).await.is_err());
        assert!(store.record_step(&stepping, step.clone()).await.is_err());
        assert!(store.suspend(&suspending).await.is_err());
    }
    assert_replays(&store, "completing").await;
    assert_eq!(store.renew(&stepping).await.unwrap(), Ownership::Held);

    replica.resume();
    let claimed = eventually(async || store.claim(&new).await).await;
    assert_eq!(claimed, ClaimOutcome::acquired(1));
    let completed = eventually(async || store.complete(&completing, RESPONSE).await).await;
    let recorded = eventually(async || store.record_step(&stepping, step.clone()).await).await;
    assert_eq!([completed, recorded], [Ownership::Held; 2]);
    eventually(async || store.release(&releasing).await).await;
    eventually(async || store.suspend(&suspending).await).await;
}

#[tokio::test]
async fn every_one_of_the_replicas_asked_for_must_answer() {
    let (primary, _replica) = pair();
    let store = connect(&primary.url()).await.wait_for_replicas(2);
    let error = store.claim(&bid("first")).await.unwrap_err().to_string();
    assert!(error.ends_with("`wait_for_replicas` needs 2"), "{error}");
    let _second = replica_of(&primary);
    run_first(&store, "second").await;
}

#[tokio::test]
async fn without_its_replica_a_new_key_gets_503_and_runs_once_on_its_retry() {
    let (primary, replica) = pair();
    let starts = Arc::new(AtomicUsize::new(0));
    let counter = Arc::clone(&starts);
    let handler = async move || counter.fetch_add(1, Ordering::Relaxed).to_string();
    let store = waiting(&primary.url()).await;
    let [layer, other] = [(); 2].map(|()| IdempotencyLayer::new(store.clone(), Scope::global()));
    let send_to = async |layer: &IdempotencyLayer, key: &str| {
        let app = Router::new().route("/", post(handler.clone()).layer(layer.clone()));
        let request = Request::post("/").header("idempotency-key", key);
        let response = app.oneshot(request.body(Body::empty()).unwrap());
        response.await.unwrap().status()
    };
    let send = async |key| send_to(&layer, key).await;
    assert_eq!(send("done").await, StatusCode::OK);

    replica.pause();
    assert_eq!(send("waited").await, StatusCode::SERVICE_UNAVAILABLE);
    let stored = primary.cli(&["DBSIZE"]);
    assert_eq!(send("unwritten").await, StatusCode::SERVICE_UNAVAILABLE);
    assert_eq!(primary.cli(&["DBSIZE"]), stored);
    assert_eq!(send("done").await, StatusCode::OK);
    assert_eq!(starts.load(Ordering::Relaxed), 1);

    replica.resume();
    layer.drain().await;
    for key in ["waited", "unwritten", "waited", "unwritten"] {
        assert_eq!(send_to(&other, key).await, StatusCode::OK);
    }
    assert_eq!(starts.load(Ordering::Relaxed), 3);
}

#[tokio::test]
async fn the_connection_that_serves_replays_never_waits() {
    let (primary, replica) = pair();
    let store = waiting(&primary.url()).await;
    replica.pause();
    let replay_meanwhile = async {
        // The store goes on waiting for as long as the replica is silent.
        until(|| primary.cli(&["CLIENT", "LIST"]).contains("flags=b ")).await;
        let waits = statistic(&primary, "cmdstat_wait:calls=");
        for _ in 0..100 {
            assert_replays(&store, "before-0").await;
        }
        assert!(statistic(&primary, "cmdstat_wait:calls=") - waits < 50);
    };
    let claim = bid("new");
    let (claimed, ()) = tokio::join!(store.claim(&claim), replay_meanwhile);
    assert!(claimed.is_err());
}

#[tokio::test]
async fn concurrent_writes_share_a_wait() {
    let (primary, _replica) = pair();
    let store = waiting(&primary.url()).await;
    let before = statistic(&primary, "cmdstat_wait:calls=");
    let claims: Vec<_> = (0..200).map(|number| bid(&number.to_string())).collect();
    for outcome in join_all(claims.iter().map(|claim| store.claim(claim))).await {
        assert_eq!(outcome.unwrap(), ClaimOutcome::acquired(1));
    }
    let waits = statistic(&primary, "cmdstat_wait:calls=") - before;
    assert!((1..100).contains(&waits), "{waits}");
}

#[tokio::test]
async fn a_repeat_on_a_new_connection_still_waits_for_its_first_copy() {
    let (primary, replica) = pair();
    let claim = bid("order");
    let plain = connect(&primary.url()).await;
    plain.claim(&claim).await.unwrap();
    let store = waiting(&primary.url()).await;
    replica.pause();
    plain.complete(&claim, RESPONSE).await.unwrap();
    assert!(store.complete(&claim, RESPONSE).await.is_err());
}

#[tokio::test]
async fn both_connections_follow_an_address_to_the_promoted_replica() {
    let (old, new) = pair();
    let proxy = Proxy::start(old.port());
    let store = waiting(&proxy.reroute(&old.url())).await;
    new.cli(&["REPLICAOF", "NO", "ONE"]);
    old.cli(&["REPLICAOF", "127.0.0.1", &new.port().to_string()]);
    proxy.set_upstream(new.port());
    run_first(&store, "after").await;
    assert_replays(&store, "before-0").await;
}

#[tokio::test]
async fn a_primary_that_sentinels_depose_starts_nothing_that_its_successor_lacks() {
    let servers = RedisSentinel::start();
    servers.wait_until_healthy();
    let store = waiting(&servers.url()).await;
    let old = servers.primary();
    // What the sentinels do first, and the old primary does not notice.
    let new = &servers.nodes[1 - old];
    new.cli(&["REPLICAOF", "NO", "ONE"]);
    for key in keys("after") {
        if store.claim(&bid(&key)).await.is_ok() {
            assert_eq!(new.cli(&["EXISTS", &name(&key)]), "1");
        }
    }
    assert_eq!(new.cli(&["EXISTS", &name("before-19")]), "1");
}

#[tokio::test]
async fn a_failover_can_lose_a_replayed_response_but_not_its_claim() {
    let (mut old, new) = pair();
    let (store, owner) = (waiting(&old.url()).await, bid("order"));
    store.claim(&owner).await.unwrap();
    new.cli(&["REPLICAOF", "NO", "ONE"]);
    assert!(store.complete(&owner, RESPONSE).await.is_err());
    assert_replays(&store, "order").await;

    old.kill();
    let store = connect(&new.url()).await;
    let retry = store.claim(&bid("order")).await.unwrap();
    assert!(
        matches!(&retry, ClaimOutcome::Held(record) if record.response().is_none()),
        "{retry:?}"
    );
    // An owner that is still alive was told of the failure, and writes again.
    store.complete(&owner, RESPONSE).await.unwrap();
    assert_replays(&store, "order").await;
}

#[tokio::test]
async fn a_shard_without_its_replica_refuses_only_its_own_new_keys() {
    let cluster = RedisCluster::start_with_replicas(&RedisConfig::new());
    for node in &cluster.nodes {
        node.cli(&["CONFIG", "SET", "cluster-node-timeout", "60000"]);
    }
    let store = waiting(&cluster.url()).await;
    let is_on_first = |key: &String| cluster.nodes[0].cli(&["EXISTS", &name(key)]) == "0";
    let (stricken, others): (Vec<_>, Vec<_>) = keys("after").partition(is_on_first);
    assert!(stricken.len() > 1 && !others.is_empty());

    cluster.nodes[3].pause();
    for key in &stricken {
        assert!(store.claim(&bid(key)).await.is_err());
    }
    for key in &others {
        run_first(&store, key).await;
    }
    for key in keys("before") {
        assert_replays(&store, &key).await;
    }
    cluster.nodes[3].resume();
    run_first(&store, &stricken[1]).await;
}

#[tokio::test]
async fn a_user_needs_two_more_commands_and_is_told_of_the_missing_one() {
    let user = |name, more| format!("user {name} {DOCUMENTED_RULES} {more}");
    let config = RedisConfig::new().line(user("app", "+wait +pexpireat"));
    let primary = Redis::start_with(config.line(user("other", "+pexpireat")));
    let _replica = replica_of(&primary);
    let url = |user| format!("redis://{user}:s3cret@127.0.0.1:{}", primary.port());
    waiting(&url("app")).await;
    let store = connect(&url("other")).await.wait_for_replicas(1);
    let error = store.claim(&bid("order")).await.unwrap_err();
    assert!(error.to_string().contains("'wait'"), "{error}");
}

#[tokio::test]
async fn a_primary_with_replicas_is_warned_of_once_unless_the_option_is_set() {
    async fn warnings(url: &str, configure: impl Fn(RedisStore) -> RedisStore) -> usize {
        let log = log_of(async {
            let store = configure(connect(url).await);
            for key in keys("order") {
                eventually(async || store.clone().claim(&bid(&key)).await).await;
            }
        });
        log.await.matches("wait_for_replicas").count()
    }

    let primary = Redis::start();
    assert_eq!(warnings(&primary.url(), |store| store).await, 0);
    let _replica = replica_of(&primary);
    assert_eq!(warnings(&primary.url(), |store| store).await, 1);
    for count in [0, 1] {
        let set = |store: RedisStore| store.wait_for_replicas(count);
        assert_eq!(warnings(&primary.url(), set).await, 0);
    }
    let cluster = RedisCluster::start_with_replicas(&RedisConfig::new());
    assert_eq!(warnings(&cluster.url(), |store| store).await, 1);
}

#[tokio::test]
#[should_panic = "make the store with `RedisStore::connect`"]
async fn the_applications_own_connection_is_never_blocked() {
    let redis = Redis::start();
    let client = redis::Client::open(redis.url()).unwrap();
    let store = RedisStore::from_connection(client.get_connection_manager().await.unwrap());
    let _ = store.await.unwrap().wait_for_replicas(1);
}
