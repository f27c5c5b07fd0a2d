//! Finds the primary of a key, so that one which is short of replicas holds up no other.
//!
//! The cluster driver would resend a whole batch after one redirect, so these are followed here, a
//! key at a time.

use std::{
    collections::HashMap,
    sync::{Arc, Weak, atomic::Ordering},
    time::Duration,
};

use futures_util::future::join_all;
use parking_lot::{Mutex, RwLock};
use redis::{RedisError, RedisResult, ServerErrorKind, cluster_routing::Slot};
use tokio::time::{sleep, timeout};

use super::{
    super::{
        connection::{Connection, HEARTBEAT, Managed},
        error::{unusable, within},
        node::PATIENCE,
        shards::{self, Endpoint, Shards},
    },
    link::Shared,
    primary::Primary,
};
use crate::store::StoreError;

/// The least time between two readings of the map. An outdated one costs only redirects.
const REFRESH_PAUSE: Duration = Duration::from_millis(50);
const MOST_REDIRECTS: usize = 16;

pub(super) struct SlotMap {
    shared: Arc<Shared>,
    by_endpoint: Mutex<HashMap<Endpoint, Arc<Primary>>>,
    by_slot: RwLock<HashMap<Slot, Arc<Primary>>>,
}

/// Where one key's commands go.
pub(in super::super) struct Route<'a> {
    primary: Arc<Primary>,
    is_asking: bool,
    redirects: usize,
    cluster: Option<&'a SlotMap>,
}

impl SlotMap {
    /// Fails if a primary is unsafe. One that is down is looked at once it is back.
    pub(super) async fn watch(
        requests: &Arc<Managed>,
        shared: &Arc<Shared>,
    ) -> RedisResult<Arc<Self>> {
        let source = Connection::Managed(Arc::clone(requests));
        let shards = within(PATIENCE, shards::read(&source)).await?;
        let map = Arc::new(Self {
            shared: Arc::clone(shared),
            by_endpoint: Mutex::default(),
            by_slot: RwLock::default(),
        });
        map.fill(&shards);
        let primaries = map.by_endpoint.lock().clone();
        let looks = join_all(primaries.values().map(|it| it.link().first_look())).await;
        for ((host, port), look) in primaries.keys().zip(looks) {
            if let Ok(Some(hazard)) = look {
                let hazard = hazard.explain();
                return Err(unusable(format!("at {host}:{port}, {hazard}")));
            }
        }
        tokio::spawn(follow(Arc::downgrade(&map), source, shards));
        Ok(map)
    }

    pub(super) fn of(&self, name: &[u8]) -> Result<Arc<Primary>, StoreError> {
        (self.by_slot.read().get(&Slot::for_key(name)).cloned())
            .ok_or_else(|| StoreError::unavailable("no Redis primary serves the key's slot"))
    }

    fn at(&self, endpoint: Endpoint, replicas: usize) -> Arc<Primary> {
        let mut by_endpoint = self.by_endpoint.lock();
        let start = |(host, port): &Endpoint| {
            let node = self.shared.dialer.url().address(host.clone(), *port);
            Primary::start(&self.shared, Some(node), replicas)
        };
        Arc::clone(by_endpoint.entry(endpoint).or_insert_with_key(start))
    }

    fn fill(&self, shards: &Shards) {
        let (mut by_endpoint, mut by_slot) = (HashMap::new(), HashMap::new());
        for shard in shards.values() {
            let primary = self.at(shard.endpoint.clone(), shard.replicas);
            (primary.link().cluster_replicas).store(shard.replicas, Ordering::Relaxed);
            by_slot.extend(shard.slots().map(|slot| (slot, Arc::clone(&primary))));
            by_endpoint.insert(shard.endpoint.clone(), primary);
        }
        *self.by_endpoint.lock() = by_endpoint;
        *self.by_slot.write() = by_slot;
    }
}

impl<'a> Route<'a> {
    pub(super) fn new(primary: Arc<Primary>, cluster: Option<&'a SlotMap>) -> Self {
        Self {
            primary,
            is_asking: false,
            redirects: 0,
            cluster,
        }
    }

    pub(super) fn primary(&self) -> &Primary {
        &self.primary
    }

    pub(in super::super) fn connection(&self) -> Arc<Connection> {
        Arc::clone(if self.is_asking {
            &self.primary.asking
        } else {
            &self.primary.connection
        })
    }

    /// The final result, or `None` after a redirect, when the call is to be made again.
    pub(in super::super) fn end_or_follow<T>(
        &mut self,
        result: Result<T, StoreError>,
    ) -> Option<Result<T, StoreError>> {
        match result {
            Err(error) if self.follow(&error).is_some() => None,
            // A copy may have landed before the key moved.
            Err(error) if self.redirects > 0 => Some(Err(error.in_doubt())),
            result => Some(result),
        }
    }

    fn follow(&mut self, error: &StoreError) -> Option<()> {
        let cluster = self.cluster.filter(|_| self.redirects < MOST_REDIRECTS)?;
        let error: &RedisError = error.get_ref().downcast_ref()?;
        self.primary = cluster.at(shards::redirect(error)?, 0);
        self.is_asking = error.kind() == ServerErrorKind::Ask.into();
        self.redirects += 1;
        if !self.is_asking {
            cluster.shared.moved.notify_one();
        }
        Some(())
    }
}

async fn follow(map: Weak<SlotMap>, source: Connection, mut known: Shards) {
    while let Some(shared) = map.upgrade().map(|map| Arc::clone(&map.shared)) {
        let _ = timeout(HEARTBEAT, shared.moved.notified()).await;
        if let Ok(shards) = within(PATIENCE, shards::read(&source)).await
            && shards != known
            && let Some(map) = map.upgrade()
        {
            map.fill(&shards);
            known = shards;
        }
        sleep(REFRESH_PAUSE).await;
    }
}
