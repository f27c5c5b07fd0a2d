//! Counts what each caller uses of something that all of them share.

use std::{
    hash::{BuildHasher, RandomState},
    num::NonZeroU64,
};

use hashbrown::HashMap;
use parking_lot::Mutex;

use super::{Caller, ScopedKey};

/// A hash with a secret seed, so that nobody can choose a name that falls into another's share.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct CallerId(NonZeroU64);

/// A caller that uses nothing has no entry.
#[derive(Default)]
pub(crate) struct Shares {
    hasher: RandomState,
    used: Mutex<HashMap<CallerId, usize>>,
}

impl Shares {
    /// A user or an address is one caller in all namespaces. Without either, each namespace is one.
    pub(crate) fn caller_of(&self, key: &ScopedKey) -> CallerId {
        let caller = key.caller();
        let name = match caller {
            Caller::Ip(name) | Caller::User(name) => name,
            Caller::Global | Caller::Job => key.namespace(),
        };
        let hash = self.hasher.hash_one((caller.kind(), name));
        CallerId(NonZeroU64::new(hash).unwrap_or(NonZeroU64::MIN))
    }

    pub(crate) fn used_by(&self, caller: CallerId) -> usize {
        self.used.lock().get(&caller).copied().unwrap_or(0)
    }

    /// Adds `amount`, unless the caller has reached `max`.
    pub(crate) fn add_below(&self, caller: CallerId, amount: usize, max: usize) -> bool {
        let mut used = self.used.lock();
        let before = used.get(&caller).copied().unwrap_or(0);
        if before < max {
            used.insert(caller, before + amount);
        }
        before < max
    }

    pub(crate) fn add(&self, caller: CallerId, amount: usize) {
        self.add_below(caller, amount, usize::MAX);
    }

    pub(crate) fn subtract(&self, caller: CallerId, amount: usize) {
        let mut used = self.used.lock();
        match used.get_mut(&caller) {
            Some(share) if *share > amount => *share -= amount,
            _ => drop(used.remove(&caller)),
        }
        if used.len().max(64) < used.capacity() / 8 {
            used.shrink_to_fit();
        }
    }

    #[cfg(test)]
    pub(crate) fn callers(&self) -> usize {
        self.used.lock().len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crowd_that_has_left_takes_no_room() {
        let shares = Shares::default();
        let user = |n: u32| ScopedKey::new("", Caller::User(&n.to_string()), "key");
        let crowd: Vec<_> = (0..10_000).map(|n| shares.caller_of(&user(n))).collect();
        crowd.iter().for_each(|caller| shares.add(*caller, 2));
        crowd.iter().for_each(|caller| shares.subtract(*caller, 1));
        assert_eq!(shares.callers(), 10_000);
        crowd.iter().for_each(|caller| shares.subtract(*caller, 1));
        assert_eq!(shares.callers(), 0);
        assert!(shares.used.lock().capacity() < 1000);
    }

    #[test]
    fn a_caller_is_a_user_an_address_or_else_a_namespace() {
        let shares = Shares::default();
        let id = |namespace, caller| shares.caller_of(&ScopedKey::new(namespace, caller, "key"));
        assert!(id("a", Caller::User("1")) == id("b", Caller::User("1")));
        assert!(id("a", Caller::User("1")) != id("a", Caller::User("2")));
        assert!(id("a", Caller::User("1")) != id("a", Caller::Ip("1")));
        assert!(id("a", Caller::Global) != id("b", Caller::Global));
        assert!(id("a", Caller::Global) != id("", Caller::User("a")));
    }
}
