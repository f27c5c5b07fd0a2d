//! Which primary of a cluster serves which slots.

use std::{collections::BTreeMap, ops::RangeInclusive};

use redis::{RedisError, RedisResult, Value, cluster_routing::Slot, from_redis_value_ref};

use super::{connection::Connection, error::unusable};

/// By the primary's node id.
pub(super) type Shards = BTreeMap<String, Shard>;

/// A host and a port. An empty host stands for the one in the URL.
pub(super) type Endpoint = (String, u16);

#[derive(PartialEq)]
pub(super) struct Shard {
    pub(super) endpoint: Endpoint,
    /// Those that the cluster counts as up.
    pub(super) replicas: usize,
    pub(super) ranges: Vec<RangeInclusive<u16>>,
}

impl Shard {
    pub(super) fn slots(&self) -> impl Iterator<Item = Slot> {
        self.ranges.iter().cloned().flatten().filter_map(Slot::new)
    }
}

pub(super) async fn read(connection: &Connection) -> RedisResult<Shards> {
    let reply = connection.send(redis::cmd("CLUSTER").arg("SLOTS")).await?;
    parse(&reply).ok_or_else(|| unusable("its answer to CLUSTER SLOTS is malformed"))
}

/// Where a `MOVED` or an `ASK` points.
pub(super) fn redirect(error: &RedisError) -> Option<Endpoint> {
    let (host, port) = error.redirect_node()?.0.rsplit_once(':')?;
    Some((host.to_owned(), port.parse().ok()?))
}

/// Each item is a first slot, a last slot, the primary and the replicas.
fn parse(reply: &Value) -> Option<Shards> {
    let mut shards = Shards::new();
    for item in reply.as_sequence()? {
        let [first, last, primary, replicas @ ..] = item.as_sequence()? else {
            return None;
        };
        let [host, port, id, ..] = primary.as_sequence()? else {
            return None;
        };
        let number = |value| from_redis_value_ref(value).ok();
        let shard = shards
            .entry(from_redis_value_ref(id).ok()?)
            .or_insert(Shard {
                endpoint: (
                    from_redis_value_ref(host).unwrap_or_default(),
                    number(port)?,
                ),
                replicas: replicas.len(),
                ranges: Vec::new(),
            });
        shard.ranges.push(number(first)?..=number(last)?);
    }
    for shard in shards.values_mut() {
        shard.ranges.sort_by_key(|range| *range.start());
    }
    Some(shards)
}
