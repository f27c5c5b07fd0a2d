use futures_util::{FutureExt, future::join_all};
use test_servers::{Folder, Proxy, Redis, RedisCluster, RedisConfig, RedisSentinel};
use tower_idempotency::{
    RedisStore, Store,
    store::{Forget, StoreAdmin, StoreErrorKind, Written},
};

use crate::{
    conformance::conforms,
    shop::Shop,
    support::{
        RUNNING, assert_replays, claim, completion, conflict, connect, documented_rules,
        eventually, keys, name, place, put, release, renewal, replica_of, resumable, run_first,
        start, statistic, steady_cluster, step, suspension, takeover, until, until_refused,
    },
};

fn pair() -> (Redis, Redis) {
    let primary = Redis::start();
    let replica = replica_of(&primary, 1);
    (primary, replica)
}

/// A store whose replicas have answered once.
async fn waiting(url: &str) -> RedisStore {
    let store = connect(url).await;
    for key in keys("before") {
        run_first(&store, &key).await;
    }
    store
}

#[tokio::test(flavor = "multi_thread")]
async fn a_primary_with_a_replica_keeps_every_rule() {
    let (primary, _replica) = pair();
    conforms(waiting(&primary.url()).await).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cluster_with_replicas_keeps_every_rule() {
    let cluster = steady_cluster();
    conforms(waiting(&cluster.url()).await).await;
}

#[tokio::test]
async fn no_write_is_reported_until_the_replica_has_it() {
    let (primary, replica) = pair();
    let store = waiting(&primary.url()).await;
    let writes = [
        ("completing", completion()),
        ("releasing", release()),
        ("stepping", step()),
        ("suspending", suspension()),
    ];
    for (key, _) in &writes {
        put(&store, key, &claim()).await.unwrap();
    }
    let new = claim();

    replica.pause();
    let kind = async |key, write| put(&store, key, write).await.unwrap_err().kind();
    assert_eq!(kind("new", &new).await, StoreErrorKind::Unavailable);
    let takeover = takeover();
    // The second time each is on the primary already, and that must not be taken for enough.
    for _ in 0..2 {
        assert_eq!(kind("new", &new).await, StoreErrorKind::Refused);
        for (key, write) in &writes {
            assert_eq!(kind(key, write).await, StoreErrorKind::Unavailable);
        }
        assert_eq!(kind("suspending", &takeover).await, StoreErrorKind::Refused);
    }
    assert_replays(&store, "completing").await;
    let outdated = Some(new.version);
    let found = conflict(store.write(&place("stepping"), outdated, &takeover).await);
    assert_eq!(found.head, RUNNING);
    put(&store, "stepping", &renewal()).await.unwrap();
    assert!(store.check_health().await.is_err());

    replica.resume();
    for (key, write) in writes.iter().chain([&("new", new.clone())]) {
        eventually(async || put(&store, key, write).await).await;
    }
}

#[tokio::test]
async fn an_operators_write_waits_too() {
    let (primary, replica) = pair();
    let store = waiting(&primary.url()).await;
    assert_eq!(Shop::new(store.clone()).send("/plain", "order").await, 200);
    replica.pause();
    // The second finds the first on the primary, which is not enough.
    for _ in 0..2 {
        assert!(store.erase(&place("order")).await.is_err());
    }
    assert!(store.forget(&place("order"), Forget::Always).await.is_err());
}

#[tokio::test]
async fn a_replay_is_one_command_and_no_wait() {
    let (primary, _replica) = pair();
    let store = waiting(&primary.url()).await;
    put(&store, "steps", &resumable(completion()))
        .await
        .unwrap();
    let counts =
        || ["wait", "evalsha"].map(|name| statistic(&primary, &format!("cmdstat_{name}:calls=")));
    let [waits, scripts] = counts();
    assert_replays(&store, "before-0").await;
    assert_eq!(counts(), [waits, scripts]);
    conflict(
        store
            .write(&place("steps"), None, &resumable(claim()))
            .await,
    );
    assert_eq!(counts(), [waits, scripts + 1]);
}

#[tokio::test]
async fn a_first_write_that_is_parked_holds_up_no_other() {
    let cluster = RedisCluster::start_with_replicas(&RedisConfig::new());
    let store = connect(&cluster.url()).await;
    let (key, write) = (place("parked"), completion());
    let mut parked = store.write(&key, None, &write);
    assert!(parked.as_mut().now_or_never().is_none());
    run_first(&store, "order").await;
}

#[tokio::test]
async fn every_one_of_the_replicas_asked_for_must_answer() {
    let (primary, _replica) = pair();
    let store = connect(&primary.url()).await.wait_for_replicas(2);
    let error = start(&store, "first").await.unwrap_err().to_string();
    assert!(error.contains("needs 2"), "{error}");
    let _second = replica_of(&primary, 2);
    run_first(&store, "second").await;
}

#[tokio::test]
async fn without_its_replica_a_new_key_gets_503_and_runs_once_on_its_retry() {
    let (primary, replica) = pair();
    let store = waiting(&primary.url()).await;
    let [shop, other] = [(); 2].map(|()| Shop::new(store.clone()));
    assert_eq!(shop.send("/plain", "done").await, 200);

    replica.pause();
    assert_eq!(shop.send("/plain", "waited").await, 503);
    let stored = primary.cli(&["DBSIZE"]);
    assert_eq!(shop.send("/plain", "unwritten").await, 503);
    assert_eq!(primary.cli(&["DBSIZE"]), stored);
    assert_eq!(shop.send("/plain", "done").await, 200);
    assert_eq!(shop.starts(), 1);

    replica.resume();
    shop.layer.drain().await;
    for key in ["waited", "unwritten", "waited", "unwritten"] {
        assert_eq!(other.send("/plain", key).await, 200);
    }
    assert_eq!((shop.starts(), other.starts()), (1, 2));
}

#[tokio::test]
async fn the_connection_that_serves_replays_never_waits() {
    let (primary, replica) = pair();
    let store = waiting(&primary.url()).await;
    replica.pause();
    let replay_meanwhile = async {
        // The store goes on waiting for as long as the replica is silent.
        until(async || primary.cli(&["CLIENT", "LIST"]).contains("flags=b ")).await;
        let waits = statistic(&primary, "cmdstat_wait:calls=");
        for _ in 0..100 {
            assert_replays(&store, "before-0").await;
        }
        assert!(statistic(&primary, "cmdstat_wait:calls=") - waits < 50);
    };
    let (claimed, ()) = tokio::join!(start(&store, "new"), replay_meanwhile);
    assert!(claimed.is_err());
}

#[tokio::test]
async fn concurrent_writes_share_a_wait() {
    let (primary, _replica) = pair();
    let store = waiting(&primary.url()).await;
    let before = statistic(&primary, "cmdstat_wait:calls=");
    let keys: Vec<_> = (0..200).map(|number| number.to_string()).collect();
    for written in join_all(keys.iter().map(|key| start(&store, key))).await {
        assert_eq!(written.unwrap(), Written::Yes);
    }
    let waits = statistic(&primary, "cmdstat_wait:calls=") - before;
    assert!((1..100).contains(&waits), "{waits}");
}

#[tokio::test]
async fn a_repeat_on_a_new_connection_still_waits_for_its_first_copy() {
    let (primary, replica) = pair();
    let plain = connect(&primary.url()).await.wait_for_replicas(0);
    let completion = completion();
    let store = waiting(&primary.url()).await;
    replica.pause();
    put(&plain, "order", &completion).await.unwrap();
    assert!(put(&store, "order", &completion).await.is_err());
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
        if start(&store, &key).await.is_ok() {
            assert_eq!(new.cli(&["EXISTS", &name(&key)]), "1");
        }
    }
    assert_eq!(new.cli(&["EXISTS", &name("before-19")]), "1");
}

