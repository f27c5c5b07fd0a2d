use std::{fmt, num::NonZeroUsize};

use crate::{
    record::KeyState,
    store::{Caller, ScopedKey},
};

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
