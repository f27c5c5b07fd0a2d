//! Proves that a handler resumes, by crashing it at its steps. It needs no layer and no store.
//!
//! ```
//! use std::sync::Mutex;
//!
//! use tower_idempotency::{StepError, Steps, testkit::Attempts};
//!
//! async fn checkout(steps: Steps, charges: &Mutex<Vec<String>>) -> Result<String, StepError> {
//!     let charge = async |step: tower_idempotency::Step| {
//!         charges.lock().unwrap().push(step.key().to_owned());
//!         Ok("ch_1".to_owned())
//!     };
//!     steps.run("charge", charge).await
//! }
//!
//! # #[tokio::main]
//! # async fn main() {
//! let (attempts, charges) = (Attempts::new(), Mutex::default());
//! attempts.crash_during("charge", |steps| checkout(steps, &charges)).await;
//! attempts.crash_after("charge", |steps| checkout(steps, &charges)).await;
//! assert_eq!(checkout(attempts.resume(), &charges).await.unwrap(), "ch_1");
//!
//! // The provider was called twice, under one key, and not after its result was recorded.
//! let charges = charges.into_inner().unwrap();
//! assert_eq!(charges, [&*charges[0]; 2]);
//! # }
//! ```
//!
//! To test a router, give it the steps with axum's `Extension` layer in place of this crate's. For a job,
//! use [`Job::with_steps`](crate::job::Job::with_steps). [`store::testkit`](crate::store::testkit) checks a
//! store of your own.

use std::{fmt, pin::pin};

use futures_util::future::{Either, select};
use tokio::sync::oneshot;

use crate::engine::{Crash, Rehearsal, Steps};

/// The attempts of one request, which share a record as its retries would.
///
/// Their steps are like [`Steps::for_test`]. So a `transaction` step counts as committed when its closure
/// returns `Ok`, and only a test through the layer shows that it executes its statement.
pub struct Attempts(Rehearsal);

impl Attempts {
    /// A request that has not been attempted yet.
    #[must_use]
    pub fn new() -> Self {
        Self(Rehearsal::new())
    }

    /// Runs an attempt until the result of `step` is recorded, and drops it there.
    ///
    /// # Panics
    ///
    /// If the attempt ends without that: it has no such step, the step fails, or it was done before.
    pub async fn crash_after<F: Future>(&self, step: &str, attempt: impl FnOnce(Steps) -> F) {
        self.crash(step, true, attempt).await;
    }

    /// Runs an attempt until the closure of `step` has returned, and drops it before the result is
    /// recorded. This is the worst moment: the effect has happened, and the record does not say so.
    ///
    /// The next attempt repeats a `run` step, and gets [`Once::Unknown`](crate::Once::Unknown) from a
    /// `once` step. A `transaction` step has no such moment, so it crashes as done.
    ///
    /// # Panics
    ///
    /// As for [`crash_after`](Self::crash_after).
    pub async fn crash_during<F: Future>(&self, step: &str, attempt: impl FnOnce(Steps) -> F) {
        self.crash(step, false, attempt).await;
    }

    /// The steps of the next attempt, which does not crash. Earlier attempts can record nothing more.
    #[must_use]
    pub fn resume(&self) -> Steps {
        self.0.attempt(None)
    }

    async fn crash<F: Future>(
        &self,
        step: &str,
        keeps_result: bool,
        attempt: impl FnOnce(Steps) -> F,
    ) {
        let (reached, crashed) = oneshot::channel();
        // The clone keeps the sender, so only the crash can end the wait for it.
        let steps = self.0.attempt(Some(Crash {
            step: step.to_owned(),
            keeps_result,
            reached,
        }));
        if let Either::Right(_) = select(crashed, pin!(attempt(steps.clone()))).await {
            panic!("the attempt ended, and step {step:?} had not run to its end in it");
        }
    }
}

impl Default for Attempts {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Attempts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Attempts").finish_non_exhaustive()
    }
}
