//! The ways in which a server can lose a record, and what to do about each.

use redis::RedisError;

use super::error::unusable;
use crate::store::StoreError;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(super) enum Hazard {
    #[error(
        "it can evict records, under `maxmemory-policy {0}`; set `maxmemory-policy noeviction`"
    )]
    Evicts(String),
    #[error(
        "a crash would lose records, since it has no replica and runs with `{0}`; add a replica, or \
         set `appendonly yes`, `appendfsync always` and `no-appendfsync-on-rewrite no`"
    )]
    Volatile(String),
    #[error("only `INFO` can show that it keeps records ({0}); allow the user `+info`")]
    Hidden(String),
    #[error(
        "it restarted without an append-only file and lost records, whose retries would run again; \
         set `appendonly yes` or restart this process, once those retries have ended"
    )]
    Forgot,
    #[error(
        "a failover would lose records, since it has had replicas and waiting for them would block \
         the application's connection; use `RedisStore::connect`"
    )]
    Unawaited,
}

impl Hazard {
    pub(super) fn to_connect_error(&self) -> RedisError {
        unusable(self.explain())
    }

    pub(super) fn to_refusal(&self) -> StoreError {
        StoreError::refused(format!("Redis is unsafe: {}", self.explain()))
    }

    pub(super) fn explain(&self) -> String {
        format!(
            "{self}. If a handler may run twice, put `accept_loss=true` in the URL's query, or use \
             `RedisStore::from_connection_accepting_loss`"
        )
    }
}

pub(super) fn log_change(before: Option<&Hazard>, now: Option<&Hazard>) {
    match now {
        _ if before == now => {}
        Some(hazard) => tracing::error!(%hazard, "Redis has become unsafe, and gets no new keys"),
        None => tracing::info!("Redis is safe again"),
    }
}
