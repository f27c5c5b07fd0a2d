//! The steps of resumable work: what a handler calls, and what its attempt knows of them.

mod error;
mod handle;
mod journal;
mod rehearsal;
mod step;
mod stored;

pub use error::StepError;
pub use handle::{Once, Steps};
pub(super) use journal::{Journal, Stop};
#[cfg(feature = "testkit")]
pub(crate) use rehearsal::{Crash, Rehearsal};
pub use step::{Step, StepResult};
pub use stored::StoredStep;
pub(super) use stored::{Recorded, open_all};
