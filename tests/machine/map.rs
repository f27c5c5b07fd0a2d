use std::{collections::BTreeMap, ops::Bound, sync::Arc, time::SystemTime};

use parking_lot::Mutex;
use tower_idempotency::store::{Bytes, StorageKey, StoreError, VersionedBackend, async_trait};

/// A backend in memory, which lets other tasks run between a read and a write.
#[derive(Clone, Default)]
pub(crate) struct Map(pub(crate) Arc<Mutex<BTreeMap<StorageKey, (Bytes, u64)>>>);

#[async_trait]
impl VersionedBackend for Map {
    type Version = u64;

    async fn read(&self, key: &StorageKey) -> Result<Option<(Bytes, u64)>, StoreError> {
        Ok(self.0.lock().get(key).cloned())
    }

    async fn write(
        &self,
        key: &StorageKey,
        expected: Option<&u64>,
        value: Bytes,
        _: SystemTime,
    ) -> Result<bool, StoreError> {
        tokio::task::yield_now().await;
        let mut rows = self.0.lock();
        let is_unchanged = rows.get(key).map(|(_, version)| version) == expected;
        if is_unchanged {
            rows.insert(*key, (value, rand::random()));
        }
        Ok(is_unchanged)
    }

    async fn keys(
        &self,
        after: Option<&StorageKey>,
        limit: usize,
    ) -> Result<Vec<StorageKey>, StoreError> {
        let range = (
            after.map_or(Bound::Unbounded, Bound::Excluded),
            Bound::Unbounded,
        );
        Ok((self.0.lock().range(range).map(|(key, _)| *key).take(limit)).collect())
    }
}
