//! Finds out at connection time whether a server can hold records.

use std::time::Duration;

use redis::{InfoDict, RedisResult, Value};

use super::{connection::Connection, error::within, node::Server};

const TIMEOUT: Duration = Duration::from_secs(5);

pub(super) async fn inspect_server(connection: &Connection) -> RedisResult<Server> {
    let server = Server::from_hello(within(TIMEOUT, connection.send(&redis::cmd("HELLO"))).await)?;
    within(
        TIMEOUT,
        connection.send(redis::cmd("EVAL").arg("return").arg(0)),
    )
    .await?;
    // `INFO` may be forbidden, or a node may be down. Neither should stop the application.
    if let Ok(reply) = within(TIMEOUT, connection.send(redis::cmd("INFO").arg("memory"))).await {
        warn_of_eviction(reply);
    }
    Ok(server)
}

fn warn_of_eviction(info: Value) {
    let nodes = match info {
        Value::Map(nodes) => nodes.into_iter().map(|(_, info)| info).collect(),
        info => vec![info],
    };
    let evicting = (nodes.into_iter())
        .filter_map(|info| redis::from_redis_value::<InfoDict>(info).ok())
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
