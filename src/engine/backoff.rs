//! The pauses between the tries of a store call.

use std::time::Duration;

use crate::store::StorageKey;

const FIRST: Duration = Duration::from_millis(20);
const LONGEST: Duration = Duration::from_secs(1);

/// Each pause is twice the last, less up to half, so that writes which failed together do not all
/// return together. A storage key is a hash, so its bytes do for random numbers.
pub(super) struct Backoff<'a> {
    key: &'a StorageKey,
    tries: usize,
    longest: Duration,
}

impl<'a> Backoff<'a> {
    pub(super) fn new(key: &'a StorageKey) -> Self {
        let (tries, longest) = (0, FIRST);
        Self {
            key,
            tries,
            longest,
        }
    }

    pub(super) fn next_pause(&mut self) -> Duration {
        let bytes = self.key.as_bytes();
        let jitter = self.longest * u32::from(bytes[self.tries % bytes.len()]) / 512;
        let pause = self.longest - jitter;
        (self.tries, self.longest) = (self.tries + 1, LONGEST.min(self.longest * 2));
        pause
    }
}
