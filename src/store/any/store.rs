use std::fmt;
#[cfg(any(feature = "redis-base", feature = "postgres-base", feature = "sqlite"))]
use {crate::store::lazy::Lazy, std::sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::BoxFuture;

use crate::{
    MemoryStore,
    store::{
        Claim, ClaimOutcome, ConnectError, Cursor, Entry, Filter, Forget, Ownership, Page, Record,
        StepEntry, StorageKey, Store, StoreAdmin, StoreError, Transactions, contract::NEEDS_STEPS,
    },
};

/// The store that a URL named; see [`connect`](super::connect).
///
/// It is a [`Store`] and a [`StoreAdmin`], with the steps and transactions of the store behind it.
/// Clones share that store.
#[derive(Clone)]
pub struct AnyStore(pub(super) Kind);

#[derive(Clone)]
pub(super) enum Kind {
    Memory(MemoryStore),
    #[cfg(feature = "redis-base")]
    Redis(Arc<Lazy<crate::RedisStore>>),
    #[cfg(feature = "postgres-base")]
    Postgres(Arc<Lazy<crate::PostgresStore>>),
    #[cfg(feature = "sqlite")]
    Sqlite(Arc<Lazy<crate::SqliteStore>>),
}

trait Opened: Store + StoreAdmin + fmt::Debug {}

impl<S: Store + StoreAdmin + fmt::Debug> Opened for S {}

impl AnyStore {
    /// The PostgreSQL store behind this one, as for [its pool](crate::PostgresStore::pool).
    ///
    /// # Errors
    ///
    /// If the URL named another store, or a [lazy](super::connect_lazy) one cannot be opened yet.
    #[cfg(feature = "postgres-base")]
    pub async fn postgres(&self) -> Result<&crate::PostgresStore, StoreError> {
        match &self.0 {
            Kind::Postgres(lazy) => lazy.get().await,
            _ => Err(StoreError::unavailable("its URL is not a PostgreSQL one")),
        }
    }

    pub(super) async fn open(&self) -> Result<(), ConnectError> {
        match &self.0 {
            Kind::Memory(_) => Ok(()),
            #[cfg(feature = "redis-base")]
            Kind::Redis(lazy) => lazy.open().await,
            #[cfg(feature = "postgres-base")]
            Kind::Postgres(lazy) => lazy.open().await,
            #[cfg(feature = "sqlite")]
            Kind::Sqlite(lazy) => lazy.open().await,
        }
    }

    async fn opened(&self) -> Result<&dyn Opened, StoreError> {
        Ok(match &self.0 {
            Kind::Memory(store) => store,
            #[cfg(feature = "redis-base")]
            Kind::Redis(lazy) => lazy.get().await?,
            #[cfg(feature = "postgres-base")]
            Kind::Postgres(lazy) => lazy.get().await?,
            #[cfg(feature = "sqlite")]
            Kind::Sqlite(lazy) => lazy.get().await?,
        })
    }

    fn if_open(&self) -> Option<&dyn Opened> {
        Some(match &self.0 {
            Kind::Memory(store) => store,
            #[cfg(feature = "redis-base")]
            Kind::Redis(lazy) => lazy.if_open()?,
            #[cfg(feature = "postgres-base")]
            Kind::Postgres(lazy) => lazy.if_open()?,
            #[cfg(feature = "sqlite")]
            Kind::Sqlite(lazy) => lazy.if_open()?,
        })
    }
}

#[async_trait]
impl Store for AnyStore {
    // This and `complete` are written out, so that a request's futures are not boxed twice.
    fn claim<'store: 'call, 'claim: 'call, 'call>(
        &'store self,
        claim: &'claim Claim,
    ) -> BoxFuture<'call, Result<ClaimOutcome, StoreError>> {
        match self.if_open() {
            // The route was set up before anyone could tell.
            Some(store) if claim.is_resumable() && !store.keeps_steps() => {
                Box::pin(async { Err(StoreError::refused(NEEDS_STEPS)) })
            }
            Some(store) => store.claim(claim),
            None => Box::pin(async {
                self.opened().await?;
                self.claim(claim).await
            }),
        }
    }

    async fn renew(&self, claim: &Claim) -> Result<Ownership, StoreError> {
        self.opened().await?.renew(claim).await
    }

    fn complete<'store: 'call, 'claim: 'call, 'call>(
        &'store self,
        claim: &'claim Claim,
        response: Bytes,
    ) -> BoxFuture<'call, Result<Ownership, StoreError>> {
        match self.if_open() {
            Some(store) => store.complete(claim, response),
            None => Box::pin(async { self.opened().await?.complete(claim, response).await }),
        }
    }

    async fn release(&self, claim: &Claim) -> Result<(), StoreError> {
        self.opened().await?.release(claim).await
    }

    fn transactions(&self) -> Option<Transactions> {
        match &self.0 {
            #[cfg(feature = "postgres-base")]
            Kind::Postgres(lazy) => Some(crate::store::postgres::transactions(Arc::clone(lazy))),
            _ => None,
        }
    }

    fn keeps_steps(&self) -> bool {
        self.if_open().is_none_or(Store::keeps_steps)
    }

    async fn record_step(&self, claim: &Claim, step: StepEntry) -> Result<Ownership, StoreError> {
        self.opened().await?.record_step(claim, step).await
    }

    async fn suspend(&self, claim: &Claim) -> Result<Option<Record>, StoreError> {
        self.opened().await?.suspend(claim).await
    }
}

#[async_trait]
impl StoreAdmin for AnyStore {
    async fn list(&self, filter: &Filter, cursor: Option<&Cursor>) -> Result<Page, StoreError> {
        self.opened().await?.list(filter, cursor).await
    }

    async fn get(&self, key: &StorageKey) -> Result<Option<Entry>, StoreError> {
        self.opened().await?.get(key).await
    }

    async fn forget(&self, key: &StorageKey, when: Forget) -> Result<bool, StoreError> {
        self.opened().await?.forget(key, when).await
    }

    async fn complete_abandoned(&self, seen: &Entry, response: Bytes) -> Result<bool, StoreError> {
        self.opened()
            .await?
            .complete_abandoned(seen, response)
            .await
    }

    async fn erase(&self, key: &StorageKey) -> Result<bool, StoreError> {
        self.opened().await?.erase(key).await
    }
}

impl fmt::Debug for AnyStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AnyStore").field(&self.if_open()).finish()
    }
}
