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

use super::{
    Cursor, Entry, Filter, Page, StorageKey, StoreError,
    backend::{Backend, store_on_backend},
    machine::{Operation, Outcome},
    route_names::RouteNames,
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
    route_names: Arc<RouteNames>,
    has_sweeper: Arc<AtomicBool>,
    limits: Limits,
}

impl MemoryStore {
    /// An empty store with a limit of 256 MiB.
    #[must_use]
    pub fn new() -> Self {
        Self {
            table: Arc::new(Table::new()),
            route_names: Arc::default(),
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
    /// markers that released keys leave are dropped before a new key is refused.
    #[must_use]
    pub fn max_bytes(mut self, max_bytes: usize) -> Self {
        self.limits.bytes = max_bytes;
        self
    }

    /// Sets how much of [`max_bytes`](Self::max_bytes) one caller's records may take before its new
    /// keys are refused with 503. By default there is no such limit. Set it before you clone the store.
    ///
    /// A caller is a user or an address, in all namespaces together. For jobs and the global scope it
    /// is a namespace. The markers of its released keys count too, and are dropped within about a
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
        tokio::spawn(async move {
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

store_on_backend!(impl for MemoryStore {});

impl Backend for MemoryStore {
    async fn apply(&self, operation: Operation) -> Result<Outcome, StoreError> {
        self.start_sweeper();
        self.table.apply(&operation, self.limits)
    }

    /// Lists in the order of storage keys; the cursor is the last one listed.
    async fn page(&self, filter: &Filter, cursor: Option<&Cursor>) -> Result<Page, StoreError> {
        let after = cursor.map(Cursor::to_key).transpose()?;
        let mut page = Page::default();
        for shard in &self.table.shards[after.map_or(0, |key| key.as_bytes()[0].into())..] {
            let mut keys: Vec<_> = shard.lock().rows().keys().copied().collect();
            keys.retain(|key| Some(*key) > after);
            keys.sort_unstable();
            for key in keys {
                page.add(filter, key, self.entry(&key).await)?;
                if page.entries.len() == filter.page_size() {
                    page.next = Some(Cursor::new(key.to_string()));
                    return Ok(page);
                }
            }
            tokio::task::yield_now().await;
        }
        Ok(page)
    }

    async fn entry(&self, key: &StorageKey) -> Result<Option<Entry>, StoreError> {
        let shard = self.table.shard(key).lock();
        (shard.rows().get(key)).map_or(Ok(None), |row| row.decode()?.entry(self.table.now()))
    }

    fn route_names(&self) -> &RouteNames {
        &self.route_names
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
    use crate::store::{Caller, Claim, Fingerprint, ScopedKey, Store};

    #[tokio::test(start_paused = true)]
    async fn a_caller_is_forgotten_with_its_last_row() {
        let store = MemoryStore::new().max_bytes_per_caller(1 << 20);
        let claim = |user, ttl| {
            let key = ScopedKey::new("", Caller::User(user), "key");
            let fingerprint = Fingerprint::from_bytes(&[1; 33]).unwrap();
            Claim::new(key, fingerprint, SWEEP_INTERVAL, ttl * SWEEP_INTERVAL)
        };
        let (completed, released) = (claim("ann", 10), claim("bob", 20));
        store.claim(&completed).await.unwrap();
        store.complete(&completed, "done".into()).await.unwrap();
        store.claim(&released).await.unwrap();
        store.release(&released).await.unwrap();
        for callers in [2, 1, 0] {
            assert_eq!(store.table.usage.shares.callers(), callers);
            tokio::time::sleep(12 * SWEEP_INTERVAL).await;
        }
    }
}
