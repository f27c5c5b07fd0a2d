//! A connection of the application's pool, while it has a request transaction.

use std::ops::{Deref, DerefMut};

use sqlx::{
    Connection, PgConnection, Postgres, pool::PoolConnection, postgres::PgTransactionManager,
};
use sqlx_core::transaction::TransactionManager;

/// Unless it is [given back](Self::give_back) it closes when it is dropped, and so rolls back. The
/// pool would test it with a ping that has no deadline, and a silent connection would keep its place.
/// That is why this is not sqlx's `Transaction`, which always goes back to the pool.
pub(super) struct Pooled {
    connection: PoolConnection<Postgres>,
    is_sound: bool,
}

impl Pooled {
    pub(super) fn new(connection: PoolConnection<Postgres>) -> Self {
        let is_sound = false;
        Self {
            connection,
            is_sound,
        }
    }

    /// For one that has just answered, and has no transaction.
    pub(super) fn give_back(&mut self) {
        self.is_sound = true;
    }

    /// sqlx must know of the transaction, to make savepoints of the handler's own.
    pub(super) async fn begin(&mut self) -> sqlx::Result<()> {
        PgTransactionManager::begin(self, None).await
    }

    /// Also ends any savepoints that the handler leaked, which alone would end otherwise.
    pub(super) async fn commit(&mut self) -> sqlx::Result<()> {
        while self.is_in_transaction() {
            PgTransactionManager::commit(self).await?;
        }
        Ok(())
    }

    pub(super) async fn roll_back(&mut self) -> sqlx::Result<()> {
        while self.is_in_transaction() {
            PgTransactionManager::rollback(self).await?;
        }
        Ok(())
    }
}

impl Deref for Pooled {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        &self.connection
    }
}

impl DerefMut for Pooled {
    fn deref_mut(&mut self) -> &mut PgConnection {
        &mut self.connection
    }
}

impl Drop for Pooled {
    fn drop(&mut self) {
        if !self.is_sound {
            self.connection.close_on_drop();
        }
    }
}
