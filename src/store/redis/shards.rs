//! Which primary of a cluster serves which slots.

use std::{collections::BTreeMap, ops::RangeInclusive};

use redis::{Value, cluster_routing::Slot};

use super::{
    connection::Connection,
    error::{parse, unexpected_reply},
};
use crate::store::StoreError;

/// The slots of each primary, by its node id.
pub(super) type Shards = BTreeMap<String, Vec<RangeInclusive<u16>>>;

pub(super) async fn read(connection: &Connection) -> Result<Shards, StoreError> {
    let reply: Value = parse(connection.send(redis::cmd("CLUSTER").arg("SLOTS")).await)?;
    let mut shards = Shards::new();
    for range in reply.as_sequence().ok_or_else(unexpected_reply)? {
        let (id, slots) = parse_range(range).ok_or_else(unexpected_reply)?;
        shards.entry(id).or_default().push(slots);
    }
    for ranges in shards.values_mut() {
        ranges.sort_by_key(|range| *range.start());
    }
    Ok(shards)
}

pub(super) fn slots(ranges: &[RangeInclusive<u16>]) -> impl Iterator<Item = Slot> {
    ranges.iter().cloned().flatten().filter_map(Slot::new)
}

/// One item of `CLUSTER SLOTS`: first slot, last slot, then the primary's host, port and id.
fn parse_range(range: &Value) -> Option<(String, RangeInclusive<u16>)> {
    let [first, last, primary, ..] = range.as_sequence()? else {
        return None;
    };
    let id = redis::from_redis_value_ref(primary.as_sequence()?.get(2)?).ok()?;
    let slot = |value| redis::from_redis_value_ref(value).ok();
    Some((id, slot(first)?..=slot(last)?))
}
