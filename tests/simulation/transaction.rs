//! A process's end of a request transaction. The network commits it as PostgreSQL does: together
//! with the response, and only for the key's owner.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::Mutex;
use tower_idempotency::store::{
    Bytes, Claim, Ownership, Record, StoreError, async_trait,
    transaction::{Commit, Rollback, Staged, StoreTransaction, TransactionOptions},
};

use crate::link::{Link, Operation, Outcome};

pub(crate) struct Transaction {
    link: Link,
    options: TransactionOptions,
    /// Its handler's place among the history's runs.
    run: usize,
    staged: Mutex<Option<(Claim, Bytes)>>,
    closed: AtomicBool,
}

impl Transaction {
    /// The engine calls this just before it starts the handler.
    pub(crate) fn new(link: Link, options: TransactionOptions) -> Self {
        let run = link.log.lock().runs.len();
        Self {
            link,
            options,
            run,
            staged: Mutex::default(),
            closed: AtomicBool::new(false),
        }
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

    async fn stage(&self, record: &Option<(&Claim, Bytes)>) -> Result<Staged, StoreError> {
        let (claim, response) = record.clone().expect("every request has a key");
        *self.staged.lock() = Some((claim.clone(), response.clone()));
        Ok(
            match self.link.write(claim, Operation::Stage(response)).await? {
                Ownership::Held => Staged::Ready,
                _ => Staged::KeyLost,
            },
        )
    }

    async fn commit(&self) -> Result<Commit, StoreError> {
        assert!(!self.closed.swap(true, SeqCst), "a commit after the end");
        let (claim, response) = self.staged.lock().take().expect("a staged response");
        Ok(
            match self
                .link
                .write(&claim, Operation::Commit(response, self.run))
                .await?
            {
                Ownership::Held => Commit::Done,
                _ => Commit::Refused(None),
            },
        )
    }

    fn close(&self) {
        self.closed.store(true, SeqCst);
    }

    async fn roll_back(&self) -> Rollback {
        self.close();
        Rollback::Whole
    }

    async fn abandon(&self, claim: &Claim) -> Result<Option<Record>, StoreError> {
        match self.link.send(claim, Operation::Abandon).await? {
            Outcome::Abandoned(record) => Ok(record),
            other => unreachable!("{other:?}"),
        }
    }
}
