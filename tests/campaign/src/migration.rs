//! Moves a cluster's slots in two halves, where `redis-cli` would finish each at once.

use redis::{Client, Connection};
use test_servers::Redis;

const SLOTS_AT_ONCE: usize = 1500;

/// From here on, the source sends each new key of these slots on to the target.
pub(crate) fn begin(source: &Redis, target: &Redis) {
    let own = own_line(source);
    let ranges = own.split(' ').skip(8).map(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        first.parse::<u16>().unwrap()..=last.parse().unwrap()
    });
    // It keeps one, or it would become a replica.
    let slots: Vec<_> = ranges.flatten().skip(1).take(SLOTS_AT_ONCE).collect();
    set_slots(target, &slots, "IMPORTING", source);
    set_slots(source, &slots, "MIGRATING", target);
}

/// Moves the keys of every slot that is on its way, and hands the slots over.
pub(crate) fn finish(primaries: &[&Redis]) {
    for source in primaries {
        for target in primaries {
            let (own, mark) = (own_line(source), format!("->-{}]", id(target)));
            let slots = (own.split(" [")).filter_map(|it| it.strip_suffix(&mark)?.parse().ok());
            let slots: Vec<u16> = slots.collect();
            let mut from = connect(source);
            for slot in &slots {
                let mut list = redis::cmd("CLUSTER");
                list.arg(("GETKEYSINSLOT", slot, i32::MAX));
                for key in list.query::<Vec<String>>(&mut from).unwrap() {
                    let to = ("127.0.0.1", target.port(), key, 0, 60_000);
                    redis::cmd("MIGRATE").arg(to).exec(&mut from).unwrap();
                }
            }
            set_slots(target, &slots, "NODE", target);
            set_slots(source, &slots, "NODE", target);
        }
    }
}

fn set_slots(node: &Redis, slots: &[u16], state: &str, other: &Redis) {
    let (mut node, other) = (connect(node), id(other));
    // More at once would hold up the node's other clients.
    for slots in slots.chunks(25) {
        let mut commands = redis::pipe();
        for slot in slots {
            commands
                .cmd("CLUSTER")
                .arg(("SETSLOT", slot, state, &other));
        }
        commands.exec(&mut node).unwrap();
    }
}

fn own_line(node: &Redis) -> String {
    let nodes = node.cli(&["CLUSTER", "NODES"]);
    (nodes.lines().find(|line| line.contains("myself")).unwrap()).to_owned()
}

fn id(node: &Redis) -> String {
    node.cli(&["CLUSTER", "MYID"])
}

fn connect(node: &Redis) -> Connection {
    Client::open(node.url()).unwrap().get_connection().unwrap()
}
