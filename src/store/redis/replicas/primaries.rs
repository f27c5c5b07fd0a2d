//! Finds the primary of a key, so that one which is short of replicas holds up no other.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::Duration,
};

use parking_lot::RwLock;
use redis::cluster_routing::Slot;

use super::{
    super::{
        connection::{Connection, Managed},
        node::PATIENCE,
        shards::{self, Shards},
    },
    primary::Primary,
};
use crate::store::{StoreError, error::within};

/// An outdated map can fail a wait, and can never make one succeed.
const REFRESH: Duration = Duration::from_millis(500);

pub(super) enum Primaries {
    One(Arc<Primary>),
    Cluster(Arc<SlotMap>),
}

pub(super) struct SlotMap {
    connection: Arc<Managed>,
    replicas: usize,
    by_slot: RwLock<HashMap<Slot, Arc<Primary>>>,
}

impl Primaries {
    /// `requests` is the store's own connection. The waits get another.
    pub(super) async fn find(requests: &Arc<Managed>, replicas: usize) -> Result<Self, StoreError> {
        if !requests.is_cluster() {
            let primary = Primary::start(requests.another(), None, replicas);
            return Ok(Self::One(Arc::new(primary)));
        }
        let source = Connection::Managed(Arc::clone(requests));
        let shards = shards::read(&source).await?;
        let map = Arc::new(SlotMap {
            connection: requests.another(),
            replicas,
            by_slot: RwLock::default(),
        });
        map.fill(&shards);
        tokio::spawn(follow(Arc::downgrade(&map), source, shards));
        Ok(Self::Cluster(map))
    }

    pub(super) fn of(&self, name: &[u8]) -> Result<Arc<Primary>, StoreError> {
        match self {
            Self::One(primary) => Ok(Arc::clone(primary)),
            Self::Cluster(map) => (map.by_slot.read().get(&Slot::for_key(name)).cloned())
                .ok_or_else(|| StoreError::unavailable("no Redis primary serves the key's slot")),
        }
    }
}

impl SlotMap {
    fn fill(&self, shards: &Shards) {
        let mut by_slot = HashMap::new();
        for ranges in shards.values() {
            let first = shards::slots(ranges).next();
            let primary = Primary::start(Arc::clone(&self.connection), first, self.replicas);
            let primary = Arc::new(primary);
            by_slot.extend(shards::slots(ranges).map(|slot| (slot, Arc::clone(&primary))));
        }
        *self.by_slot.write() = by_slot;
    }
}

async fn follow(map: Weak<SlotMap>, source: Connection, mut known: Shards) {
    loop {
        tokio::time::sleep(REFRESH).await;
        let Some(map) = map.upgrade() else { return };
        if let Ok(shards) = within(PATIENCE, shards::read(&source)).await
            && shards != known
        {
            map.fill(&shards);
            known = shards;
        }
    }
}
