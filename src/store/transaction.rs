//! What a store offers when a response can commit together with the handler's own writes.
//!
//! Only [`Transactions`] and [`Isolation`] are part of the API. The rest changes without notice: it
//! is reachable under `testkit` only so that the repository's tests can implement and call it.
#![allow(missing_docs, missing_debug_implementations, unreachable_pub)]
#![cfg_attr(not(feature = "postgres-base"), allow(dead_code))]

use std::{any::Any, fmt, sync::Arc, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;

use super::{Claim, Record, StepEntry, StoreError};

/// The isolation level of a [request transaction](crate::IdempotencyLayer::transaction).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Isolation {
    /// Each statement sees what had committed when it began.
    #[default]
    ReadCommitted,
    /// Every statement sees what had committed when the first began.
    RepeatableRead,
    /// The result is as if the transactions had run one at a time.
    Serializable,
}

type Prepare = dyn Fn(TransactionOptions) -> Arc<dyn StoreTransaction> + Send + Sync;

/// A store's ability to commit a response or a step in the handler's own transaction; see
/// [`Store::transactions`](super::Store::transactions).
#[derive(Clone)]
pub struct Transactions {
    prepare: Option<Arc<Prepare>>,
    pub(crate) steps: Option<Arc<dyn StepTransactions>>,
}

impl Transactions {
    /// A transaction that has not begun yet.
    pub(crate) fn prepare(&self, options: TransactionOptions) -> Option<Arc<dyn StoreTransaction>> {
        self.prepare.as_ref().map(|prepare| prepare(options))
    }
}

impl fmt::Debug for Transactions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transactions").finish_non_exhaustive()
    }
}

pub fn made_by<T: StoreTransaction>(
    prepare: impl Fn(TransactionOptions) -> T + Send + Sync + 'static,
) -> Transactions {
    Transactions {
        prepare: Some(Arc::new(move |options| Arc::new(prepare(options)))),
        steps: None,
    }
}

pub fn with_steps(transactions: Transactions, steps: Arc<dyn StepTransactions>) -> Transactions {
    let steps = Some(steps);
    Transactions {
        steps,
        ..transactions
    }
}

pub(crate) fn only_steps(steps: Arc<dyn StepTransactions>) -> Transactions {
    let (prepare, steps) = (None, Some(steps));
    Transactions { prepare, steps }
}

#[cfg(feature = "testkit")]
pub fn steps_of(transactions: Transactions) -> Option<Arc<dyn StepTransactions>> {
    transactions.steps
}

/// Records a step in a transaction that the handler runs with a driver of its own.
#[async_trait]
pub trait StepTransactions: Send + Sync {
    /// One statement with one text parameter. It fails unless the claim holds the key and the record
    /// has no such step, and a takeover waits for its transaction.
    fn sql(&self) -> &str;

    fn parameter(&self, claim: &Claim, step: &StepEntry) -> String;

    /// The value of the step, if it has committed.
    async fn committed(&self, claim: &Claim, name: &[u8]) -> Result<Option<Bytes>, StoreError>;
}

#[derive(Clone, Copy)]
pub struct TransactionOptions {
    pub isolation: Isolation,
    /// The deadline for each step of ending it.
    pub timeout: Duration,
    /// How long the transaction outlives a process that has gone silent.
    pub max_silence: Duration,
    /// How long it is kept alive for a request that nobody polls any more.
    pub max_life: Duration,
}

/// A handler's transaction, as the engine ends it.
#[async_trait]
pub trait StoreTransaction: Any + Send + Sync {
    fn options(&self) -> TransactionOptions;

    /// Whether the handler has asked for it, even in vain.
    fn is_used(&self) -> bool;

    /// Resolves if the store has ended the transaction while the handler still waits on it, as
    /// when its connection has gone silent.
    async fn until_stuck(&self) {
        std::future::pending().await
    }

    /// Checks that the transaction can commit and, given a claim, writes its response in it.
    async fn stage(&self, record: &Option<(&Claim, Bytes)>) -> Result<Staged, StoreError>;

    /// After an error the commit may have happened, or may yet.
    async fn commit(&self) -> Result<Commit, StoreError>;

    /// Shuts the handler out and starts the rollback, unless the transaction has ended.
    fn close(&self);

    /// The same, and waits for it until the deadline. A second call gives the same answer.
    async fn roll_back(&self) -> Rollback;

    /// Waits, on another connection, for a commit that may be under way. Then makes the claim's
    /// lease lapse if it still holds the key, and else gives the key's record.
    async fn abandon(&self, claim: &Claim) -> Result<Option<Record>, StoreError>;
}

pub enum Staged {
    Ready,
    /// Another attempt has the key, so the response was not written.
    KeyLost,
    /// The handler left the transaction unable to commit its writes, for this reason.
    Spoiled(&'static str),
}

pub enum Commit {
    Done,
    /// Certainly nothing was committed.
    Refused(Option<StoreError>),
}

#[derive(Clone, Copy, PartialEq)]
pub enum Rollback {
    Whole,
    /// The handler had ended the transaction itself, so some of its writes may have committed.
    EndedByWork,
}
