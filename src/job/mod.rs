//! The same promise for work that is not an HTTP request: a message that a queue delivers again runs
//! its job once.
//!
//! ```
//! use tower_idempotency::{MemoryStore, job::{Job, JobError, Jobs}};
//!
//! # #[tokio::main]
//! # async fn main() -> Result<(), JobError<std::io::Error>> {
//! let jobs = Jobs::new(MemoryStore::new(), "orders-consumer");
//! let ship = async |_: Job| Ok("parcel 7".to_owned());
//!
//! assert!(!jobs.run("order-7", b"two teapots", ship).await?.replayed());
//! let redelivery = jobs.run("order-7", b"two teapots", ship).await?;
//! assert!(redelivery.replayed());
//! assert_eq!(redelivery.into_value(), "parcel 7");
//! # Ok(()) }
//! ```
//!
//! [`Jobs::layer`] does that for any Tower service. [`JobError`] says which messages to acknowledge,
//! to have redelivered and to dead-letter.

mod error;
mod handle;
mod jobs;
mod layer;
mod run;
mod stored;

pub use error::JobError;
pub use handle::Job;
pub use jobs::Jobs;
pub use layer::{JobFuture, JobLayer, JobService};
pub use run::Ran;
pub use stored::{StoredResult, resolve};
