mod row;
mod shard;
mod table;
mod usage;

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use async_trait::async_trait;
use bytes::Bytes;
use tokio::runtime::Handle;

use super::{
    Abilities, Cursor, Row, Rows, Scan, StorageKey, Store, StoreError, Version, Write, Written,
};
use table::Table;
use usage::Limits;

const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

/// A store in this process's memory, for tests and for services that run as one process.
///
/// A restart loses every record, and other processes cannot see them. Clones share the records.
/// A background task frees expired ones.
#[derive(Clone)]
pub struct MemoryStore {
    table: Arc<Table>,
    has_sweeper: Arc<AtomicBool>,
    limits: Limits,
}

impl MemoryStore {
    /// An empty store with a limit of 256 MiB.
    #[must_use]
    pub fn new() -> Self {
        Self {
            table: Arc::new(Table::new()),
            has_sweeper: Arc::default(),
            limits: Limits {
                bytes: 256 << 20,
                bytes_per_caller: None,
            },
        }
    }

    /// Sets how much memory the records may take before new keys are refused with 503.
    ///
    /// A live record is never evicted, and a handler that has started always gets its response
    /// stored. So the limit can be passed by the responses of the requests then in progress. The
    /// rows that released keys leave are dropped before a new key is refused.
    #[must_use]
    pub fn max_bytes(mut self, max_bytes: usize) -> Self {
        self.limits.bytes = max_bytes;
        self
    }

    /// Sets how much of [`max_bytes`](Self::max_bytes) one caller's records may take before its new
    /// keys are refused with 503. By default there is no such limit. Set it before you clone the store.
    ///
    /// A caller is a user or an address, in all namespaces together. For jobs and the global scope it
    /// is a namespace. The rows of its released keys count too, and are dropped within about a
    /// second of a refusal. Its requests in progress can pass the limit by their responses, so set
    /// [`max_in_flight_per_caller`](crate::IdempotencyLayer::max_in_flight_per_caller) as well.
    #[must_use]
    pub fn max_bytes_per_caller(mut self, max_bytes: usize) -> Self {
        self.limits.bytes_per_caller = Some(max_bytes);
        self
    }

    /// About how much memory the records take now.
    #[must_use]
    pub fn used_bytes(&self) -> usize {
        self.table.usage.bytes()
    }

    /// Not done in `new`, which may be called outside a runtime.
    fn start_sweeper(&self) {
        if self.has_sweeper.load(Relaxed) || self.has_sweeper.swap(true, Relaxed) {
            return;
        }
        let table = Arc::downgrade(&self.table);
        let running = SweeperRunning(self.has_sweeper.clone());
        let Ok(runtime) = Handle::try_current() else {
            return;
        };
        runtime.spawn(async move {
            let _running = running;
            loop {
                tokio::time::sleep(SWEEP_INTERVAL).await;
                let Some(table) = table.upgrade() else { return };
                for () in table.sweep().chain(table.make_room_in_shares()) {
                    tokio::task::yield_now().await;
                }
            }
        });
    }
}

/// Lets the next operation start a new sweeper, since a store may outlive the runtime of its first.
struct SweeperRunning(Arc<AtomicBool>);

impl Drop for SweeperRunning {
    fn drop(&mut self) {
        self.0.store(false, Relaxed);
    }
}

#[async_trait]
impl Store for MemoryStore {
    async fn read(&self, key: &StorageKey) -> Result<Option<(Row, Vec<Bytes>)>, StoreError> {
        let shard = self.table.shard(key).lock();
        let now = self.table.now();
        Ok((shard.live(key, now))
            .map(|stored| (stored.row(now, usize::MAX), stored.entries().to_vec())))
    }

    async fn write(
        &self,
        key: &StorageKey,
        expected: Option<Version>,
        write: &Write,
    ) -> Result<Written, StoreError> {
        self.start_sweeper();
        self.table.write(key, expected, write, self.limits)
    }

    async fn scan(
        &self,
        scan: Scan,
        after: Option<&Cursor>,
        limit: usize,
    ) -> Result<Rows, StoreError> {
        let after = after.map(Cursor::to_key).transpose()?;
        let mut rows = Vec::new();
        for shard in &self.table.shards[after.map_or(0, |key| key.as_bytes()[0].into())..] {
            rows.extend(self.table.scan(shard, scan, after, limit - rows.len()));
            if rows.len() == limit {
                break;
            }
            tokio::task::coop::consume_budget().await;
        }
        Ok(Rows::in_key_order(rows, limit))
    }

    fn abilities(&self) -> Abilities<'_> {
        Abilities::default()
    }
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore")
            .field("used_bytes", &self.used_bytes())
            .field("max_bytes", &self.limits.bytes)
            .field("max_bytes_per_caller", &self.limits.bytes_per_caller)
            .finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::{Caller, Expiry, Purpose, ScopedKey};

    #[tokio::test(start_paused = true)]
    async fn a_caller_is_forgotten_with_its_last_row() {
        let store = MemoryStore::new().max_bytes_per_caller(1 << 20);
        for (user, purpose, life) in [("ann", Purpose::Start, 10), ("bob", Purpose::Free, 20)] {
            let key = ScopedKey::new("", Caller::User(user), "key");
            let mut write = Write::new(purpose, "head".into(), Expiry::In(life * SWEEP_INTERVAL));
            write.caller = Some(key.clone());
            store.write(&key.storage_key(), None, &write).await.unwrap();
        }
        for callers in [2, 1, 0] {
            assert_eq!(store.table.usage.shares.callers(), callers);
            tokio::time::sleep(12 * SWEEP_INTERVAL).await;
        }
    }
}
