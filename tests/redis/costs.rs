use redis::Commands;
use test_servers::{Proxy, Redis, RedisCluster};
use tower_idempotency::{
    RedisStore, Store,
    store::{Filter, KeyState, StoreAdmin, StoreErrorKind},
};

use crate::{
    shop::Shop,
    support::{
        assert_replays, claim, completion, conflict, connect, name, own_connection, place, put,
        raw, release, renewal, resumable, row, run_first, start, statistic, step, suspension,
        takeover,
    },
};

/// A store with no heartbeat to disturb a count.
async fn unwatched(url: &str) -> RedisStore {
    let store = RedisStore::from_connection_accepting_loss(own_connection(url).await);
    store.await.unwrap()
}

#[tokio::test]
async fn each_kind_of_request_takes_its_round_trips_and_no_more() {
    let redis = Redis::start();
    let proxy = Proxy::start(redis.port());
    let shop = Shop::new(unwatched(&proxy.reroute(&redis.url())).await);
    // These also load each script, which costs a server one more round trip, once.
    assert_eq!(shop.send("/plain", "completed").await, 200);
    shop.leave_running("/plain", "running").await;
    shop.leave_running("/steps/1/9", "stepping").await;
    shop.send("/refuse", "released").await;
    shop.leave_running("/plain", "abandoned").await;
    let (direct, mut lapse) = (connect(&redis.url()).await, suspension());
    lapse.head = row(&direct, "abandoned").await.head;
    put(&direct, "abandoned", &lapse).await.unwrap();

    for (path, key, status, round_trips) in [
        ("/plain", "order", 200, 2),
        ("/plain", "order", 200, 1),
        ("/plain", "running", 409, 2),
        ("/plain", "released", 200, 3),
        ("/plain", "abandoned", 200, 4),
        ("/steps/3/9", "steps", 200, 8),
        ("/steps/3/9", "steps", 200, 1),
        ("/steps/1/9", "stepping", 409, 1),
    ] {
        let before = proxy.round_trips();
        assert_eq!(shop.send(path, key).await, status);
        assert_eq!(proxy.round_trips() - before, round_trips, "{key}");
    }
}

#[tokio::test]
async fn a_step_moves_and_logs_its_own_size_and_a_replay_reads_none() {
    let redis = Redis::start();
    let shop = Shop::new(unwatched(&redis.url()).await);
    let totals = || {
        let [sent, received, logged] = [
            "total_net_input_bytes:",
            "total_net_output_bytes:",
            "aof_current_size:",
        ]
        .map(|label| statistic(&redis, label));
        [sent + received, logged]
    };
    let cost = async |steps: u32| {
        // Asking moves bytes too.
        let [first, before] = [totals(), totals()];
        let path = format!("/steps/{steps}/10000");
        assert_eq!(shop.send(&path, &steps.to_string()).await, 200);
        let after = totals();
        [0, 1].map(|at| (after[at] - before[at]).saturating_sub(before[at] - first[at]))
    };
    let (ten, hundred, replay) = (cost(10).await, cost(100).await, cost(100).await);
    println!("bytes moved and logged: 10 steps {ten:?}, 100 steps {hundred:?}");
    for (ten, hundred) in ten.into_iter().zip(hundred) {
        assert!(ten > 100_000 && hundred <= 15 * ten, "{ten}, {hundred}");
    }
    assert!(replay[0] < 10_000 && replay[1] == 0, "{replay:?}");
}

#[tokio::test]
async fn a_replay_writes_nothing_and_runs_no_script() {
    let redis = Redis::start();
    let store = connect(&redis.url()).await;
    run_first(&store, "order").await;
    let counts = || {
        ["rdb_changes_since_last_save:", "cmdstat_evalsha:calls="]
            .map(|label| statistic(&redis, label))
    };
    let () = raw(&redis.url())
        .set_ex(name("old"), b"\x01C", 3600)
        .unwrap();
    let before = counts();
    assert_replays(&store, "order").await;
    conflict(start(&store, "old").await);
    assert_eq!(counts(), before);
    assert!(!before.contains(&0));
}

