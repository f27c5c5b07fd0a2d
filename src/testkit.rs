//! Proves that a handler resumes, by crashing it at its steps. It needs no layer and no store.
//!
//! [`interrupt_everywhere`] tries every step. [`Attempts`] crashes where you choose:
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

use std::{
    collections::BTreeSet,
    fmt,
    pin::pin,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use futures_util::future::{Either, select};
use tokio::sync::oneshot;

use crate::engine::{Crash, Moment, Rehearsal, Steps};

/// Interrupts a handler at the start and the end of each of its steps, and resumes it each time.
///
/// It first runs the handler undisturbed, to learn its steps. Every run gets a fresh world from
/// `new_world`, such as a database and providers that are mocks, and the two attempts of a run share
/// that. It gives each run's world and output, the undisturbed one first, so that you can check the
/// effects. A `transaction` step is as in [`Attempts`].
///
/// ```
/// use std::cell::Cell;
///
/// use tower_idempotency::{StepError, Steps, testkit::interrupt_everywhere};
///
/// async fn checkout(steps: Steps, stock: &Cell<u32>) -> Result<&'static str, StepError> {
///     if stock.get() == 0 {
///         return Ok("sold out"); // Wrong: the retry finds that its own first attempt took the last.
///     }
///     steps.run("reserve", async |_| Ok(stock.set(0))).await.map(|()| "reserved")
/// }
///
/// # #[tokio::main]
/// # async fn main() {
/// let strayed = interrupt_everywhere(async || Cell::new(1), checkout).await.unwrap_err();
/// assert!(strayed.to_string().contains(r#"step "reserve""#));
/// # }
/// ```
///
/// # Errors
///
/// At the first resumption that leaves its journal's path. Or that asks for other steps than the
/// undisturbed run did, unless it got [`Once::Unknown`](crate::Once::Unknown). So a race must have the
/// same winner in every world.
pub async fn interrupt_everywhere<W, T>(
    mut new_world: impl AsyncFnMut() -> W,
    handler: impl AsyncFn(Steps, &W) -> T,
) -> Result<Vec<Run<W, T>>, Strayed> {
    let finish = async |attempts: Attempts, world: W, interruption: String| {
        let steps = attempts.resume();
        let output = steps.around(handler(steps.clone(), &world)).await;
        if let Some(error) = steps.verdict() {
            return Err(Strayed(format!("{interruption}: {error}")));
        }
        let run = Run {
            interruption,
            world,
            output,
        };
        Ok((run, steps))
    };
    let sorted = |steps: &Steps| BTreeSet::from_iter(steps.names());

    let (first, expected) = finish(Attempts::new(), new_world().await, "no crash".into()).await?;
    let mut runs = vec![first];
    for step in expected.names() {
        for (moment, words) in [
            (Moment::Started, "as it started"),
            (Moment::Ran, "before its result was recorded"),
            (Moment::Ended, "after its result was recorded"),
        ] {
            let (attempts, world) = (Attempts::new(), new_world().await);
            // A transaction has no start, and a step that loses a race no end.
            if !(attempts.crashes(&step, moment, |steps| handler(steps, &world))).await {
                continue;
            }
            let interruption = format!("a crash in step {step:?}, {words}");
            let (run, steps) = finish(attempts, world, interruption).await?;
            let (found, expected) = (sorted(&steps), sorted(&expected));
            if found != expected && !steps.has_met_unknown() {
                let paths = format!("it asked for the steps {found:?}, and not {expected:?}");
                return Err(Strayed(format!("{}: {paths}", run.interruption)));
            }
            runs.push(run);
        }
    }
    Ok(runs)
}

/// One run of [`interrupt_everywhere`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Run<W, T> {
    /// Where it was interrupted, in words for an assertion's message.
    pub interruption: String,
    /// Its world, after both attempts.
    pub world: W,
    /// What the last attempt returned.
    pub output: T,
}

/// Where [`interrupt_everywhere`] interrupted a handler, and how its path then differed.
#[derive(Debug, thiserror::Error)]
#[error("the handler took another path after {0}")]
pub struct Strayed(String);

/// The attempts of one request, which share a record as its retries would.
///
/// Their steps are like [`Steps::for_test`]. So a `transaction` step counts as committed when its closure
/// returns `Ok`, and only a test through the layer shows that it executes its statement.
pub struct Attempts {
    rehearsal: Rehearsal,
    is_overdue: AtomicBool,
}

impl Attempts {
    /// A request that has not been attempted yet.
    #[must_use]
    pub fn new() -> Self {
        Self {
            rehearsal: Rehearsal::new(),
            is_overdue: AtomicBool::new(false),
        }
    }

    /// Runs an attempt until the result of `step` is recorded, and drops it there.
    ///
    /// # Panics
    ///
    /// If the attempt ends without that: it has no such step, the step fails, or it was done before.
    pub async fn crash_after<F: Future>(&self, step: &str, attempt: impl FnOnce(Steps) -> F) {
        self.crash(step, Moment::Ended, attempt).await;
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
        self.crash(step, Moment::Ran, attempt).await;
    }

    /// The steps of the next attempt, which does not crash. Earlier attempts can record nothing more.
    #[must_use]
    pub fn resume(&self) -> Steps {
        self.rehearsal.attempt(None, self.is_overdue.load(Relaxed))
    }

    /// Runs the next attempt to its end, as the layer would. Unlike with [`resume`](Self::resume),
    /// [`Once::known`](crate::Once::known) then knows whether it is overdue.
    pub async fn run<F: Future>(&self, attempt: impl FnOnce(Steps) -> F) -> F::Output {
        let steps = self.resume();
        steps.around(attempt(steps.clone())).await
    }

    /// Makes every attempt from now on [overdue](crate::StepError::is_overdue), to test an undo.
    pub fn make_overdue(&self) {
        self.is_overdue.store(true, Relaxed);
    }

    async fn crash<F: Future>(&self, step: &str, moment: Moment, attempt: impl FnOnce(Steps) -> F) {
        let has_crashed = self.crashes(step, moment, attempt).await;
        assert!(
            has_crashed,
            "the attempt ended, and step {step:?} had not run to its end in it"
        );
    }

    async fn crashes<F: Future>(
        &self,
        step: &str,
        moment: Moment,
        attempt: impl FnOnce(Steps) -> F,
    ) -> bool {
        let ((reached, crashed), step) = (oneshot::channel(), step.to_owned());
        let crash = Crash {
            step,
            moment,
            reached,
        };
        // These steps keep the sender, so only the crash can end the wait for it.
        let steps = (self.rehearsal).attempt(Some(crash), self.is_overdue.load(Relaxed));
        let attempt = pin!(steps.around(attempt(steps.clone())));
        matches!(select(crashed, attempt).await, Either::Left(_))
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
