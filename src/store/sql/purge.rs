use std::{
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use tokio::{task::AbortHandle, time::Instant};

use crate::store::{StoreError, error::within};

/// The most rows that one statement deletes from a table, so that its locks are brief.
pub(crate) const PURGE_BATCH: i64 = 1000;

/// After a full batch the purge rests for this many times as long as the batch took.
const REST: u32 = 2;

pub(crate) const PURGE_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) trait Purge: Send + Sync + 'static {
    /// Deletes one batch of expired rows, and returns how many.
    fn purge(&self) -> impl Future<Output = Result<u64, StoreError>> + Send;
}

/// Deletes expired rows in the background, from the store's first claim until it is dropped. A
/// store that is only listed therefore writes nothing.
#[derive(Debug)]
pub(crate) struct Purger {
    interval: Duration,
    task: OnceLock<AbortHandle>,
}

impl Purger {
    pub(crate) fn new(interval: Duration) -> Self {
        Self {
            interval,
            task: OnceLock::new(),
        }
    }

    pub(crate) fn start(&self, database: &Arc<impl Purge>) {
        self.task.get_or_init(|| {
            tokio::spawn(run(Arc::downgrade(database), self.interval)).abort_handle()
        });
    }
}

impl Drop for Purger {
    fn drop(&mut self) {
        if let Some(task) = self.task.get() {
            task.abort();
        }
    }
}

async fn run(database: Weak<impl Purge>, interval: Duration) {
    // Nobody waits for a batch, so nothing else would notice a connection that has gone silent.
    const DEADLINE: Duration = Duration::from_secs(60);
    while let Some(database) = database.upgrade() {
        let started = Instant::now();
        let pause = match within(DEADLINE, database.purge()).await {
            // Requests get most of the time, and the busier the store the longer a batch takes.
            Ok(deleted) if deleted >= PURGE_BATCH.unsigned_abs() => started.elapsed() * REST,
            Ok(_) => interval,
            Err(error) => {
                tracing::warn!(%error, "could not purge expired records");
                interval
            }
        };
        drop(database);
        tokio::time::sleep(pause.min(interval)).await;
    }
}
