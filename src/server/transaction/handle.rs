use std::{
    any::Any,
    fmt,
    ops::{Deref, DerefMut},
    sync::Arc,
};

use http::Extensions;
use sqlx::PgConnection;
use tokio::sync::MappedMutexGuard;

use crate::{engine::Attempt, store::postgres::PostgresTransaction};

/// Gives a request its handle, if the route has transactions.
pub(in crate::server) fn attach(attempt: &Attempt, extensions: &mut Extensions) {
    if let Some(transaction) = attempt.transaction.clone()
        && let Ok(transaction) = (transaction as Arc<dyn Any + Send + Sync>).downcast()
    {
        extensions.insert(Transaction(transaction));
    }
}

/// A handler's way into its request's PostgreSQL transaction, which the layer commits or rolls back.
///
/// A layer with [`transaction`](crate::IdempotencyLayer::transaction) adds it to every request as an
/// extension. With the `axum` feature it is also an extractor.
///
/// Do not keep it, or a clone, past the end of the response, as a spawned task would. The layer
/// cannot know that such a task has finished writing, so it rolls back and answers 500.
#[derive(Clone)]
pub struct Transaction(Arc<PostgresTransaction>);

impl Transaction {
    /// The connection to run queries on. The first call takes it from
    /// [the store's pool](crate::PostgresStore::pool) and begins the transaction.
    ///
    /// ```
    /// async fn rename(mut transaction: tower_idempotency::Transaction) -> sqlx::Result<()> {
    ///     let mut connection = transaction.connection().await?;
    ///     sqlx::query("UPDATE users SET name = 'Ada'").execute(&mut *connection).await?;
    ///     Ok(())
    /// }
    /// ```
    ///
    /// Drop it before a long wait for something else, and ask again afterwards. The layer keeps the
    /// transaction alive only while it has the connection, and the server ends one that is silent
    /// for the longer of `lock_timeout` and `store_timeout`.
    ///
    /// # Errors
    ///
    /// If the transaction cannot begin, or its request has been answered.
    pub async fn connection(&mut self) -> sqlx::Result<TransactionConnection<'_>> {
        self.0.connection().await.map(TransactionConnection)
    }
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").finish_non_exhaustive()
    }
}

/// The connection of a [`Transaction`]. Pass `&mut *connection` to sqlx.
///
/// Calling sqlx's `begin` on it makes a savepoint, which is how a handler survives a statement that
/// may fail.
#[derive(Debug)]
pub struct TransactionConnection<'a>(MappedMutexGuard<'a, PgConnection>);

impl Deref for TransactionConnection<'_> {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        &self.0
    }
}

impl DerefMut for TransactionConnection<'_> {
    fn deref_mut(&mut self) -> &mut PgConnection {
        &mut self.0
    }
}

/// A response extension that commits the [`Transaction`] although the status is 4xx or 5xx, for
/// example to record a declined payment. [`ReleaseKey`](crate::ReleaseKey) overrides it.
///
/// In axum, return it as a part of the response:
///
/// ```
/// use axum::{http::StatusCode, response::IntoResponse};
/// use tower_idempotency::CommitOnError;
///
/// fn declined() -> impl IntoResponse {
///     (StatusCode::PAYMENT_REQUIRED, CommitOnError, "insufficient funds")
/// }
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct CommitOnError;
