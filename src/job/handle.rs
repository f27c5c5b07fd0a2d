use std::fmt;

use crate::{
    engine::{Attempt, Steps},
    record::Claim,
    store::Caller,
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

    /// The first attempt of a message with this key, for a unit test that calls a job by itself. Its
    /// steps are [`Steps::for_test`].
    #[must_use]
    pub fn for_test(key: &str) -> Self {
        Self {
            claim: Claim::for_test(Caller::Job, key),
            attempt: 1,
            steps: Steps::for_test(),
        }
    }

    /// The same with another [`attempt`](Self::attempt), for a test. The record does not change.
    #[must_use]
    pub fn with_attempt(self, attempt: u32) -> Self {
        Self { attempt, ..self }
    }

    /// The same with other steps, such as those that `testkit::Attempts` gives a test.
    #[must_use]
    pub fn with_steps(self, steps: Steps) -> Self {
        Self { steps, ..self }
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
        self.claim.downstream_key()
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
