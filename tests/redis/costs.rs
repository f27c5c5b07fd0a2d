use test_servers::{Proxy, Redis, RedisCluster};
use tower_idempotency::{
    Store,
    store::{Bytes, ClaimOutcome, Filter, KeyState, Ownership, StoreAdmin, StoreErrorKind},
};

use crate::support::{RESPONSE, assert_replays, bid, connect, name, run_first, statistic};

#[tokio::test]
async fn a_claim_a_completion_and_a_replay_take_one_round_trip_each() {
    let redis = Redis::start();
    let proxy = Proxy::start(redis.port());
    let client = redis::Client::open(proxy.reroute(&redis.url())).unwrap();
    // A borrowed connection has no heartbeat to disturb the count.
    let patient = redis::AsyncConnectionConfig::new().set_response_timeout(None);
    let connection = client.get_multiplexed_async_connection_with_config(&patient);
    let store = tower_idempotency::RedisStore::from_connection(connection.await.unwrap());
    let store = store.await.unwrap();
    run_first(&store, "caches the script").await;

    let (before, claim) = (proxy.round_trips(), bid("order"));
    store.claim(&claim).await.unwrap();
    assert_eq!(proxy.round_trips() - before, 1);
    store.complete(&claim, RESPONSE).await.unwrap();
    assert_eq!(proxy.round_trips() - before, 2);
    store.claim(&bid("order")).await.unwrap();
    assert_eq!(proxy.round_trips() - before, 3);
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
    let before = counts();
    assert_replays(&store, "order").await;
    assert_eq!(counts(), before);
    assert!(!before.contains(&0));
}

#[tokio::test]
async fn a_full_server_refuses_only_new_keys() {
    let redis = Redis::start();
    let store = connect(&redis.url()).await;
    run_first(&store, "done").await;
    let (finishing, releasing) = (bid("finishing"), bid("releasing"));
    store.claim(&finishing).await.unwrap();
    store.claim(&releasing).await.unwrap();
    redis.cli(&["CONFIG", "SET", "maxmemory", "1"]);

    let refusal = store.claim(&bid("new")).await.unwrap_err();
    assert_eq!(refusal.kind(), StoreErrorKind::Full);
    assert_replays(&store, "done").await;
    let resent = store.claim(&finishing).await.unwrap();
    assert_eq!(resent, ClaimOutcome::acquired(1));
    assert_eq!(store.renew(&finishing).await.unwrap(), Ownership::Held);
    store.complete(&finishing, RESPONSE).await.unwrap();
    assert_replays(&store, "finishing").await;
    store.release(&releasing).await.unwrap();

    redis.cli(&["CONFIG", "SET", "maxmemory", "0"]);
    run_first(&store, "new").await;
    run_first(&store, "releasing").await;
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
    let refused = bid("new");
    let refusal = store.claim(&refused).await.unwrap_err();
    assert_eq!(refusal.kind(), StoreErrorKind::Unavailable);
    store.release(&refused).await.unwrap();
    assert_eq!(
        store.claim(&refused).await.unwrap(),
        ClaimOutcome::settled()
    );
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
    let refusal = store.claim(&bid("new")).await.unwrap_err();
    assert_eq!(refusal.kind(), StoreErrorKind::Unavailable);
}

#[tokio::test]
async fn a_listing_transfers_no_response_that_it_filters_out() {
    const MEBIBYTE: u64 = 1 << 20;
    let redis = Redis::start();
    let store = connect(&redis.url()).await;
    let response = Bytes::from(vec![7; MEBIBYTE as usize]);
    store.complete(&bid("large"), response).await.unwrap();
    store.claim(&bid("running")).await.unwrap();

    let before = statistic(&redis, "total_net_output_bytes:");
    let by_state = Filter::new().with_state(KeyState::Running);
    for filter in [by_state, Filter::new().with_key("running")] {
        assert_eq!(store.list(&filter, None).await.unwrap().entries.len(), 1);
    }
    assert!(statistic(&redis, "total_net_output_bytes:") - before < MEBIBYTE / 10);
}
