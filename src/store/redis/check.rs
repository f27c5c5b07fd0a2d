//! Finds out at connection time whether a server takes the commands that requests need.

use std::time::Duration;

use redis::{RedisError, RedisResult, Value};

use super::{
    error::{is_passing, refuses_writes, unusable, within},
    keyspace::Keyspace,
    layout, node, script,
};
use crate::store::Write;

const TIMEOUT: Duration = Duration::from_secs(5);

/// Also says whether it is a cluster.
pub(super) async fn try_server(keyspace: &Keyspace) -> RedisResult<bool> {
    let hello = within(TIMEOUT, keyspace.connection.send(&redis::cmd("HELLO"))).await;
    let is_cluster = node::is_cluster(hello)?;
    match within(TIMEOUT, try_commands(keyspace)).await {
        // The trial's key may belong to a node that is down, while the others can serve.
        Err(error) if is_cluster && (error.code().is_none() || is_passing(&error)) => {}
        tried => tried?,
    }
    Ok(is_cluster)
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
        Err(error) if error.code().is_none() || is_passing(&error) => Err(error),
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
        _ => refuses_writes(error),
    }
}
