use std::{fmt, num::NonZeroUsize, sync::Arc, time::SystemTime};

use async_trait::async_trait;
use bytes::Bytes;

use super::{
    Caller, KeyState, Record, ScopedKey, StepEntry, StorageKey, StoreError, StoreErrorKind,
    keyring::{Cipher, Keyring, key_of},
};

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
    /// In one atomic step the record, in whatever state, becomes [`Record::erased`] with no steps,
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

/// A record as an operator sees it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Entry {
    /// The client's key, with its namespace and scope.
    pub key: ScopedKey,
    /// What the key holds.
    pub record: Record,
    /// When the first attempt claimed the key.
    pub claimed_at: SystemTime,
    /// When the key becomes new again, unless its lease is renewed.
    pub expires_at: SystemTime,
    /// The request's method and route, such as `POST /orders/{id}`, if the store knows them.
    pub route: Option<String>,
    /// Present if the record is resumable. [`StoredStep`](crate::StoredStep) decodes them.
    pub steps: Option<Vec<StepEntry>>,
    keyring: Option<Keyring>,
}

impl Entry {
    /// An entry with no route and no steps.
    #[must_use]
    pub fn new(
        key: ScopedKey,
        record: Record,
        claimed_at: SystemTime,
        expires_at: SystemTime,
    ) -> Self {
        Self {
            key,
            record,
            claimed_at,
            expires_at,
            route: None,
            steps: None,
            keyring: None,
        }
    }

    /// What the handler got from [`Idempotency::downstream_key`](crate::Idempotency::downstream_key).
    #[must_use]
    pub fn downstream_key(&self) -> String {
        self.key.storage_key().downstream_key()
    }

    /// What the step of this name gets from [`Step::key`](crate::Step::key), whether or not it has run.
    ///
    /// # Errors
    ///
    /// If the record is erased, or is encrypted and the entry lacks its key.
    pub fn step_key(&self, name: &str) -> Result<String, StoreError> {
        let stored = self.record.fingerprint();
        let digest = match self.cipher()? {
            _ if self.record.is_erased() => return Err(StoreError::unreadable("it is erased")),
            Some(cipher) => cipher.reveal(stored),
            None => stored.short_digest(),
        };
        Ok(self.key.storage_key().step_key(&digest, name))
    }

    /// The key that the record is encrypted with, unless it is in clear.
    #[cfg(feature = "encryption")]
    #[must_use]
    pub fn key_id(&self) -> Option<crate::KeyId> {
        self.record.fingerprint().key_id()
    }

    /// Gives the entry the keys that decoding or resolving an encrypted record needs.
    #[cfg(feature = "encryption")]
    #[must_use]
    pub fn with_keyring(mut self, keyring: &Keyring) -> Self {
        self.keyring = Some(keyring.clone());
        self
    }

    /// Whether the record is encrypted with a key that the entry has not been given.
    #[cfg(feature = "encryption")]
    #[must_use]
    pub fn lacks_key(&self) -> bool {
        self.cipher().is_err()
    }

    pub(crate) fn cipher(&self) -> Result<Option<&dyn Cipher>, StoreError> {
        key_of(self.record.fingerprint(), self.keyring.as_ref())
    }
}

/// One page of a listing.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Page {
    /// The records that match.
    pub entries: Vec<Entry>,
    /// Records met on the way that cannot be read, and so cannot be matched against the filter.
    pub unreadable: Vec<StorageKey>,
    /// Where the listing goes on, unless this page is the last.
    pub next: Option<Cursor>,
}

impl Page {
    /// A page with no unreadable records.
    #[must_use]
    pub fn new(entries: Vec<Entry>, next: Option<Cursor>) -> Self {
        Self {
            entries,
            unreadable: Vec::new(),
            next,
        }
    }

    /// Lists what was found at `key` if it matches. Only an unreadable record is no error.
    pub(crate) fn add(
        &mut self,
        filter: &Filter,
        key: StorageKey,
        found: Result<Option<Entry>, StoreError>,
    ) -> Result<(), StoreError> {
        match found {
            Ok(entry) => self.entries.extend(entry.filter(|it| filter.accepts(it))),
            Err(error) if error.kind() == StoreErrorKind::Unreadable => self.unreadable.push(key),
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

/// A position in a listing, meaningful only to the store that made it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cursor(String);

impl Cursor {
    /// A cursor from its text.
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    /// The cursor's text.
    #[must_use]
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// For a store whose cursor is the last storage key that it looked at.
    pub(crate) fn to_key(&self) -> Result<StorageKey, StoreError> {
        StorageKey::from_hex(&self.0)
            .ok_or_else(|| StoreError::unreadable("the cursor is not from this store"))
    }
}

/// Which records to list. A new filter matches all of them.
#[derive(Clone)]
#[must_use]
pub struct Filter {
    namespace: Option<String>,
    caller: Option<(&'static str, String)>,
    key: Option<String>,
    state: Option<KeyState>,
    page_size: NonZeroUsize,
}

impl Filter {
    /// Every record, about 100 to a page.
    pub fn new() -> Self {
        Self {
            namespace: None,
            caller: None,
            key: None,
            state: None,
            page_size: const { NonZeroUsize::new(100).unwrap() },
        }
    }

    /// Only records in this namespace.
    pub fn with_namespace(mut self, namespace: &str) -> Self {
        self.namespace = Some(namespace.to_owned());
        self
    }

    /// Only records in this scope.
    pub fn with_caller(mut self, caller: Caller<'_>) -> Self {
        self.caller = Some((caller.kind(), caller.value().to_owned()));
        self
    }

    /// Only records of this key.
    pub fn with_key(mut self, key: &str) -> Self {
        self.key = Some(key.to_owned());
        self
    }

    /// Only records in this state.
    pub fn with_state(mut self, state: KeyState) -> Self {
        self.state = Some(state);
        self
    }

    /// About how many records a page holds at most.
    pub fn with_page_size(mut self, page_size: NonZeroUsize) -> Self {
        self.page_size = page_size;
        self
    }

    /// The state asked for, so that a store can skip other records without loading them.
    #[must_use]
    pub fn state(&self) -> Option<KeyState> {
        self.state
    }

    /// About how many records a page should hold at most.
    #[must_use]
    pub fn page_size(&self) -> usize {
        self.page_size.get()
    }

    /// Whether a record with this key and state belongs in the listing.
    #[must_use]
    pub fn matches(&self, key: &ScopedKey, state: KeyState) -> bool {
        let caller = key.caller();
        self.state.is_none_or(|wanted| wanted == state)
            && (self.key.as_deref()).is_none_or(|wanted| wanted == key.key())
            && (self.namespace.as_deref()).is_none_or(|wanted| wanted == key.namespace())
            && (self.caller.as_ref())
                .is_none_or(|(kind, value)| *kind == caller.kind() && value == caller.value())
    }

    pub(crate) fn accepts(&self, entry: &Entry) -> bool {
        self.matches(&entry.key, entry.record.state())
    }
}

impl fmt::Debug for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Filter")
            .field("namespace", &self.namespace)
            .field("scope", &self.caller.as_ref().map(|(kind, _)| kind))
            .field("key", &self.key)
            .field("state", &self.state)
            .finish_non_exhaustive()
    }
}

impl Default for Filter {
    fn default() -> Self {
        Self::new()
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
