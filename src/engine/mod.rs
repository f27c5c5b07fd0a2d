//! Runs a piece of work once for its key. It knows neither HTTP nor any backend.
//!
//! Start at [`run`]. `docs/architecture.md` says what each file does.

mod activity;
mod ask;
mod attempt;
mod call;
mod claim;
mod claimant;
pub(crate) mod envelope;
mod keys;
mod limit;
pub(crate) mod metrics;
mod queue;
mod renewal;
mod report;
mod resumable;
mod run;
mod settings;
mod sharing;
mod state;
mod steps;
mod transaction;
mod work;
mod writes;

pub(crate) use ask::unreadable;
pub(crate) use attempt::{Answer, Attempt, Difference, Ran};
pub(crate) use claimant::Identity;
pub(crate) use report::Report;
pub(crate) use run::run;
pub(crate) use settings::{CENTURY, Settings, positive};
pub(crate) use state::Engine;
pub use steps::{Once, Step, StepError, StepResult, Steps, StoredStep};
pub(crate) use work::{Ending, Failure, Settlement, Work};
