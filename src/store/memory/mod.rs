mod table;

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use super::{
    Cursor, Entry, Filter, Page, StorageKey, StoreError, StoreErrorKind,
    backend::{Backend, store_on_backend},
    machine::{Operation, Outcome},
    route_names::RouteNames,
};
use table::Table;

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
    max_bytes: usize,
}

impl MemoryStore {
    /// An empty store with a limit of 256 MiB.
    #[must_use]
    pub fn new() -> Self {
        Self {
            table: Arc::new(Table::new()),
            route_names: Arc::default(),
            has_sweeper: Arc::default(),
            max_bytes: 256 << 20,
        }
    }

    /// Sets how much memory the records may take before new keys are refused with 503.
    ///
    /// A live record is never evicted, and a handler that has started always gets its response
    /// stored. So the limit can be passed by the responses of the requests then in progress.
    #[must_use]
    pub fn max_bytes(mut self, max_bytes: usize) -> Self {
        self.max_bytes = max_bytes;
        self
    }

    /// About how much memory the records take now.
    #[must_use]
    pub fn used_bytes(&self) -> usize {
        self.table.used_bytes()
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
                for () in table.sweep() {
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
        match self.table.apply(&operation, self.max_bytes) {
            Err(error) if error.kind() == StoreErrorKind::Full => {
                self.table.sweep().for_each(drop);
                self.table.apply(&operation, self.max_bytes)
            }
            result => result,
        }
    }

    /// Lists in the order of storage keys; the cursor is the last one listed.
    async fn page(&self, filter: &Filter, cursor: Option<&Cursor>) -> Result<Page, StoreError> {
        let after = cursor.map(Cursor::to_key).transpose()?;
        let mut page = Page::default();
        for shard in &self.table.shards[after.map_or(0, |key| key.as_bytes()[0].into())..] {
            let mut keys: Vec<_> = shard.lock().keys().copied().collect();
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
        (shard.get(key)).map_or(Ok(None), |row| row.decode()?.entry(self.table.now()))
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
            .field("max_bytes", &self.max_bytes)
            .finish()
    }
}
