//! What a store offers when the layer itself begins and ends the handler's transaction.

use std::{any::Any, fmt::Debug, sync::Arc, time::Duration};

use async_trait::async_trait;

use super::{FencedEntry, StoreError};

/// The isolation level of a request transaction.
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

/// A store's source of request transactions. Only PostgreSQL's give the handler a connection.
pub trait Transactions: Debug + Send + Sync {
    /// A transaction that begins when the handler first uses it.
    fn prepare(&self, options: TransactionOptions) -> Arc<dyn StoreTransaction>;
}

/// What a route asks of its transactions.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct TransactionOptions {
    /// The level to begin at.
    pub isolation: Isolation,
    /// The deadline for each step of ending it.
    pub timeout: Duration,
    /// How long the transaction outlives a process that has gone silent. It is a day at most.
    pub max_silence: Duration,
    /// How long it is kept alive for a request that nobody polls any more.
    pub max_life: Duration,
}

/// A handler's transaction, as the layer ends it.
#[async_trait]
pub trait StoreTransaction: Any + Send + Sync {
    /// What it was prepared with.
    fn options(&self) -> TransactionOptions;

    /// Whether the handler has asked for it, even in vain.
    fn is_used(&self) -> bool;

    /// Resolves if the store has ended the transaction while the handler still waits on it, as
    /// when its connection has gone silent.
    async fn until_stuck(&self);

    /// Checks that the transaction can commit, and adds the entry as a [`Fence`](super::Fence) does.
    /// A request without a key has none.
    async fn stage(&self, entry: Option<&FencedEntry>) -> Result<Staged, StoreError>;

    /// After an error the commit may have happened, or may yet.
    async fn commit(&self) -> Result<Commit, StoreError>;

    /// Shuts the handler out and starts the rollback, unless the transaction has ended.
    fn close(&self);

    /// The same, and waits for it until the deadline. A second call gives the same answer.
    async fn roll_back(&self) -> Rollback;
}

/// The answer to [`StoreTransaction::stage`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Staged {
    /// It can commit.
    Ready,
    /// The row has another holder, or none, so the entry was not added.
    KeyLost,
    /// The handler left the transaction unable to commit its writes, for this reason.
    Spoiled(&'static str),
}

/// The answer to [`StoreTransaction::commit`].
#[derive(Debug)]
pub enum Commit {
    /// It has committed.
    Done,
    /// Certainly nothing was committed.
    Refused(Option<StoreError>),
}

/// The answer to [`StoreTransaction::roll_back`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rollback {
    /// None of its writes has committed.
    Whole,
    /// The handler had ended the transaction itself, so some of its writes may have committed.
    EndedByWork,
}
