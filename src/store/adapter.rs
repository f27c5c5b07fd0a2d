use std::{sync::Arc, time::SystemTime};

use async_trait::async_trait;
use bytes::Bytes;

use super::{
    Cursor, Entry, Filter, Page, StorageKey, StoreError,
    backend::{Backend, store_on_backend},
    machine::{self, Micros, Operation, Outcome, Row, Unreadable, layout},
    route_names::RouteNames,
    swap::{self, CompareAndSwap},
};

/// A database with a versioned read and a conditional write, which [`Adapter`] makes a
/// [`Store`](super::Store) of.
#[async_trait]
pub trait VersionedBackend: Send + Sync + 'static {
    /// Tells one write of a key from every other, **even after the key was deleted in between**.
    /// A random number will do, as will etcd's revision or the value itself. A counter that starts
    /// again at 1 would let a slow writer replace a live claim.
    type Version: Send + Sync;

    /// The key's value and version. It must reflect every write that was acknowledged before the
    /// call, so read from the primary, with no cache.
    async fn read(&self, key: &StorageKey) -> Result<Option<(Bytes, Self::Version)>, StoreError>;

    /// Atomically stores `value` if the key is still at version `expected`, or for `None` is still
    /// absent, and returns whether it did.
    ///
    /// The database should delete the key at some time after `expires_at`, and never before.
    async fn write(
        &self,
        key: &StorageKey,
        expected: Option<&Self::Version>,
        value: Bytes,
        expires_at: SystemTime,
    ) -> Result<bool, StoreError>;

    /// The time by which leases and records end. Give the database's clock if it has one.
    ///
    /// The default is this process's. A process whose clock is ahead sees leases lapse that much
    /// early, so keep the skew between machines far below `lock_timeout`.
    async fn now(&self) -> Result<SystemTime, StoreError> {
        Ok(SystemTime::now())
    }

    /// Up to `limit` of the keys that follow `after`, in any fixed order; none at the end. Only
    /// [`StoreAdmin::list`](super::StoreAdmin::list) needs it, and fails by default.
    async fn keys(
        &self,
        _after: Option<&StorageKey>,
        _limit: usize,
    ) -> Result<Vec<StorageKey>, StoreError> {
        let cause = "listing needs `VersionedBackend::keys`, which this backend does not implement";
        Err(StoreError::unavailable(cause))
    }
}

/// A [`Store`](super::Store) and a [`StoreAdmin`](super::StoreAdmin) on any [`VersionedBackend`], with the rules of the
/// built-in stores.
///
/// A first request costs two reads and two writes, and a replay one read.
#[derive(Clone, Debug)]
pub struct Adapter<B> {
    backend: B,
    route_names: Arc<RouteNames>,
}

impl<B: VersionedBackend> Adapter<B> {
    /// A store that keeps its records in `backend`.
    pub fn new(backend: B) -> Self {
        let route_names = Arc::default();
        Self {
            backend,
            route_names,
        }
    }
}

store_on_backend!(impl<B: VersionedBackend> for Adapter<B> {});

/// A value is the row's bytes, its expiry in Unix microseconds, and a CRC-32 of both.
impl<B: VersionedBackend> CompareAndSwap for Adapter<B> {
    type Snapshot = Option<(Bytes, B::Version)>;

    async fn read(&self, key: &StorageKey) -> Result<(Self::Snapshot, Micros), StoreError> {
        // Taken first, or a slow read could call a lease lapsed that has been renewed since.
        let now = machine::to_micros(self.backend.now().await?);
        Ok((self.backend.read(key).await?, now))
    }

    async fn read_for(
        &self,
        operation: &Operation,
    ) -> Result<(Self::Snapshot, Micros), StoreError> {
        if let Operation::Claim(_) | Operation::Forget(..) | Operation::Resolve(_) = operation {
            return self.read(operation.key()).await;
        }
        // The others judge nobody's lease, but set times. With one from before a slow read, a
        // renewal would cut short the lease that later renewals had extended.
        let snapshot = self.backend.read(operation.key()).await?;
        Ok((snapshot, machine::to_micros(self.backend.now().await?)))
    }

    fn decode(snapshot: &Self::Snapshot) -> Result<Row<'_>, Unreadable> {
        let Some((value, _)) = snapshot else {
            return Ok(Row::default());
        };
        let (row, expires_at) = (value.split_last_chunk())
            .filter(|(covered, checksum)| crc32fast::hash(covered).to_be_bytes() == **checksum)
            .and_then(|(covered, _)| covered.split_last_chunk())
            .ok_or(Unreadable::Damaged)?;
        match row {
            [] => Ok(Row::default()),
            row => layout::decode(row, Micros::from_be_bytes(*expires_at)),
        }
    }

    async fn swap(
        &self,
        operation: &Operation,
        snapshot: &Self::Snapshot,
        row: Row<'_>,
    ) -> Result<bool, StoreError> {
        let (mut value, expires_at) = if row.is_empty() {
            (Vec::new(), machine::to_micros(self.backend.now().await?))
        } else {
            (layout::encode(&row), row.expires_at)
        };
        value.extend(expires_at.to_be_bytes());
        value.extend(crc32fast::hash(&value).to_be_bytes());
        let expected = snapshot.as_ref().map(|(_, version)| version);
        let expires_at = machine::to_time(expires_at)?;
        (self
            .backend
            .write(operation.key(), expected, value.into(), expires_at))
        .await
    }
}

impl<B: VersionedBackend> Backend for Adapter<B> {
    async fn apply(&self, operation: Operation) -> Result<Outcome, StoreError> {
        swap::apply(self, &operation).await
    }

    async fn page(&self, filter: &Filter, cursor: Option<&Cursor>) -> Result<Page, StoreError> {
        let after = cursor.map(Cursor::to_key).transpose()?;
        let keys = (self.backend.keys(after.as_ref(), filter.page_size())).await?;
        let next = keys.last().map(|last| Cursor::new(last.to_string()));
        let mut page = Page::new(Vec::new(), next);
        for key in keys {
            page.add(filter, key, self.entry(&key).await)?;
        }
        Ok(page)
    }

    async fn entry(&self, key: &StorageKey) -> Result<Option<Entry>, StoreError> {
        let (snapshot, now) = self.read(key).await?;
        Self::decode(&snapshot)?.entry(now)
    }

    fn route_names(&self) -> &RouteNames {
        &self.route_names
    }
}
