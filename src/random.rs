//! Random values that no copy of this process repeats.
//!
//! A generator in the process's memory would go on alike in each copy, after a fork or from a restored
//! snapshot. The operating system's does not.

use std::{
    cell::RefCell,
    time::{Duration, Instant},
};

use rand::{TryRng, rngs::SysRng};

/// A system call would be a fifth of a request's cost, so one serves the tokens that are made within
/// this long of it. Copying a process takes much longer.
const SHELF_LIFE: Duration = Duration::from_micros(5);

/// An owner token or a row's version.
pub(crate) fn token() -> u64 {
    thread_local!(static STOCK: RefCell<Option<Stock>> = const { RefCell::new(None) });
    STOCK.with_borrow_mut(|stock| {
        let spare = stock.as_mut().and_then(|it| it.take(Instant::now()));
        spare.unwrap_or_else(|| stock.insert(Stock::new()).token(0))
    })
}

/// # Panics
///
/// If the operating system supplies no randomness.
pub(crate) fn bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    (SysRng.try_fill_bytes(&mut bytes)).expect("the operating system supplies randomness");
    bytes
}

struct Stock {
    made: Instant,
    bytes: [u8; 32],
    /// The index of the last token that was handed out.
    last: usize,
}

impl Stock {
    fn new() -> Self {
        Self {
            made: Instant::now(),
            bytes: bytes(),
            last: 0,
        }
    }

    fn take(&mut self, now: Instant) -> Option<u64> {
        // A clock that has not moved is too coarse to tell the age.
        let is_fresh = now > self.made && now - self.made < SHELF_LIFE;
        self.last += 1;
        (is_fresh && self.last < self.bytes.len() / 8).then(|| self.token(self.last))
    }

    fn token(&self, index: usize) -> u64 {
        u64::from_ne_bytes(self.bytes.as_chunks().0[index])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_is_kept_only_while_the_clock_shows_that_it_is_fresh() {
        let take_after = |age| {
            let mut stock = Stock::new();
            stock.take(stock.made + age).is_some()
        };
        let ages = [Duration::ZERO, SHELF_LIFE / 2, SHELF_LIFE];
        assert_eq!(ages.map(take_after), [false, true, false]);
    }

    #[test]
    fn no_token_is_handed_out_twice() {
        let tokens = std::collections::HashSet::<_>::from_iter((0..1000).map(|_| token()));
        assert_eq!(tokens.len(), 1000);
    }
}
