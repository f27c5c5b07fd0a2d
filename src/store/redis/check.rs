//! Finds out at connection time whether a server can hold records.

use std::time::Duration;

use redis::{InfoDict, RedisError, RedisResult, Value};

use super::{
    error::{refuses_writes, unusable, within},
    keyspace::Keyspace,
    layout, node, script,
};
use crate::store::Write;

const TIMEOUT: Duration = Duration::from_secs(5);

pub(super) struct Findings {
    pub(super) is_cluster: bool,
    pub(super) has_replicas: bool,
}

pub(super) async fn inspect_server(keyspace: &Keyspace) -> RedisResult<Findings> {
    let ask = async |name| within(TIMEOUT, keyspace.connection.send(&redis::cmd(name))).await;
    let is_cluster = node::is_cluster(ask("HELLO").await)?;
    match within(TIMEOUT, try_commands(keyspace)).await {
        // The trial's key may belong to a node that is down, while the others can serve.
        Err(error) if is_cluster && error.code().is_none() => {}
        tried => tried?,
    }
    // `INFO` may be forbidden, or a node may be down. Neither should stop the application.
    let nodes = ask("INFO").await.map(of_each_node).unwrap_or_default();
    warn_of_eviction(&nodes);
    Ok(Findings {
        is_cluster,
        has_replicas: (nodes.iter()).any(|info| info.get("connected_slaves") > Some(0_u32)),
    })
}

/// Sends each kind of command that requests use, with arguments that leave nothing behind.
async fn try_commands(keyspace: &Keyspace) -> RedisResult<()> {
    let (connection, name) = (&keyspace.connection, format!("{}check", keyspace.prefix));
    let name = name.as_bytes();
    let expired_at_once = script::command(&[b"SET", name, b""], &[b"NX", b"GET", b"PXAT", b"1"]);
    let reply = connection.send(&expired_at_once).await;
    judge("the `SET … NX GET`", reply)?;
    let plan = layout::plan(&Write::free(TIMEOUT));
    let conflicting: &[&[u8]] = &[b"", b"no version", &plan, b"1", b""];
    let scripts: [(_, &[&[u8]]); 3] = [
        (&script::READ, &[script::MAYBE_HASH, b"-1"]),
        (&script::WRITE, conflicting),
        (&script::WRITE_WHEN_FULL, conflicting),
    ];
    for (script, arguments) in scripts {
        let reply = script.run(connection, name, arguments).await;
        judge("a Lua script", reply)?;
    }
    Ok(())
}

fn judge(what: &str, reply: RedisResult<Value>) -> RedisResult<()> {
    match reply {
        Err(error) if error.code().is_none() => Err(error),
        Err(error) if !is_harmless(&error) => Err(unusable(format!(
            "it refuses {what} that requests need: {error}"
        ))),
        _ => Ok(()),
    }
}

fn is_harmless(error: &RedisError) -> bool {
    match error.code() {
        // The prefix can still change, and an operator's user need not be able to write.
        Some("NOPERM") => !error.detail().is_some_and(|text| text.contains("'eval")),
        Some("CLUSTERDOWN" | "TRYAGAIN") => true,
        _ => refuses_writes(error),
    }
}

fn of_each_node(info: Value) -> Vec<InfoDict> {
    let nodes = match info {
        Value::Map(nodes) => nodes.into_iter().map(|(_, info)| info).collect(),
        info => vec![info],
    };
    (nodes.into_iter())
        .filter_map(|info| redis::from_redis_value(info).ok())
        .collect()
}

fn warn_of_eviction(nodes: &[InfoDict]) {
    let evicting = (nodes.iter())
        .filter_map(|info| info.get::<String>("maxmemory_policy"))
        .find(|policy| policy != "noeviction");
    if let Some(policy) = evicting {
        tracing::warn!(
            policy,
            "Redis may evict idempotency records, and a retry would then run its handler again; \
             set `maxmemory-policy noeviction`"
        );
    }
}
