//! What an operator does with keys, on any store.

mod change;
mod entry;
mod filter;
mod listing;

use std::time::Duration;

use async_trait::async_trait;
use change::Change;
pub use change::{ChangeError, StepName};
pub use entry::Entry;
pub use filter::Filter;
pub use listing::Page;

use crate::{
    record::{
        self, Forget, Found, Intervention, Operation, Resolution, RouteNames, envelope::RESPONSE,
    },
    store::{Cursor, Holder, StorageKey, Store, StoreError, error::within},
};

/// Requests have the layer's `store_timeout`; each of an operator's calls has this.
const TIMEOUT: Duration = Duration::from_secs(30);

/// Lists, holds, resumes, [resolves](crate::resolve), erases and forgets keys, for operators. Every
/// [`Store`] has it.
///
/// A change that takes an [`Entry`] applies only if the record is still as that shows it. The first 500
/// bytes of its reason stay in the record, in clear, until that expires or is erased.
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
///             store.forget(&entry.key.storage_key(), Forget::IfUnchanged(entry.seen())).await?;
///         }
///         cursor = page.next;
///         if cursor.is_none() {
///             return Ok(());
///         }
///     }
/// }
/// ```
#[async_trait]
pub trait StoreAdmin: Store {
    /// One page of the live records that match `filter`, in no particular order.
    ///
    /// Start with no cursor and follow [`Page::next`] until it is `None`; a page before that may be
    /// empty. A record that lives throughout is listed, on rare occasions twice.
    async fn list(&self, filter: &Filter, cursor: Option<&Cursor>) -> Result<Page, StoreError> {
        within(TIMEOUT, listing::list(self, filter, cursor)).await
    }

    /// The live record at `key`.
    async fn get(&self, key: &StorageKey) -> Result<Option<Entry>, StoreError> {
        Entry::new(read(self, key).await?)
    }

    /// Stops every retry and resumer, and keeps the steps. Retries get `outcome_unknown`.
    ///
    /// A running handler loses the key: it starts no further step, and its response is not stored. A
    /// step that is under way can still take effect.
    async fn hold(&self, seen: &Entry, reason: &str) -> Result<(), ChangeError> {
        change::make(self, seen, Change::Hold, reason).await
    }

    /// Lets a held or suspended record go on, and has a resumer try it at its next sweep. It resets no
    /// clock, so what was overdue stays so.
    async fn resume(&self, seen: &Entry, reason: &str) -> Result<(), ChangeError> {
        change::make(self, seen, Change::Resume, reason).await
    }

    /// Makes a held or suspended record [overdue](crate::StepError::is_overdue) for good, and
    /// [resumes](Self::resume) it, so that its handler undoes it.
    async fn give_up(&self, seen: &Entry, reason: &str) -> Result<(), ChangeError> {
        change::make(self, seen, Change::GiveUp, reason).await
    }

    /// Records `json` as the result of a held record's step, which then does not run. The record stays
    /// held. An encrypted one needs its keys in `seen`.
    ///
    /// It is refused if entries follow the step's end, and for a forward step that is not added once an
    /// undo has begun.
    async fn set_step(
        &self,
        seen: &Entry,
        step: StepName<'_>,
        json: &str,
        reason: &str,
    ) -> Result<(), ChangeError> {
        change::make(self, seen, Change::SetStep(step, json), reason).await
    }

    /// Records that a held record's step did nothing, so that **it can run again**. It is refused as
    /// [`set_step`](Self::set_step) is.
    async fn clear_step(
        &self,
        seen: &Entry,
        step: StepName<'_>,
        reason: &str,
    ) -> Result<(), ChangeError> {
        change::make(self, seen, Change::ClearStep(step), reason).await
    }

    /// Frees `key`, so that **the next request with that key runs the handler**. Checking `when` and
    /// freeing are one atomic step. Returns whether it forgot a record.
    async fn forget(&self, key: &StorageKey, when: Forget) -> Result<bool, StoreError> {
        let found = read(self, key).await?;
        let first = found.record.clone().unwrap_or_default();
        apply(self, key, found, Operation::Forget(when, first.as_deref())).await
    }

    /// Removes the response, the steps and the fingerprint of the record at `key`, and keeps the key
    /// used: until the record would have expired, its retries get `response_erased` and no run.
    ///
    /// That is one atomic step in whatever state the record is, and its owner loses the key. Returns
    /// whether there was a record.
    async fn erase(&self, key: &StorageKey) -> Result<bool, StoreError> {
        apply(self, key, read(self, key).await?, Operation::Erase).await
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

impl<S: Store + ?Sized> StoreAdmin for S {}

/// Completes the record with `payload`, if it is still abandoned and as the operator has `seen` it.
pub(crate) async fn resolve(
    store: &(impl Store + ?Sized),
    seen: &Entry,
    payload: Vec<u8>,
) -> Result<bool, StoreError> {
    let resolution = Resolution {
        seen: seen.seen(),
        response: seen.envelopes()?.wrap(RESPONSE, payload),
        owner: Holder(crate::random::token()),
        intervention: (seen.reason.as_deref()).map(|reason| Intervention::new("resolve", reason)),
    };
    let key = &seen.key.storage_key();
    apply(
        store,
        key,
        read(store, key).await?,
        Operation::Resolve(&resolution),
    )
    .await
}

async fn read(store: &(impl Store + ?Sized), key: &StorageKey) -> Result<Found, StoreError> {
    within(TIMEOUT, record::read(store, key, &RouteNames::default())).await
}

async fn apply(
    store: &(impl Store + ?Sized),
    key: &StorageKey,
    found: Found,
    operation: Operation<'_>,
) -> Result<bool, StoreError> {
    let outcome = within(TIMEOUT, record::apply(store, key, found, operation));
    Ok(outcome.await?.is_applied())
}
