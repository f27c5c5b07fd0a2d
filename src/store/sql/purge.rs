use std::{
    sync::{Arc, OnceLock, Weak},
    time::Duration,
};

use tokio::{task::AbortHandle, time::Instant};

use crate::store::{StoreError, error::within};

/// The most rows that one statement deletes from a table, so that its locks are brief.
const LARGEST_BATCH: u32 = 1000;

/// After a full batch the purge rests for this many times as long as the batch took.
const REST: u32 = 2;

pub(crate) const PURGE_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) trait Purge: Send + Sync + 'static {
    /// Deletes up to `batch` expired rows, and returns how many.
    fn purge(&self, batch: u32) -> impl Future<Output = Result<u64, StoreError>> + Send;

    /// Looks at the database's settings again, about once in each interval.
    fn inspect(&self) -> impl Future<Output = Result<(), StoreError>> + Send {
        async { Ok(()) }
    }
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
    let (mut batch, mut inspected) = (LARGEST_BATCH, None::<Instant>);
    while let Some(database) = database.upgrade() {
        if inspected.is_none_or(|at| at.elapsed() >= interval) {
            inspected = Some(Instant::now());
            if let Err(error) = within(DEADLINE, database.inspect()).await {
                tracing::warn!(%error, "could not check the database's settings");
            }
        }
        let started = Instant::now();
        let pause = match within(DEADLINE, database.purge(batch)).await {
            // Requests get most of the time, and the busier the store the longer a batch takes.
            Ok(deleted) if deleted >= batch.into() => {
                batch = LARGEST_BATCH.min(batch + batch.div_ceil(16));
                started.elapsed() * REST
            }
            Ok(_) => interval,
            // It may be too large for the server's `statement_timeout`, or for the disk.
            Err(error) if batch > 1 => {
                tracing::debug!(%error, batch, "could not purge so many expired records at once");
                batch = batch.div_ceil(4);
                started.elapsed() * REST
            }
            Err(error) => {
                tracing::warn!(%error, "could not purge expired records");
                interval
            }
        };
        drop(database);
        tokio::time::sleep(pause.min(interval)).await;
    }
}
