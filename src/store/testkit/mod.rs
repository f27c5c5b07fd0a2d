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

mod key;
mod kit;
mod rules;
mod runner;
mod transaction;
mod violations;

use std::sync::Arc;

use futures_util::{FutureExt, TryFutureExt};
use tower::BoxError;

use super::Store;
use rules::{clocks, conditions, contents, fence, parking, races, scans};
pub use transaction::FenceTransaction;
use transaction::{Begin, FenceKit};
pub use violations::Violations;

/// Few enough for a small pool of connections.
const RULES_AT_ONCE: usize = 6;

/// Checks everything but the [fence](check_fence).
///
/// # Errors
///
/// If the store breaks a rule, fails, panics or does not answer for a minute.
pub async fn check_store(store: impl Store) -> Result<(), Violations> {
    let store: Arc<dyn Store> = Arc::new(store);
    let rules = [
        clocks::RULES,
        conditions::RULES,
        contents::RULES,
        races::RULES,
        scans::RULES,
    ];
    let mut found = runner::run(&store, &rules, RULES_AT_ONCE, |kit| kit).await;
    // Alone, because a store that breaks these would stall every other rule.
    found.extend(runner::run(&store, &[parking::RULES], 1, |kit| kit).await);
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
    let equip = |kit| FenceKit::new(kit, begin.clone());
    // One at a time, because serializable transactions can make one another fail.
    Violations::of(runner::run(&store, &[fence::RULES], 1, equip).await)
}
