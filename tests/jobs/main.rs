//! Jobs, called as a queue's consumer calls them. "Once" is a count of a job's starts.
#![cfg(feature = "axum")]

mod apalis;
mod blocked;
mod faults;
mod gone;
mod lapsed;
mod layer;
mod parked;
mod records;
mod running;
mod steps;
#[allow(dead_code, unused_imports, reason = "shared with the layer's tests")]
#[path = "../layer/support/mod.rs"]
mod support;

use std::time::Duration;

use support::{FaultyStore, Starts};
use tokio::task::JoinHandle;
use tower_idempotency::{
    ErrorCode, MemoryStore,
    job::{JobError, Jobs, Ran},
    store::{Entry, Filter, Forget, StoreAdmin},
};

type Delivered<T = usize> = Result<Ran<T>, JobError<&'static str>>;

fn jobs() -> Jobs {
    Jobs::new(MemoryStore::new(), "orders")
}

impl FaultyStore {
    fn jobs(&self) -> Jobs {
        Jobs::new(self.clone(), "orders")
    }

    /// Jobs in another process, whose link to the store is sound.
    fn other_consumer(&self) -> Jobs {
        Jobs::new(self.memory.clone(), "orders")
    }

    async fn only_entry(&self) -> Entry {
        let page = self.memory.list(&Filter::new(), None).await.unwrap();
        let [entry] = page.entries.try_into().unwrap();
        entry
    }

    async fn lose_record(&self) {
        let key = self.only_entry().await.key.storage_key();
        assert!(self.memory.forget(&key, Forget::Always).await.unwrap());
    }
}

impl Starts {
    /// Delivers the usual message to a job whose result is the number of its start.
    async fn deliver(&self, jobs: &Jobs) -> Delivered {
        jobs.run("k", "pay", async |_| Ok(self.start())).await
    }

    /// The same from another task, with a job that takes `time`.
    async fn begin(&self, jobs: &Jobs, time: Duration) -> JoinHandle<Delivered> {
        let (starts, jobs) = (self.clone(), jobs.clone());
        let task = tokio::spawn(async move {
            let job = async |_| {
                let start = starts.start();
                tokio::time::sleep(time).await;
                Ok(start)
            };
            jobs.run("k", "pay", job).await
        });
        support::settle_down().await;
        task
    }
}

/// The value, and whether it was replayed.
#[track_caller]
fn value<T>(delivered: Delivered<T>) -> (T, bool) {
    let ran = delivered.unwrap();
    let replayed = ran.replayed();
    (ran.into_value(), replayed)
}

#[track_caller]
fn code<T>(delivered: Delivered<T>) -> ErrorCode {
    delivered.err().and_then(|error| error.code()).unwrap()
}
