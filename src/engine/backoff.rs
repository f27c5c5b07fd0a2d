//! Tries a store call again, and the pauses in between.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::{call::Call, state::Engine};
use crate::{
    record::Claim,
    store::{StorageKey, StoreError, StoreErrorKind},
};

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

/// Sends `call` again after a failure, for `store_timeout` in all.
pub(super) async fn retried<T, F>(
    engine: &Engine,
    claim: &Claim,
    kind: Call,
    call: impl Fn() -> F,
) -> Result<T, StoreError>
where
    F: Future<Output = Result<T, StoreError>> + Unpin,
{
    let (settings, queue) = (&engine.settings, &engine.shared.queue);
    let give_up = Instant::now() + settings.store_timeout;
    let mut backoff = Backoff::new(claim.storage_key());
    loop {
        let pause = backoff.next_pause();
        let Ok(turn) = timeout_at(give_up, queue.turn(kind)).await else {
            return Err(StoreError::unavailable("the call's turn did not come"));
        };
        match (turn.send(settings.store_timeout, settings.lock_timeout, call())).await {
            Err(error)
                if error.kind() != StoreErrorKind::Unreadable
                    && Instant::now() + pause < give_up =>
            {
                sleep(pause).await;
            }
            answer => return answer,
        }
    }
}
