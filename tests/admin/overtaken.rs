//! The race that an operator can lose: something lands between their read and their write.

use std::{fmt, sync::Arc};

use futures_util::future::BoxFuture;
use tokio::sync::Mutex;
use tower_idempotency::store::{
    Abilities, Bytes, Cursor, Forget, Row, Rows, Scan, StorageKey, Store, StoreError, Version,
    Write, Written, async_trait,
};

use crate::{
    key::{Key, LEASE, SLACK},
    owner::Owner,
};

/// What can happen to an abandoned key.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Rival {
    Completion,
    Renewal,
    Step,
    Release,
    Takeover,
    /// A takeover that is abandoned in its turn.
    LaterAttempt,
    /// The key is forgotten, claimed again and abandoned again.
    LaterClaim,
    Resolution,
}

impl Rival {
    pub(crate) async fn act(self, key: Key, owner: Owner) {
        match self {
            Self::Completion => owner.complete().await,
            Self::Renewal => key.set_lease(LEASE).await,
            Self::Step => assert!(owner.step("c").await),
            Self::Release => owner.fail().await,
            Self::Takeover => drop(key.start().await),
            Self::LaterAttempt => drop(key.abandon().await),
            Self::LaterClaim => {
                assert!(key.forget(Forget::Always).await);
                tokio::time::sleep(SLACK).await;
                key.abandon().await;
            }
            Self::Resolution => assert!(key.resolve(&key.entry().await, 2).await),
        }
    }
}

impl Key {
    /// The same key for an operator whose first write comes after the rival's.
    pub(crate) fn overtaken_by(&self, rival: Rival, owner: Owner) -> Self {
        let store = Arc::new(Overtaken {
            store: self.store.clone(),
            rival: Mutex::new(Some(Box::pin(rival.act(self.clone(), owner)))),
        });
        Self {
            store,
            ..self.clone()
        }
    }
}

struct Overtaken {
    store: Arc<dyn Store>,
    rival: Mutex<Option<BoxFuture<'static, ()>>>,
}

impl fmt::Debug for Overtaken {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.store.fmt(f)
    }
}

#[async_trait]
impl Store for Overtaken {
    async fn read(&self, key: &StorageKey) -> Result<Option<(Row, Vec<Bytes>)>, StoreError> {
        self.store.read(key).await
    }

    async fn write(
        &self,
        key: &StorageKey,
        expected: Option<Version>,
        write: &Write,
    ) -> Result<Written, StoreError> {
        if let Some(rival) = self.rival.lock().await.take() {
            rival.await;
        }
        self.store.write(key, expected, write).await
    }

    async fn scan(
        &self,
        scan: Scan,
        after: Option<&Cursor>,
        limit: usize,
    ) -> Result<Rows, StoreError> {
        self.store.scan(scan, after, limit).await
    }

    fn abilities(&self) -> Abilities<'_> {
        self.store.abilities()
    }
}
