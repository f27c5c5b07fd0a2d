mod entry;
mod listing;

use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
pub use entry::Entry;
pub use listing::{Cursor, Filter, Page};

use super::{KeyState, StorageKey, StoreError};

/// Lists, [resolves](crate::resolve), erases and forgets keys, for operators. Requests never use it.
///
/// ```
/// use tower_idempotency::store::{Filter, Forget, KeyState, StoreAdmin, StoreError};
///
/// async fn free_abandoned_keys(store: &dyn StoreAdmin) -> Result<(), StoreError> {
///     let filter = Filter::new().with_state(KeyState::Abandoned);
///     let mut cursor = None;
///     loop {
///         let page = store.list(&filter, cursor.as_ref()).await?;
///         for entry in page.entries {
///             // Check first that the request's work did not happen.
///             store.forget(&entry.key.storage_key(), Forget::If(KeyState::Abandoned)).await?;
///         }
///         cursor = page.next;
///         if cursor.is_none() {
///             return Ok(());
///         }
///     }
/// }
/// ```
#[async_trait]
pub trait StoreAdmin: Send + Sync + 'static {
    /// One page of the live records that match `filter`, in no particular order.
    ///
    /// Start with no cursor and follow [`Page::next`] until it is `None`; a page before that may be
    /// empty. A record that lives throughout is listed, on rare occasions twice.
    async fn list(&self, filter: &Filter, cursor: Option<&Cursor>) -> Result<Page, StoreError>;

    /// The live record at `key`.
    async fn get(&self, key: &StorageKey) -> Result<Option<Entry>, StoreError>;

    /// Deletes the record at `key`, so that **the next request with that key runs the handler**.
    /// Checking `when` and deleting are one atomic step. Returns whether a record was deleted.
    async fn forget(&self, key: &StorageKey, when: Forget) -> Result<bool, StoreError>;

    /// What a store does for [`resolve`](crate::resolve), which is the one to call.
    ///
    /// In one atomic step: if the record is still abandoned, with the fingerprint, the attempt, the
    /// time of claim and the number of steps of `seen`, it is completed with `response` for its TTL
    /// from now, and its owner loses the key. Returns whether it was. By default it fails.
    async fn complete_abandoned(
        &self,
        _seen: &Entry,
        _response: Bytes,
    ) -> Result<bool, StoreError> {
        Err(StoreError::unavailable(
            "the store does not implement `complete_abandoned`",
        ))
    }

    /// Removes the response, the steps and the fingerprint of the record at `key`, and keeps the key
    /// used: until the record would have expired, its retries get `response_erased` and no run.
    ///
    /// In one atomic step the record, in whatever state, becomes [`Record::erased`](super::Record::erased) with no steps,
    /// and its owner loses the key. Returns whether there was a record. By default it fails.
    async fn erase(&self, _key: &StorageKey) -> Result<bool, StoreError> {
        Err(StoreError::unavailable(
            "the store does not implement `erase`",
        ))
    }

    /// [Erases](Self::erase) every record that matches `filter`, and returns how many were not
    /// erased already. It walks the whole store, and can miss a record that is made meanwhile.
    ///
    /// ```
    /// use tower_idempotency::store::{Caller, Filter, StoreAdmin, StoreError};
    ///
    /// async fn delete_account(store: &dyn StoreAdmin, user: &str) -> Result<u64, StoreError> {
    ///     store.erase_all(&Filter::new().with_caller(Caller::User(user))).await
    /// }
    /// ```
    async fn erase_all(&self, filter: &Filter) -> Result<u64, StoreError> {
        let (mut erased, mut cursor) = (0, None);
        loop {
            let page = self.list(filter, cursor.as_ref()).await?;
            for entry in page.entries.iter().filter(|it| !it.record.is_erased()) {
                erased += u64::from(self.erase(&entry.key.storage_key()).await?);
            }
            cursor = page.next;
            if cursor.is_none() {
                return Ok(erased);
            }
        }
    }
}

/// When [`StoreAdmin::forget`] deletes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Forget {
    /// Only if the record is still in the state that the operator saw. An abandoned claim can
    /// complete at any moment, and forgetting it then would cause a second run.
    If(KeyState),
    /// Whatever the record holds, even if it is running or unreadable.
    Always,
}

impl Forget {
    /// Whether to delete a live record in this state. `None` is a record that cannot be read.
    #[must_use]
    pub fn allows(self, state: Option<KeyState>) -> bool {
        match self {
            Self::If(expected) => state == Some(expected),
            Self::Always => true,
        }
    }
}

macro_rules! forward_admin {
    ($pointer:ident) => {
        #[async_trait]
        impl<S: StoreAdmin + ?Sized> StoreAdmin for $pointer<S> {
            async fn list(
                &self,
                filter: &Filter,
                cursor: Option<&Cursor>,
            ) -> Result<Page, StoreError> {
                (**self).list(filter, cursor).await
            }

            async fn get(&self, key: &StorageKey) -> Result<Option<Entry>, StoreError> {
                (**self).get(key).await
            }

            async fn forget(&self, key: &StorageKey, when: Forget) -> Result<bool, StoreError> {
                (**self).forget(key, when).await
            }

            async fn complete_abandoned(
                &self,
                seen: &Entry,
                response: Bytes,
            ) -> Result<bool, StoreError> {
                (**self).complete_abandoned(seen, response).await
            }

            async fn erase(&self, key: &StorageKey) -> Result<bool, StoreError> {
                (**self).erase(key).await
            }

            async fn erase_all(&self, filter: &Filter) -> Result<u64, StoreError> {
                (**self).erase_all(filter).await
            }
        }
    };
}

forward_admin!(Arc);
forward_admin!(Box);