#[tokio::test]
async fn a_full_server_refuses_only_new_keys() {
    let redis = Redis::start();
    let store = connect(&redis.url()).await;
    run_first(&store, "done").await;
    let finishing = claim();
    put(&store, "finishing", &finishing).await.unwrap();
    put(&store, "releasing", &claim()).await.unwrap();
    redis.cli(&["CONFIG", "SET", "maxmemory", "1"]);

    assert_replays(&store, "done").await;
    let resent = conflict(store.write(&place("finishing"), None, &finishing).await);
    assert_eq!(resent.version, finishing.version);
    for write in [renewal(), step(), takeover(), completion()] {
        put(&store, "finishing", &write).await.unwrap();
    }
    assert_replays(&store, "finishing").await;
    let released = put(&store, "releasing", &release()).await.unwrap();
    for key in ["new", "releasing"] {
        for write in [claim(), resumable(claim())] {
            let refusal = put(&store, key, &write).await.unwrap_err();
            assert_eq!(refusal.kind(), StoreErrorKind::Full);
        }
    }
    assert_eq!(row(&store, "releasing").await.version, released);
    store.check_health().await.unwrap();

    redis.cli(&["CONFIG", "SET", "maxmemory", "0"]);
    run_first(&store, "new").await;
    put(&store, "releasing", &claim()).await.unwrap();
}

#[tokio::test]
async fn a_full_cluster_replays_and_lets_a_refused_claim_be_withdrawn() {
    let cluster = RedisCluster::start();
    let store = connect(&cluster.url()).await;
    run_first(&store, "done").await;
    for node in &cluster.nodes {
        node.cli(&["CONFIG", "SET", "maxmemory", "1"]);
    }
    assert_replays(&store, "done").await;

    // The cluster driver resends unseen, so the claim is not certain to have had no effect.
    let refusal = start(&store, "new").await.unwrap_err();
    assert_eq!(refusal.kind(), StoreErrorKind::Unavailable);
    let shop = Shop::new(store.clone());
    assert_eq!(shop.send("/plain", "new").await, 503);
    shop.layer.drain().await;
    conflict(start(&store, "new").await);
    let seconds = cluster.nodes[0].cli(&["-c", "TTL", &name("new")]);
    assert!((1..=600).contains(&seconds.parse().unwrap()));
}

#[tokio::test]
async fn a_primary_short_of_replicas_still_replays() {
    let redis = Redis::start();
    let store = connect(&redis.url()).await;
    run_first(&store, "done").await;
    redis.cli(&["CONFIG", "SET", "min-replicas-to-write", "1"]);
    assert_replays(&store, "done").await;
    let refusal = start(&store, "new").await.unwrap_err();
    assert_eq!(refusal.kind(), StoreErrorKind::Unavailable);
}

#[tokio::test]
async fn a_listing_transfers_no_response_that_it_filters_out() {
    const MEBIBYTE: u64 = 1 << 20;
    let redis = Redis::start();
    let store = unwatched(&redis.url()).await;
    let shop = Shop::new(store.clone());
    shop.send(&format!("/bytes/{}", MEBIBYTE / 2), "large")
        .await;
    assert!(row(&store, "large").await.head.len() as u64 > MEBIBYTE / 2);
    shop.leave_running("/plain", "running").await;

    let before = statistic(&redis, "total_net_output_bytes:");
    let by_state = Filter::new().with_state(KeyState::Running);
    for filter in [by_state, Filter::new().with_key("running")] {
        assert_eq!(store.list(&filter, None).await.unwrap().entries.len(), 1);
    }
    assert!(statistic(&redis, "total_net_output_bytes:") - before < MEBIBYTE / 10);
}
