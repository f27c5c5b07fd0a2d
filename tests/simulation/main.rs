//! Seeded histories of several processes on one store, with the promise checked after each.

mod app;
mod checkout;
mod database;
mod fence;
mod history;
mod invariants;
mod link;
mod network;
#[path = "../support/operation.rs"]
mod operation;
mod operator;
mod plan;
mod sabotage;
mod survey;
mod table;
mod transaction;
mod variants;
mod witness;
mod world;

use plan::{Handler, Twist, Variant};
use sabotage::Sabotage;
use survey::{assert_caught, assert_repeats};

const PLAIN: Variant = Handler::Plain.with(Twist::None);

const SITUATIONS: &[&str] = &[
    "409 request_in_progress",
    "422 key_reused",
    "500 handler_failed",
    "500 outcome_unknown",
    "500 response_not_stored",
    "503 store_unavailable",
    "call arrives late",
    "call arrives twice",
    "call is resent",
    "call never arrives",
    "claim arrives after its release",
    "claim refused by a full store",
    "completion meets its own renewal",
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
    "takeover undone",
    "waiter acquires the key",
    "waiter finds the response",
    "write meets its own copy",
];

#[test]
fn the_promise_holds_in_every_history() {
    survey::assert_holds(PLAIN, SITUATIONS, 100);
}

#[test]
fn a_seed_always_gives_the_same_history() {
    assert_repeats(PLAIN);
}

#[test]
fn a_release_at_any_version_is_caught() {
    let invariant = "no_second_start_under_refuse";
    assert_caught(PLAIN, Sabotage::IgnoresVersion, invariant);
}

#[test]
fn a_completion_at_any_version_is_caught() {
    let invariant = "all_replays_of_a_key_are_identical";
    assert_caught(PLAIN, Sabotage::IgnoresVersion, invariant);
}

#[test]
fn a_version_that_repeats_is_caught() {
    let invariant = "no_second_start_under_refuse";
    assert_caught(PLAIN, Sabotage::ReusesVersions, invariant);
}

#[test]
fn a_takeover_that_was_not_asked_for_is_caught() {
    let invariant = "no_second_start_under_refuse";
    assert_caught(PLAIN, Sabotage::IgnoresAbandonedRows, invariant);
}

#[test]
fn a_takeover_by_another_request_is_caught() {
    let invariant = "a_rerun_needs_trouble_and_the_same_request";
    assert_caught(PLAIN, Sabotage::IgnoresAbandonedRows, invariant);
}

#[test]
fn a_key_shared_between_scopes_is_caught() {
    let invariant = "no_replay_crosses_a_scope_or_a_fingerprint";
    assert_caught(PLAIN, Sabotage::OneScope, invariant);
}

#[test]
fn a_fingerprint_that_misses_the_body_is_caught() {
    let invariant = "no_replay_crosses_a_scope_or_a_fingerprint";
    assert_caught(PLAIN, Sabotage::OneFingerprint, invariant);
}

#[test]
fn a_claim_that_outlives_its_release_is_caught() {
    let invariant = "a_request_that_never_ran_is_not_refused";
    assert_caught(PLAIN, Sabotage::DeletesFreeRows, invariant);
}

#[test]
fn a_completion_that_is_not_retried_is_caught() {
    let invariant = "a_response_whose_process_lived_is_replayed";
    assert_caught(PLAIN, Sabotage::NoCompletionRetry, invariant);
}

#[test]
fn a_release_that_is_not_retried_is_caught() {
    let invariant = "a_claim_that_never_ran_is_released";
    assert_caught(PLAIN, Sabotage::NoReleaseRetry, invariant);
}

#[test]
fn a_lease_that_is_not_renewed_is_caught() {
    let invariant = "a_rerun_needs_trouble_and_the_same_request";
    assert_caught(PLAIN, Sabotage::NoRenewal, invariant);
}
