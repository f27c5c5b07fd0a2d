//! Checks that a [`Store`] keeps its contract.
//!
//! ```
//! use tower_idempotency::{MemoryStore, store::testkit};
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() {
//! testkit::check_store(MemoryStore::new()).await.unwrap();
//! # }
//! ```
//!
//! A failure names each rule that was broken, with the calls that led there.
//!
//! The checks take a few seconds. Their keys are random, so the store may be shared and need not be
//! empty, though their scans walk all of it. They free their rows, and any that they cannot free
//! expires within an hour.
//!
//! A slow machine does not fail them: a time counts as early or late only when the measured times
//! prove it wrong by more than 300 ms, and a call that fails as unavailable is sent again. Use a
//! multi-threaded runtime, so that races are real, and do not pause time unless the store reads
//! Tokio's clock.

mod kit;
mod model;
mod outage;
mod rules;
mod runner;
mod script;
mod transaction;
mod violations;
mod writes;

use std::sync::Arc;

use futures_util::{FutureExt, TryFutureExt};
use tower::BoxError;

use super::Store;
pub use outage::Switched;
use rules::{fence, one_key, parking, races, several_keys};
use transaction::Begin;
pub use transaction::FenceTransaction;
pub use violations::Violations;

/// Few enough for a small pool of connections.
const CHECKS_AT_ONCE: usize = 12;

/// Checks everything but the [fence](check_fence).
///
/// # Errors
///
/// If the store breaks a rule, fails, panics or does not answer for a minute.
pub async fn check_store(store: impl Store) -> Result<(), Violations> {
    let store: Arc<dyn Store> = Arc::new(store);
    let mut checks = several_keys::checks();
    checks.extend(races::checks());
    checks.extend(one_key::checks(store.abilities().max_row_bytes));
    let mut found = runner::run(&store, None, checks, CHECKS_AT_ONCE).await;
    // Alone, because a store that breaks these would stall every other rule.
    found.extend(runner::run(&store, None, parking::checks(), 1).await);
    Violations::of(found)
}

/// Checks the store's [`Fence`](super::Fence). Call it once for each isolation level.
///
/// `begin` begins a transaction on the store's database, as a handler would. It should also run a
/// query, since some databases take their snapshot only then. Two are open at a time at most.
///
/// # Errors
///
/// If the store has no fence, breaks a rule, fails, panics or does not answer for a minute.
pub async fn check_fence<T, F>(
    store: impl Store,
    begin: impl Fn() -> F + Send + Sync + 'static,
) -> Result<(), Violations>
where
    T: FenceTransaction,
    F: Future<Output = Result<T, BoxError>> + Send + 'static,
{
    let store: Arc<dyn Store> = Arc::new(store);
    let begin: Begin = Arc::new(move || begin().map_ok(|it| Box::new(it) as _).boxed());
    // One at a time, because serializable transactions can make one another fail.
    Violations::of(runner::run(&store, Some(begin), fence::checks(), 1).await)
}
