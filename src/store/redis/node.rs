//! Connects to one server, and finds out what it is.

use std::{collections::HashMap, time::Duration};

use redis::{
    AsyncConnectionConfig, Client, ConnectionAddr, ConnectionInfo, IntoConnectionInfo,
    RedisConnectionInfo, RedisResult, Value, aio::MultiplexedConnection, io::tcp::TcpSettings,
};

use super::{
    error::{is_passing, unusable},
    tls::Certificates,
};

/// How long a server may stay silent before another is looked for.
pub(super) const PATIENCE: Duration = Duration::from_secs(2);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
pub(super) const IS_REPLICA: &str = "this is a replica; connect to its primary";
const TOO_OLD: &str = "it needs Redis 7.0 or later, or Valkey";

/// Whether a server that can hold records is part of a cluster. It goes by the reply to `HELLO`, a
/// command that no access rule can forbid.
pub(super) fn is_cluster(hello: RedisResult<Value>) -> RedisResult<bool> {
    let fields: HashMap<String, Value> = match hello {
        // Before Redis 6.2 the command is unknown, or needs an argument.
        Err(error) if error.code() == Some("ERR") && !is_passing(&error) => {
            return Err(unusable(format!("{TOO_OLD}; HELLO answered {error}")));
        }
        reply => redis::from_redis_value(reply?)?,
    };
    let field = |name| -> Option<String> { redis::from_redis_value_ref(fields.get(name)?).ok() };
    let version = field("version").unwrap_or_default();
    let major = version.split('.').next().unwrap_or_default();
    if major.parse().is_ok_and(|major: u32| major < 7) {
        return Err(unusable(format!("{TOO_OLD}, and this is {version}")));
    }
    match (field("mode").as_deref(), field("role").as_deref()) {
        (Some("cluster"), _) => Ok(true),
        (Some("sentinel"), _) => Err(unusable(
            "this is a sentinel; use redis+sentinel://host:port/service",
        )),
        (_, Some("replica")) => Err(unusable(IS_REPLICA)),
        _ => Ok(false),
    }
}

pub(super) fn node_info(
    address: &ConnectionAddr,
    login: &RedisConnectionInfo,
) -> RedisResult<ConnectionInfo> {
    let node = address.clone().into_connection_info()?;
    Ok((node.set_redis_settings(login.clone())).set_tcp_settings(tcp_settings()))
}

pub(super) async fn connect(
    node: ConnectionInfo,
    tls: Option<&Certificates>,
) -> RedisResult<MultiplexedConnection> {
    let client = match tls {
        Some(certificates) => certificates.client(node),
        None => Client::open(node),
    }?;
    let config = AsyncConnectionConfig::new()
        .set_connection_timeout(Some(CONNECT_TIMEOUT))
        .set_response_timeout(None);
    (client.get_multiplexed_async_connection_with_config(&config)).await
}

pub(super) fn tcp_settings() -> TcpSettings {
    TcpSettings::default().set_nodelay(true)
}

#[cfg(test)]
mod tests {
    use super::{super::error::connect_error, *};
    use crate::store::ConnectErrorKind;

    #[test]
    fn a_server_before_redis_7_is_refused_by_its_version() {
        let hello = ["version", "6.2.14"].map(|text| Value::BulkString(text.into()));
        let error = is_cluster(Ok(Value::Array(hello.into()))).err();
        let error = connect_error("Redis", error.unwrap());
        assert_eq!(error.kind(), ConnectErrorKind::Unusable);
        assert!(error.to_string().ends_with("Valkey, and this is 6.2.14"));
    }
}
