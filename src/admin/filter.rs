use std::{fmt, num::NonZeroUsize, time::SystemTime};

use super::Entry;
use crate::{
    StoredStep,
    record::{KeyState, Record, Waiting, keyring::Keyring},
    store::{Caller, Scan, ScopedKey, StoreError},
};

/// Which records to list. A new filter matches all of them.
#[derive(Clone)]
#[must_use]
pub struct Filter {
    namespace: Option<String>,
    caller: Option<(&'static str, String)>,
    key: Option<String>,
    state: Option<KeyState>,
    waiting: Option<Vec<Waiting>>,
    route: Option<String>,
    since: Option<SystemTime>,
    before: Option<SystemTime>,
    step_key: Option<String>,
    pub(super) keyring: Option<Keyring>,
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
            waiting: None,
            route: None,
            since: None,
            before: None,
            step_key: None,
            keyring: None,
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

    /// Only records that wait in one of these ways. Listing them does not walk the store, and so can
    /// miss one that only version 0.1 has written, which [`KeyState::Abandoned`] finds.
    pub fn with_waiting(mut self, waiting: impl IntoIterator<Item = Waiting>) -> Self {
        self.waiting = Some(waiting.into_iter().collect());
        self
    }

    /// Only records of this [route](Entry::route), with or without its method: `POST /orders/{id}`
    /// or `/orders/{id}`.
    pub fn with_route(mut self, route: &str) -> Self {
        self.route = Some(route.to_owned());
        self
    }

    /// Only records that were first claimed at this time or later.
    pub fn with_since(mut self, time: SystemTime) -> Self {
        self.since = Some(time);
        self
    }

    /// Only records that were first claimed before this time.
    pub fn with_before(mut self, time: SystemTime) -> Self {
        self.before = Some(time);
        self
    }

    /// Only the record with a step that got this [`Step::key`](crate::Step::key). One whose steps
    /// cannot be read, as when the filter lacks its encryption key, is [unreadable](super::Page::unreadable).
    pub fn with_step_key(mut self, key: &str) -> Self {
        self.step_key = Some(key.to_owned());
        self
    }

    /// Gives each listed entry [these keys](Entry::with_keyring).
    #[cfg(feature = "encryption")]
    pub fn with_keyring(mut self, keyring: &Keyring) -> Self {
        self.keyring = Some(keyring.clone());
        self
    }

    /// About how many records a page holds at most.
    pub fn with_page_size(mut self, page_size: NonZeroUsize) -> Self {
        self.page_size = page_size;
        self
    }

    /// The state asked for.
    #[must_use]
    pub fn state(&self) -> Option<KeyState> {
        self.state
    }

    /// About how many records a page should hold at most.
    #[must_use]
    pub fn page_size(&self) -> usize {
        self.page_size.get()
    }

    /// Whether `entry` belongs in the listing.
    ///
    /// # Errors
    ///
    /// If that depends on steps which cannot be read.
    pub fn admits(&self, entry: &Entry) -> Result<bool, StoreError> {
        let (record, route) = (&entry.record, entry.route.as_deref().unwrap_or_default());
        let path = route.split_once(' ').map(|(_, path)| path);
        let passes = self.matches(&entry.key, record.state())
            && (self.waiting.as_ref())
                .is_none_or(|any| record.waiting().is_some_and(|it| any.contains(&it)))
            && (self.route.as_deref()).is_none_or(|wanted| wanted == route || Some(wanted) == path)
            && self.since.is_none_or(|since| entry.claimed_at >= since)
            && self.before.is_none_or(|before| entry.claimed_at < before);
        let Some(key) = self.step_key.as_deref().filter(|_| passes) else {
            return Ok(passes);
        };
        Ok((StoredStep::from_entry(entry)?.iter()).any(|step| step.key.eq_ignore_ascii_case(key)))
    }

    /// The fewest rows that have every record which it admits.
    pub(super) fn scan(&self) -> Scan {
        match self.state {
            _ if self.waiting.is_some() => Scan::Queued,
            Some(KeyState::Running | KeyState::Abandoned) => Scan::Leased,
            _ => Scan::All,
        }
    }

    /// Whether it could admit a record of which only the start of the head is known.
    pub(super) fn may_admit(&self, record: &Record) -> bool {
        let state = self.state.filter(|_| !record.has_ended());
        let matches = |key| self.matches(&key, state.unwrap_or(KeyState::Completed));
        (self.step_key.is_none() || record.is_resumable)
            && (self.waiting.is_none() || !record.has_ended())
            && ScopedKey::from_bytes(&record.key).map_or(true, matches)
    }

    /// Whether a record with this key and state passes the filters for those two.
    #[must_use]
    pub fn matches(&self, key: &ScopedKey, state: KeyState) -> bool {
        let caller = key.caller();
        self.state.is_none_or(|wanted| wanted == state)
            && (self.key.as_deref()).is_none_or(|wanted| wanted == key.key())
            && (self.namespace.as_deref()).is_none_or(|wanted| wanted == key.namespace())
            && (self.caller.as_ref())
                .is_none_or(|(kind, value)| *kind == caller.kind() && value == caller.value())
    }
}

impl fmt::Debug for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Filter")
            .field("namespace", &self.namespace)
            .field("scope", &self.caller.as_ref().map(|(kind, _)| kind))
            .field("key", &self.key)
            .field("state", &self.state)
            .field("waiting", &self.waiting)
            .finish_non_exhaustive()
    }
}

impl Default for Filter {
    fn default() -> Self {
        Self::new()
    }
}