#[tokio::test]
async fn a_failover_can_lose_a_replayed_response_but_not_its_claim() {
    let (mut old, new) = pair();
    let store = waiting(&old.url()).await;
    let claimed = put(&store, "order", &claim()).await.ok();
    new.cli(&["REPLICAOF", "NO", "ONE"]);
    assert!(put(&store, "order", &completion()).await.is_err());
    assert_replays(&store, "order").await;

    old.kill();
    let store = connect(&(new.url() + "?accept_loss=true")).await;
    assert_eq!(conflict(start(&store, "order").await).head, RUNNING);
    // An owner that is still alive was told of the failure, and writes again.
    let again = store.write(&place("order"), claimed, &completion()).await;
    assert_eq!(again.unwrap(), Written::Yes);
    assert_replays(&store, "order").await;
}

#[tokio::test]
async fn a_shard_without_its_replica_refuses_only_its_own_new_keys() {
    let cluster = steady_cluster();
    let store = waiting(&cluster.url()).await;
    let is_on_first = |key: &String| cluster.nodes[0].cli(&["EXISTS", &name(key)]) == "0";
    let (stricken, others): (Vec<_>, Vec<_>) = keys("after").partition(is_on_first);
    assert!(stricken.len() > 1 && !others.is_empty());

    cluster.nodes[3].pause();
    for key in &stricken {
        assert!(start(&store, key).await.is_err());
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
async fn a_user_who_may_not_wait_is_told_so() {
    let user = |name, more| format!("user {name} {} {more}", documented_rules());
    let config = RedisConfig::new().line(user("app", ""));
    let primary = Redis::start_with(config.line(user("other", "-wait")));
    let _replica = replica_of(&primary, 1);
    let url = |user| format!("redis://{user}:s3cret@127.0.0.1:{}", primary.port());
    waiting(&url("app")).await;
    let store = connect(&url("other")).await;
    let error = start(&store, "order").await.unwrap_err();
    assert!(error.to_string().contains("'wait'"), "{error}");
}

#[tokio::test]
async fn a_lone_server_that_syncs_each_write_is_sent_no_wait_even_after_a_backup() {
    let (redis, folder) = (Redis::start(), Folder::create());
    let backup = folder.path().join("backup.rdb");
    redis.cli(&["--rdb", backup.to_str().unwrap()]);
    assert_eq!(statistic(&redis, "repl_backlog_active:"), 1);
    waiting(&redis.url()).await;
    assert_eq!(statistic(&redis, "cmdstat_wait:calls="), 0);
}

#[tokio::test]
async fn replicas_are_waited_for_as_they_come_and_go_but_never_none() {
    let primary = Redis::start();
    let store = waiting(&primary.url()).await;
    let [mut first, mut second] = [1, 2].map(|nth| replica_of(&primary, nth));
    second.pause();
    // Asking for fewer than there are would leave the silent one to be promoted.
    until_refused(&store.clone().wait_for_replicas(1), "needs 2").await;
    second.kill();
    run_first(&store, "with one").await;

    first.kill();
    until_refused(&store, "needs 1").await;
    until_refused(&connect(&primary.url()).await, "needs 1").await;
    run_first(
        &connect(&(primary.url() + "?wait_for_replicas=0")).await,
        "alone",
    )
    .await;
}

#[tokio::test]
async fn accepting_loss_still_waits_even_where_info_is_forbidden() {
    let (primary, replica) = pair();
    primary.cli(&["ACL", "SETUSER", "default", "-info"]);
    let store = waiting(&(primary.url() + "?accept_loss=true")).await;
    replica.pause();
    until_refused(&store, "needs 1").await;
}

#[tokio::test]
async fn a_dropped_connection_costs_no_write() {
    let (primary, _replica) = pair();
    let store = waiting(&primary.url()).await;
    primary.cli(&["CLIENT", "KILL", "TYPE", "normal"]);
    assert_eq!(start(&store, "order").await.unwrap(), Written::Yes);
}

#[tokio::test]
async fn a_replica_that_only_the_cluster_counts_is_waited_for() {
    let cluster = steady_cluster();
    let id = cluster.nodes[0].cli(&["CLUSTER", "MYID"]);
    assert_eq!(cluster.nodes[4].cli(&["CLUSTER", "REPLICATE", &id]), "OK");
    cluster.nodes[0].wait_for_replicas(2);
    cluster.nodes[4].cli(&[
        "CONFIG",
        "SET",
        "masterauth",
        "wrong",
        "masteruser",
        "nobody",
    ]);
    cluster.nodes[4].cli(&["CLIENT", "KILL", "TYPE", "master"]);
    cluster.nodes[0].wait_for_replicas(1);
    // With this prefix, every key is on the first primary.
    until_refused(&connect(&(cluster.url() + "?prefix={b}")).await, "needs 2").await;
}

#[tokio::test]
#[should_panic = "make the store with `RedisStore::connect`"]
async fn the_applications_own_connection_is_never_blocked() {
    let redis = Redis::start();
    let client = redis::Client::open(redis.url()).unwrap();
    let store = RedisStore::from_connection(client.get_connection_manager().await.unwrap());
    let _ = store.await.unwrap().wait_for_replicas(1);
}
