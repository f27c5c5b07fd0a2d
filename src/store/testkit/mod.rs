//! Checks a store against the rules of [`Store`] and [`StoreAdmin`].
//!
//! ```
//! use tower_idempotency::{MemoryStore, store::testkit};
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() {
//! let store = MemoryStore::new();
//! testkit::check_store(store.clone()).await.unwrap();
//! testkit::check_admin(store.clone()).await.unwrap();
//! testkit::check_resolve(store.clone()).await.unwrap();
//! testkit::check_erase(store).await.unwrap();
//! # }
//! ```
//!
//! A failure names each rule that was broken, with the calls that led there. Each check includes its
//! rules for steps only if the store [keeps them](Store::keeps_steps), so assert that too if it should.
//!
//! The checks take a few seconds. They use keys of their own, in namespaces that start with
//! `testkit-`, so the store may be shared and need not be empty. What they leave behind expires
//! within an hour.
//!
//! A slow machine does not fail them: an expiry counts as early or late only when the measured times
//! prove it wrong by more than 300 ms, and a call that times out is sent again. Use a multi-threaded
//! runtime, so that races are real, and do not pause time unless the store reads Tokio's clock.

mod expect;
mod kit;
mod rules;
mod runner;
mod violations;

use std::sync::Arc;

use super::{StorageKey, Store, StoreAdmin};
use kit::Kit;
pub use violations::Violations;

/// Checks every rule of [`Store`] but the one for [unreadable records](check_unreadable).
///
/// # Errors
///
/// If the store breaks a rule, fails, panics or does not answer for a minute.
pub async fn check_store(store: impl Store) -> Result<(), Violations> {
    let store: Arc<dyn Store> = Arc::new(store);
    let mut busy = vec![
        rules::claim::RULES,
        rules::settle::RULES,
        rules::late::RULES,
        rules::data::RULES,
        rules::race::RULES,
    ];
    let mut timed = vec![rules::expiry::RULES];
    if store.keeps_steps() {
        busy.extend([
            rules::steps::RULES,
            rules::suspend::RULES,
            rules::step_race::RULES,
        ]);
        timed.push(rules::step_expiry::RULES);
    }
    runner::run(store, &busy.concat(), &timed.concat()).await
}

/// Checks every rule of [`StoreAdmin`] but those for [resolving](check_resolve) and
/// [erasing](check_erase), for a store that passes [`check_store`].
///
/// # Errors
///
/// If the store breaks a rule, fails, panics or does not answer for a minute.
pub async fn check_admin(store: impl Store + StoreAdmin) -> Result<(), Violations> {
    let store: Arc<dyn kit::Administered> = Arc::new(store);
    let mut busy = rules::admin::RULES.to_vec();
    if store.keeps_steps() {
        busy.extend(rules::step_admin::RULES);
    }
    runner::run(store, &busy, &[]).await
}

/// Checks [`StoreAdmin::complete_abandoned`], for a store that implements it and passes
/// [`check_admin`].
///
/// # Errors
///
/// If the store breaks a rule, fails, panics or does not answer for a minute.
pub async fn check_resolve(store: impl Store + StoreAdmin) -> Result<(), Violations> {
    let store: Arc<dyn kit::Administered> = Arc::new(store);
    let mut busy = rules::resolve::RULES.to_vec();
    if store.keeps_steps() {
        busy.extend(rules::resolve::STEP_RULES);
    }
    runner::run(store, &busy, rules::resolve::TIMED_RULES).await
}

/// Checks [`StoreAdmin::erase`], for a store that implements it and passes [`check_admin`].
///
/// # Errors
///
/// If the store breaks a rule, fails, panics or does not answer for a minute.
pub async fn check_erase(store: impl Store + StoreAdmin) -> Result<(), Violations> {
    let store: Arc<dyn kit::Administered> = Arc::new(store);
    let mut busy = rules::erase::RULES.to_vec();
    if store.keeps_steps() {
        busy.extend(rules::erase::STEP_RULES);
    }
    runner::run(store, &busy, rules::erase::TIMED_RULES).await
}

/// Checks that a record that cannot be read is reported and left alone.
///
/// Only the store's author knows how to make such a record, so `damage` must spoil the one at the
/// given key, for example by raising its format version.
///
/// # Errors
///
/// If the store hides the damage or writes over the record.
pub async fn check_unreadable(
    store: impl Store,
    damage: impl AsyncFnOnce(StorageKey),
) -> Result<(), Violations> {
    let kit: Kit = Kit::new(Arc::new(store));
    let rule = "an_unreadable_record_is_reported_and_left_alone";
    let verdict = rules::data::unreadable_record(&kit, damage).await;
    Violations::of(verdict.err().map(|fault| kit.violation(rule, fault)))
}
