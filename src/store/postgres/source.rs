//! The database as a route's transactions reach it, since a route can be set up before its store is open.

use std::{fmt, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;

use super::database::Database;
use crate::store::{EntryId, Fence, FencedEntry, StorageKey, StoreError};

#[async_trait]
pub(super) trait Source: Send + Sync + 'static {
    async fn database(&self) -> Result<&Database, StoreError>;

    fn if_open(&self) -> Option<&Database>;
}

/// A [`Source`] as a store's abilities.
#[derive(Clone)]
pub(in crate::store) struct Sql(pub(super) Arc<dyn Source>);

#[async_trait]
impl Source for Database {
    async fn database(&self) -> Result<&Database, StoreError> {
        Ok(self)
    }

    fn if_open(&self) -> Option<&Database> {
        Some(self)
    }
}

#[async_trait]
impl Fence for Sql {
    /// A step follows a claim, so the store is open.
    fn sql(&self) -> &str {
        self.0.if_open().map_or("", |database| &database.sql.fence)
    }

    fn parameter(&self, entry: &FencedEntry) -> String {
        parameter(entry)
    }

    async fn committed(&self, key: &StorageKey, id: EntryId) -> Result<Option<Bytes>, StoreError> {
        self.0.database().await?.committed(*key, id).await
    }
}

impl fmt::Debug for Sql {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("PostgreSQL")
    }
}

/// The one parameter of `sql/fence.sql`.
pub(super) fn parameter(entry: &FencedEntry) -> String {
    let (holder, id) = (entry.holder.0.cast_signed(), entry.id.0.cast_signed());
    let (bytes, max_idle) = (hex::encode(&entry.bytes), entry.max_idle.as_millis().max(1));
    format!("{} {holder} {id} {bytes} {max_idle}", entry.key)
}
