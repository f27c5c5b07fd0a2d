//! What Redis's errors mean to the store.

use std::{io, time::Duration};

use redis::{ErrorKind, FromRedisValue, RedisError, RedisResult, Value};

use crate::store::{ConnectError, ConnectErrorKind, StoreError};

pub(super) fn parse<T: FromRedisValue>(reply: RedisResult<Value>) -> Result<T, StoreError> {
    redis::from_redis_value(reply.map_err(StoreError::unavailable)?).map_err(|_| unexpected_reply())
}

/// Out of memory, unable to save to disk, or short of replicas.
pub(super) fn refuses_writes(error: &RedisError) -> bool {
    matches!(error.code(), Some("OOM" | "MISCONF" | "NOREPLICAS"))
}

/// The reply is left out, since it may hold a response.
pub(super) fn unexpected_reply() -> StoreError {
    StoreError::unavailable("Redis sent a reply of an unexpected type")
}

pub(super) async fn within<T>(
    limit: Duration,
    operation: impl Future<Output = RedisResult<T>>,
) -> RedisResult<T> {
    let timed_out = |_| io::Error::new(io::ErrorKind::TimedOut, format!("no answer in {limit:?}"));
    (tokio::time::timeout(limit, operation).await).map_err(timed_out)?
}

/// Runs work that holds a lock in a task of its own, since a caller may never poll it again.
pub(super) async fn detached<T: Send + 'static>(
    work: impl Future<Output = T> + Send + 'static,
) -> io::Result<T> {
    Ok(tokio::spawn(work).await?)
}

/// An error for a server that answers but will not do.
pub(super) fn unusable(reason: impl Into<String>) -> RedisError {
    redis::make_extension_error("UNUSABLE".to_owned(), Some(reason.into()))
}

/// An error for a server that will not do for now.
pub(super) fn unreachable(reason: impl Into<String>) -> RedisError {
    io::Error::other(reason.into()).into()
}

/// Whether the server turned a command away for a reason that passes by itself.
pub(super) fn is_passing(error: &RedisError) -> bool {
    let is_crowded = (error.detail()).is_some_and(|text| text.contains("max number of clients"));
    let codes = ["LOADING", "BUSY", "MASTERDOWN", "CLUSTERDOWN", "TRYAGAIN"];
    is_crowded || error.code().is_some_and(|code| codes.contains(&code))
}

pub(super) fn connect_error(target: &str, error: RedisError) -> ConnectError {
    let detail = error.detail().unwrap_or_default().to_owned();
    let (kind, cause) = match (error.kind(), error.code()) {
        (_, Some("UNUSABLE")) => (ConnectErrorKind::Unusable, detail),
        _ if is_passing(&error) => (ConnectErrorKind::Unreachable, error.to_string()),
        (_, Some("NOAUTH")) => (
            ConnectErrorKind::Authentication,
            "the server needs a password, as in redis://:password@host".to_owned(),
        ),
        (ErrorKind::AuthenticationFailed, _) => {
            (ConnectErrorKind::Authentication, error.to_string())
        }
        (ErrorKind::InvalidClientConfig, _) => {
            (ConnectErrorKind::InvalidOptions, error.to_string())
        }
        (ErrorKind::Parse, _) => (
            ConnectErrorKind::Unreachable,
            "what answers there does not speak the Redis protocol".to_owned(),
        ),
        _ if error.is_connection_dropped() && !error.is_connection_refusal() => (
            ConnectErrorKind::Unreachable,
            format!(
                "{error}; a server that needs TLS (rediss://) or a client certificate does this"
            ),
        ),
        (ErrorKind::Io | ErrorKind::ClusterConnectionNotFound, _) => {
            (ConnectErrorKind::Unreachable, error.to_string())
        }
        _ => (ConnectErrorKind::Unusable, error.to_string()),
    };
    ConnectError::new(kind, target, cause)
}
