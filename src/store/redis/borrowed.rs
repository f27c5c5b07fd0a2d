//! Watches the server behind an application's own connection.

use std::sync::{Arc, Weak};

use parking_lot::RwLock;
use redis::RedisResult;

use super::{
    connection::{Connection, HEARTBEAT},
    facts::Inspector,
    hazard::{self, Hazard},
};
use crate::store::StoreError;

#[derive(Default)]
pub(super) struct Borrowed {
    hazard: RwLock<Option<Hazard>>,
}

impl Borrowed {
    /// Fails unless the server is safe now.
    pub(super) async fn watch(connection: Connection) -> RedisResult<Arc<Self>> {
        let mut inspector = Inspector::new(connection);
        if let Some(hazard) = find_hazard(&mut inspector).await? {
            return Err(hazard.to_connect_error());
        }
        let borrowed = Arc::default();
        tokio::spawn(keep_watching(Arc::downgrade(&borrowed), inspector));
        Ok(borrowed)
    }

    pub(super) fn refusal(&self) -> Option<StoreError> {
        self.hazard.read().as_ref().map(Hazard::to_refusal)
    }
}

async fn find_hazard(inspector: &mut Inspector) -> RedisResult<Option<Hazard>> {
    Ok(match inspector.facts().await? {
        Ok(facts) => (facts.eviction)
            .or(facts.has_had_replica.then_some(Hazard::Unawaited))
            .or(facts.volatility),
        Err(hidden) => Some(hidden),
    })
}

async fn keep_watching(borrowed: Weak<Borrowed>, mut inspector: Inspector) {
    loop {
        tokio::time::sleep(HEARTBEAT).await;
        let Some(borrowed) = borrowed.upgrade() else {
            return;
        };
        if let Ok(found) = find_hazard(&mut inspector).await {
            let mut known = borrowed.hazard.write();
            hazard::log_change(known.as_ref(), found.as_ref());
            *known = found;
        }
    }
}
