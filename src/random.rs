//! Random values that no copy of this process repeats.
//!
//! A generator in the process's memory would go on alike in each copy, after a fork or from a restored
//! snapshot. The operating system's does not.

use std::{
    cell::Cell,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    time::{Duration, Instant},
};

use rand::{TryRng, rngs::SysRng};

/// A system call would be a sixth of a request's cost, so one seeds the tokens that are made within
/// this long of it. It takes longer to copy a process and have the copy claim a key. And one that did
/// would repeat a token only in the very tick of the clock in which its original made it.
const SHELF_LIFE: Duration = Duration::from_micros(100);

/// An owner token or a row's version.
pub(crate) fn token() -> u64 {
    thread_local!(static LATEST: Cell<Option<Source>> = const { Cell::new(None) });
    let now = Instant::now();
    let source = (LATEST.get().and_then(|it| it.at(now))).unwrap_or_else(|| Source::new(now));
    LATEST.set(Some(source));
    source.token()
}

/// # Panics
///
/// If the operating system supplies no randomness.
pub(crate) fn bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    (SysRng.try_fill_bytes(&mut bytes)).expect("the operating system supplies randomness");
    bytes
}

/// What a token is made from.
#[derive(Clone, Copy)]
struct Source {
    seed: u128,
    seeded: Instant,
    age: Duration,
}

impl Source {
    fn new(now: Instant) -> Self {
        Self {
            seed: u128::from_ne_bytes(bytes()),
            seeded: now,
            age: Duration::ZERO,
        }
    }

    /// That of the next token, unless this needs a new seed.
    fn at(self, now: Instant) -> Option<Self> {
        let age = now - self.seeded;
        // A clock that has not moved would give the last token again.
        (self.age < age && age < SHELF_LIFE).then_some(Self { age, ..self })
    }

    fn token(self) -> u64 {
        BuildHasherDefault::<DefaultHasher>::new().hash_one((self.seed, self.age.subsec_nanos()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_is_kept_only_while_the_clock_moves_and_shows_that_it_is_fresh() {
        let start = Instant::now();
        let last = Source::new(start).at(start + SHELF_LIFE / 4).unwrap();
        let ages = [SHELF_LIFE / 4, SHELF_LIFE / 2, SHELF_LIFE];
        assert_eq!(
            ages.map(|age| last.at(start + age).is_some()),
            [false, true, false]
        );
    }

    #[test]
    fn copies_of_a_seed_give_other_tokens_at_other_times() {
        let start = Instant::now();
        let source = Source::new(start);
        let token = |micros| {
            source
                .at(start + Duration::from_micros(micros))
                .unwrap()
                .token()
        };
        assert_ne!(token(1), token(2));
    }

    #[test]
    fn no_token_is_handed_out_twice() {
        let tokens = std::collections::HashSet::<_>::from_iter((0..1000).map(|_| token()));
        assert_eq!(tokens.len(), 1000);
    }
}
