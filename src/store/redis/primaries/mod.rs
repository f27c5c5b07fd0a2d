//! Keeps new keys from a primary that could lose them, and reports a write only once every replica
//! that could be promoted has it.
//!
//! `WAIT` speaks for its own connection alone, and holds up everything behind it. So writes go over
//! a second connection to each primary, where one `WAIT` follows each batch, and replays stay on the
//! first.

mod cluster;
mod link;
mod primary;

use std::sync::{Arc, atomic::Ordering};

use redis::RedisResult;

use self::{
    cluster::{Route, SlotMap},
    link::Shared,
    primary::Primary,
};
use super::{connection::Managed, keyspace::Keyspace};
use crate::store::{StorageKey, StoreError, Version, Write, Written};

#[derive(Clone)]
pub(super) struct Primaries {
    topology: Topology,
    shared: Arc<Shared>,
    waits: bool,
}

#[derive(Clone)]
enum Topology {
    One(Arc<Primary>),
    Cluster(Arc<SlotMap>),
}

impl Primaries {
    /// Fails if one of them is unsafe. `requests` is the store's first connection.
    pub(super) async fn watch(requests: &Arc<Managed>) -> RedisResult<Self> {
        let shared = Arc::new(Shared::new(requests.dialer()));
        let topology = if requests.is_cluster() {
            Topology::Cluster(SlotMap::watch(requests, &shared).await?)
        } else {
            let primary = Primary::start(&shared, None, 0);
            if let Some(hazard) = primary.link().first_look().await? {
                return Err(hazard.to_connect_error());
            }
            Topology::One(primary)
        };
        Ok(Self {
            topology,
            shared,
            waits: true,
        })
    }

    pub(super) fn wait_for(&mut self, least: usize) {
        self.waits = least > 0;
        if self.waits {
            self.shared.least_replicas.store(least, Ordering::Relaxed);
            self.shared.has_replicas.store(true, Ordering::Relaxed);
        }
    }

    pub(super) fn are_awaited(&self) -> bool {
        self.waits && self.shared.has_replicas.load(Ordering::Relaxed)
    }

    /// Why no work may start under the key that `name` gives.
    pub(super) fn refusal(&self, name: impl FnOnce() -> Vec<u8>) -> Option<StoreError> {
        if let Some(discord) = self.shared.dialer.sentinels().and_then(|it| it.discord()) {
            return Some(StoreError::refused(discord));
        }
        let is_awaited = self.are_awaited();
        match &self.topology {
            Topology::One(primary) => primary.link().refusal(is_awaited),
            Topology::Cluster(map) => map.of(&name()).ok()?.link().refusal(is_awaited),
        }
    }

    pub(super) fn route(&self, name: &[u8]) -> Result<Route<'_>, StoreError> {
        Ok(match &self.topology {
            Topology::One(primary) => Route::new(Arc::clone(primary), None),
            Topology::Cluster(map) => Route::new(map.of(name)?, Some(map)),
        })
    }

    pub(super) async fn write(
        &self,
        keyspace: &Keyspace,
        key: &StorageKey,
        expected: Option<Version>,
        write: &Write,
    ) -> Result<Written, StoreError> {
        if write.purpose.starts_work()
            && expected.is_none()
            && let Some(conflict) = keyspace.conflict(key, None, write).await?
        {
            return Ok(conflict);
        }
        let mut route = self.route(&keyspace.name(key))?;
        loop {
            let written = write_by(&route, keyspace, key, expected, write).await;
            if let Some(written) = route.end_or_follow(written) {
                return written;
            }
        }
    }
}

async fn write_by(
    route: &Route<'_>,
    keyspace: &Keyspace,
    key: &StorageKey,
    expected: Option<Version>,
    write: &Write,
) -> Result<Written, StoreError> {
    let (primary, starts_work) = (route.primary(), write.purpose.starts_work());
    match primary.trouble() {
        None => {
            let awaited = Keyspace {
                connection: route.connection(),
                prefix: Arc::clone(&keyspace.prefix),
            };
            let written = awaited.write(key, expected, write).await?;
            // The claim may have been the first to reach this server.
            let is_claimed = starts_work && written == Written::Yes;
            match is_claimed.then(|| primary.link().refusal(true)).flatten() {
                Some(refusal) => Err(refusal.in_doubt()),
                None => Ok(written),
            }
        }
        // A claim that was sent would need a release, and those would pile up.
        Some(trouble) if starts_work => {
            let conflict = match expected {
                Some(_) => keyspace.conflict(key, expected, write).await?,
                None => None,
            };
            conflict.ok_or_else(|| StoreError::refused(trouble.into_cause()))
        }
        // The primary should know how the attempt ended, even while its replicas cannot.
        Some(trouble) => match keyspace.write(key, expected, write).await? {
            Written::Yes => Err(trouble),
            conflict => Ok(conflict),
        },
    }
}
