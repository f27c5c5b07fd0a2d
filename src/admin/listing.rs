//! Which records to list, and the pages that they come in.

use std::{fmt, num::NonZeroUsize};

use super::Entry;
use crate::store::{Caller, KeyState, ScopedKey, StorageKey, StoreError, StoreErrorKind};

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
