//! A process's end of a request transaction.

use std::{
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
};

use parking_lot::Mutex;
use tower_idempotency::store::{
    FencedEntry, StoreError, Transactions, async_trait,
    transaction::{Commit, Rollback, Staged, StoreTransaction, TransactionOptions},
};

use crate::{
    fence::Fenced,
    link::{Effect, Link},
};

struct Transaction {
    link: Link,
    options: TransactionOptions,
    staged: Mutex<Option<Fenced>>,
    closed: AtomicBool,
}

impl Transactions for Link {
    fn prepare(&self, options: TransactionOptions) -> Arc<dyn StoreTransaction> {
        Arc::new(Transaction {
            link: self.clone(),
            options,
            staged: Mutex::default(),
            closed: AtomicBool::new(false),
        })
    }
}

#[async_trait]
impl StoreTransaction for Transaction {
    fn options(&self) -> TransactionOptions {
        self.options
    }

    fn is_used(&self) -> bool {
        true
    }

    async fn until_stuck(&self) {
        pending().await
    }

    async fn stage(&self, entry: Option<&FencedEntry>) -> Result<Staged, StoreError> {
        let entry = entry.expect("every request has a key");
        let Some(fenced) = Fenced::stage(&self.link, entry).await? else {
            return Ok(Staged::KeyLost);
        };
        *self.staged.lock() = Some(fenced);
        Ok(Staged::Ready)
    }

    async fn commit(&self) -> Result<Commit, StoreError> {
        assert!(!self.closed.swap(true, SeqCst), "a commit after the end");
        let fenced = self.staged.lock().take().expect("a staged response");
        fenced.commit(Effect::OfRun).await?;
        Ok(Commit::Done)
    }

    fn close(&self) {
        self.closed.store(true, SeqCst);
        self.staged.lock().take();
    }

    async fn roll_back(&self) -> Rollback {
        self.close();
        Rollback::Whole
    }
}
