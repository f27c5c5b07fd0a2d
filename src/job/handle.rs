use std::fmt;

use crate::{
    engine::{Attempt, Steps},
    store::Claim,
};

/// What a job can know about its key.
#[derive(Clone)]
pub struct Job {
    claim: Claim,
    attempt: u32,
    steps: Steps,
}

impl Job {
    pub(super) fn new(claim: &Claim, attempt: &Attempt) -> Self {
        Self {
            claim: claim.clone(),
            attempt: attempt.number,
            steps: attempt.steps(),
        }
    }

    /// The message's key.
    #[must_use]
    pub fn key(&self) -> &str {
        self.claim.key().key()
    }

    /// Which attempt this is, from 1. It is higher only after a takeover or a resumption: an `Err`
    /// that freed the key is not counted.
    #[must_use]
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// The key to send on to a provider, as for
    /// [`Idempotency::downstream_key`](crate::Idempotency::downstream_key).
    #[must_use]
    pub fn downstream_key(&self) -> String {
        self.claim.storage_key().downstream_key()
    }

    /// The job's steps. Without [`Jobs::resumable`](super::Jobs::resumable) each of them fails before it
    /// runs, with an error that says so.
    #[must_use]
    pub fn steps(&self) -> &Steps {
        &self.steps
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job")
            .field("key", &self.key())
            .field("attempt", &self.attempt)
            .finish_non_exhaustive()
    }
}
