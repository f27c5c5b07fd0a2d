use test_servers::{RedisConfig, RedisSentinel, wait_until};
use tower_idempotency::{RedisStore, Store, store::ConnectErrorKind};

use crate::{
    shop::Shop,
    support::{
        assert_replays, completion, connect, keys, name, place, put, replica_of, run_first, start,
        until, until_refused,
    },
};

#[tokio::test(flavor = "multi_thread")]
async fn in_a_partition_every_store_follows_the_majority_or_takes_no_new_keys() {
    let servers = RedisSentinel::start();
    servers.wait_until_healthy();
    let (old, new) = (servers.primary(), &servers.nodes[1 - servers.primary()]);
    let [first, _, cut_off] = [0, 1, 2].map(|index| {
        let port = servers.sentinels[index].port();
        format!("redis+sentinel://127.0.0.1:{port}/main?wait_for_replicas=0")
    });
    let waiting = connect(&servers.url()).await;
    let unwaiting = connect(&(servers.url() + "?wait_for_replicas=0")).await;
    let (with_majority, with_minority) = (connect(&first).await, connect(&cut_off).await);
    run_first(&waiting, "before").await;

    servers.partition(old);
    assert!(start(&waiting, "unreplicated").await.is_err());
    wait_until("the replica takes over", || servers.primary() != old);
    put(&connect(&first).await, "only on the new", &completion())
        .await
        .unwrap();
    for store in [&waiting, &unwaiting, &with_majority] {
        let key = place("only on the new");
        until(async || store.read(&key).await.is_ok_and(|row| row.is_some())).await;
        assert_replays(store, "before").await;
    }
    until_refused(&with_minority, "no majority").await;
    assert!(with_minority.check_health().await.is_err());

    let _replica = replica_of(new, 1);
    run_first(&waiting, "after").await;
    let shops = [
        waiting,
        unwaiting,
        with_majority,
        connect(&servers.url()).await,
    ]
    .map(Shop::new);
    for key in keys("order") {
        for shop in &shops {
            until(async || shop.send("/plain", &key).await == 200).await;
        }
        assert_eq!(new.cli(&["EXISTS", &name(&key)]), "1");
    }
    assert_eq!(
        shops.iter().map(Shop::starts).sum::<usize>(),
        keys("order").count()
    );
    assert!(servers.nodes[old].is_primary());
}

#[tokio::test(flavor = "multi_thread")]
async fn without_a_majority_only_new_keys_are_refused() {
    let mut servers = RedisSentinel::start_with(&RedisConfig::new().line("replica-priority 0"));
    let store = connect(&servers.url()).await;
    run_first(&store, "done").await;
    run_first(&store, "finishing").await;

    servers.sentinels[0].kill();
    servers.sentinels[1].kill();
    until_refused(&store, "no majority of the 3 sentinels").await;
    assert!(store.check_health().await.is_err());
    servers.nodes[0].cli(&["CLIENT", "KILL", "TYPE", "normal"]);
    assert_replays(&store, "done").await;
    until(async || put(&store, "finishing", &completion()).await.is_ok()).await;

    // Naming the last one twice gives it no second vote.
    let [dead, _, last] = [0, 1, 2].map(|index| servers.sentinels[index].port());
    let twice = format!("redis+sentinel://127.0.0.1:{dead},127.0.0.1:{last},127.0.0.1:{last}/main");
    let error = RedisStore::connect(servers.url()).await.unwrap_err();
    assert_eq!(error.kind(), ConnectErrorKind::Unreachable, "{error}");
    until(async || RedisStore::connect(&twice).await.is_err()).await;

    servers.sentinels[0].restart();
    run_first(&store, "new").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replica_that_only_the_sentinels_count_is_waited_for() {
    let mut servers = RedisSentinel::start_with(&RedisConfig::new().line("replica-priority 0"));
    let second = replica_of(&servers.nodes[0], 2);
    for sentinel in &mut servers.sentinels {
        // It looks for replicas again at once.
        sentinel.restart();
        wait_until("the sentinel knows both", || {
            let replicas = sentinel.cli(&["SENTINEL", "REPLICAS", RedisSentinel::SERVICE]);
            replicas.matches("flags\nslave\n").count() == 2
        });
    }
    second.cli(&[
        "CONFIG",
        "SET",
        "masterauth",
        "wrong",
        "masteruser",
        "nobody",
    ]);
    second.cli(&["CLIENT", "KILL", "TYPE", "master"]);
    servers.nodes[0].wait_for_replicas(1);
    let store = connect(&servers.url()).await;
    until_refused(&store, "needs 2").await;

    drop(second);
    run_first(&store, "order").await;
}
