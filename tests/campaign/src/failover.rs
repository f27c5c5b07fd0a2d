//! Faults that make another server the primary of some keys.

use std::{
    thread,
    time::{Duration, Instant},
};

use rand::{rngs::StdRng, seq::SliceRandom};
use test_servers::{PostgresPair, Proxy, Redis, RedisCluster, RedisSentinel, wait_until};

use crate::{arena::let_it_last, migration, plan::StoreFault};

/// The proxy stands for a DNS name, which for a while leads to the old primary come back read-only.
pub(crate) fn to_standby(
    pair: &mut PostgresPair,
    name: &Proxy,
    fault: StoreFault,
    rng: &mut StdRng,
) {
    match fault {
        StoreFault::KillPrimary => pair.primary.kill(),
        StoreFault::FreezePrimary => pair.primary.pause(),
        _ => panic!("this primary cannot suffer {fault:?}"),
    }
    pair.fail_over();
    let_it_last(rng);
    name.set_upstream(pair.primary.port());
    // Releases, and then clients, each retry once a second. Without this pause few keys would end
    // between two failovers.
    thread::sleep(Duration::from_secs(2));
}

pub(crate) fn under_sentinels(servers: &mut RedisSentinel, fault: StoreFault, rng: &mut StdRng) {
    let old = servers.primary();
    if let StoreFault::OrderFailover = fault {
        let command = ["SENTINEL", "FAILOVER", RedisSentinel::SERVICE];
        order(&servers.sentinels[0], &command, || servers.primary() != old);
    } else if let StoreFault::PartitionPrimary = fault {
        servers.partition(old);
        wait_until("the replica takes over", || servers.primary() != old);
        let_it_last(rng);
        servers.mend();
    } else {
        fail(&mut servers.nodes[old], fault);
        wait_until("the replica takes over", || servers.primary() != old);
    }
    revive(&mut servers.nodes[old]);
    servers.wait_until_healthy();
}

pub(crate) fn in_cluster(cluster: &mut RedisCluster, fault: StoreFault, rng: &mut StdRng) {
    let mut nodes: Vec<_> = cluster.nodes.iter_mut().collect();
    nodes.shuffle(rng);
    let (mut primaries, replicas): (Vec<_>, Vec<_>) =
        nodes.into_iter().partition(|node| node.is_primary());
    match fault {
        StoreFault::OrderFailover => {
            order(replicas[0], &["CLUSTER", "FAILOVER"], || {
                replicas[0].is_primary()
            });
        }
        StoreFault::MigrateSlots => migrate_slots(primaries[0], primaries[1]),
        StoreFault::MigrateSlowly => {
            let primaries: Vec<_> = primaries.iter().map(|node| &**node).collect();
            migration::finish(&primaries);
            migration::begin(primaries[0], primaries[1]);
        }
        _ => {
            fail(primaries[0], fault);
            wait_until("a replica takes over", || {
                replicas.iter().any(|node| node.is_primary())
            });
            revive(primaries[0]);
        }
    }
    cluster.wait_until_healthy();
}

/// Orders a failover, and again whenever the servers have had time to give it up.
fn order(server: &Redis, command: &[&str], is_done: impl Fn() -> bool) {
    let mut accepted: Option<Instant> = None;
    wait_until("the ordered failover is done", || {
        let done = is_done();
        if !done && accepted.is_none_or(|time| time.elapsed() > Duration::from_secs(6)) {
            accepted = (server.cli(command) == "OK").then(Instant::now);
        }
        done
    });
}

fn fail(primary: &mut Redis, fault: StoreFault) {
    match fault {
        StoreFault::KillPrimary => primary.kill(),
        StoreFault::FreezePrimary => primary.pause(),
        _ => panic!("this primary cannot suffer {fault:?}"),
    }
}

fn revive(node: &mut Redis) {
    if node.is_running() {
        node.resume();
    } else {
        node.restart();
    }
}

fn migrate_slots(source: &Redis, target: &Redis) {
    let [from, to] = [source, target].map(|node| node.cli(&["CLUSTER", "MYID"]));
    let command = format!(
        "--cluster reshard 127.0.0.1:{} --cluster-from {from} --cluster-to {to} \
         --cluster-slots 200 --cluster-yes",
        source.port()
    );
    // It refuses to start while the nodes still disagree about the last change.
    wait_until("the slots have moved", || {
        let output = source.cli(&Vec::from_iter(command.split(' ')));
        output.matches(" from 127.0.0.1:").count() == 200
    });
}
