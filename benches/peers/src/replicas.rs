//! Requests each second with and without `wait_for_replicas`, on the same servers.

use test_servers::{Redis, RedisCluster, RedisConfig, RedisSentinel};
use tower_idempotency::RedisStore;

use crate::{
    contender::{Contender, DAY, Expect},
    rounds::interleaved,
    workload::fresh_keys,
};

pub async fn compare() {
    let config = RedisConfig::new().in_memory();
    let pair = RedisSentinel::start_with(&config);
    pair.wait_until_healthy();
    measure("Sentinel", &pair.url(), &pair.nodes).await;
    drop(pair);
    let cluster = RedisCluster::start_with_replicas(&config);
    measure("Cluster", &cluster.url(), &cluster.nodes).await;
}

async fn measure(name: &str, url: &str, nodes: &[Redis]) {
    let store = RedisStore::connect(url).await.unwrap();
    for (tasks, count) in [(64, 20_000), (1, 2_000)] {
        let contenders = [0, 1].map(|n| Contender::ours(store.clone().wait_for_replicas(n), DAY));
        let [without, with] = interleaved(9, contenders, async |contender| {
            for primary in nodes.iter().filter(|node| node.is_primary()) {
                primary.cli(&["FLUSHALL"]);
            }
            let keys = fresh_keys(count);
            let first = contender.time(keys.clone(), tasks, Expect::First).await;
            [first, contender.time(keys, tasks, Expect::Replay).await].map(|micros| 1e6 / micros)
        })
        .await;
        for (index, path) in ["first requests", "replays"].iter().enumerate() {
            let (with, without) = (with[index], without[index]);
            println!(
                "{name}, {tasks} at once, {path}: {with:.0}/s waiting, {without:.0}/s not; {:.2}x",
                with / without
            );
        }
    }
}
