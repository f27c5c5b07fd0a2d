//! Seeded histories of several processes on one store, with the promise checked after each.
#![cfg_attr(
    not(all(feature = "postgres", feature = "testkit")),
    allow(
        dead_code,
        reason = "the transactions and the checkout need these features"
    )
)]

mod app;
mod backing;
mod checkout;
mod database;
#[expect(dead_code, reason = "only some of the flaws are used here")]
#[path = "../testkit/flawed.rs"]
mod flawed;
mod history;
mod invariants;
mod link;
mod network;
mod plan;
mod sabotage;
mod survey;
#[cfg(all(feature = "postgres", feature = "testkit"))]
mod transaction;
mod variants;
mod world;

use flawed::Flaw;
use plan::Variant;
use sabotage::Sabotage;
use world::play;

const SITUATIONS: &[&str] = &[
    "409 request_in_progress",
    "422 key_reused",
    "500 handler_failed",
    "500 outcome_unknown",
    "500 response_not_stored",
    "503 store_unavailable",
    "call arrives late",
    "call arrives twice",
    "call never arrives",
    "claim arrives after its release",
    "completion refused",
    "completion retried",
    "crash during a run",
    "hang-up after the handler started",
    "hang-up before the handler",
    "immediate retry on a healthy store",
    "key freed after a claim that never ran",
    "lease renewed",
    "release retried",
    "renewal refused",
    "replay",
    "replay after a hang-up",
    "replay by another process",
    "replay of a stream",
    "reply lost or late",
    "rerun of an abandoned key",
    "run after a release",
    "run cut off past its lease",
    "run paused past its lease",
    "run stopped at max_run_time",
    "waiter acquires the key",
    "waiter finds the response",
];

#[test]
fn the_promise_holds_in_every_history() {
    survey::assert_holds(Variant::Plain, SITUATIONS, 100);
}

/// Each occurs in about one history in 50,000.
#[test]
fn the_rare_exceptions_are_excused() {
    let history_of = |seed| {
        let (history, broken) = play(seed, Sabotage::None, false);
        assert!(broken.is_empty(), "seed {seed}: {broken:?}");
        history
    };
    for history in [2109, 66254].map(history_of) {
        let mut unsettled = history.acquisitions.iter().filter(|taken| !taken.settled);
        assert!(unsettled.any(|taken| history.was_refused_and_left(taken.owner)));
    }
    for history in [35326, 58655].map(history_of) {
        assert!(!history.renewed_after_lapse.is_empty());
    }
}

#[test]
fn a_seed_always_gives_the_same_history() {
    for seed in 0..25 {
        let trace = || play(seed, Sabotage::None, true).0.trace.unwrap();
        assert_eq!(trace(), trace(), "seed {seed}");
    }
}

#[track_caller]
fn assert_caught(sabotage: Sabotage, invariant: &str) {
    survey::assert_caught(Variant::Plain, sabotage, invariant);
}

#[test]
fn the_store_used_for_sabotage_keeps_the_promise_without_it() {
    for seed in 0..60 {
        let (_, broken) = play(seed, Sabotage::Store(Flaw::None), false);
        assert!(broken.is_empty(), "seed {seed}: {broken:?}");
    }
}

#[test]
fn a_release_without_an_owner_check_is_caught() {
    assert_caught(
        Sabotage::Store(Flaw::ReleaseIgnoresOwner),
        "no_second_start_under_refuse",
    );
}

#[test]
fn a_completion_without_an_owner_check_is_caught() {
    assert_caught(
        Sabotage::Store(Flaw::CompleteIgnoresOwner),
        "all_replays_of_a_key_are_identical",
    );
}

#[test]
fn a_takeover_that_was_not_asked_for_is_caught() {
    assert_caught(
        Sabotage::Store(Flaw::AlwaysTakesOver),
        "no_second_start_under_refuse",
    );
}

#[test]
fn a_takeover_by_another_request_is_caught() {
    assert_caught(
        Sabotage::Store(Flaw::TakeoverIgnoresFingerprint),
        "a_rerun_needs_trouble_and_the_same_request",
    );
}

#[test]
fn a_key_shared_between_scopes_is_caught() {
    assert_caught(
        Sabotage::OneScope,
        "no_replay_crosses_a_scope_or_a_fingerprint",
    );
}

#[test]
fn a_fingerprint_that_misses_the_body_is_caught() {
    assert_caught(
        Sabotage::OneFingerprint,
        "no_replay_crosses_a_scope_or_a_fingerprint",
    );
}

#[test]
fn a_claim_that_outlives_its_release_is_caught() {
    assert_caught(
        Sabotage::Store(Flaw::ReleaseNeedsRecord),
        "a_request_that_never_ran_is_not_refused",
    );
}

#[test]
fn a_completion_that_is_not_retried_is_caught() {
    assert_caught(
        Sabotage::NoCompletionRetry,
        "a_response_whose_process_lived_is_replayed",
    );
}

#[test]
fn a_release_that_is_not_retried_is_caught() {
    assert_caught(
        Sabotage::NoReleaseRetry,
        "a_request_that_never_ran_is_not_refused",
    );
}

#[test]
fn a_lease_that_is_not_renewed_is_caught() {
    assert_caught(
        Sabotage::NoRenewal,
        "a_rerun_needs_trouble_and_the_same_request",
    );
}
