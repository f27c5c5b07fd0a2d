//! Seeded histories of several processes on one store, with the promise checked after each.
#![cfg_attr(
    not(all(feature = "postgres", feature = "testkit")),
    allow(dead_code, reason = "the transaction's parts need these features")
)]

mod app;
#[expect(dead_code, reason = "only some of the flaws are used here")]
#[path = "../testkit/flawed.rs"]
mod flawed;
mod history;
mod invariants;
mod link;
mod network;
mod plan;
#[cfg(all(feature = "postgres", feature = "testkit"))]
mod transaction;
mod variants;
mod world;

use std::{collections::BTreeMap, env};

use flawed::Flaw;
use invariants::Broken;
use network::Sabotage;
use world::play;

const DEFAULT_HISTORIES: u64 = 300;

/// Each must occur in at least one history in a hundred, or the invariants prove too little.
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

fn setting(name: &str) -> Option<u64> {
    let text = env::var(name).ok()?;
    Some((text.parse()).unwrap_or_else(|_| panic!("{name} must be a number, not `{text}`")))
}

#[test]
fn the_promise_holds_in_every_history() {
    let chosen_seed = setting("SIMULATION_SEED");
    let default_count = chosen_seed.map_or(DEFAULT_HISTORIES, |_| 1);
    let count = setting("SIMULATION_HISTORIES").unwrap_or(default_count);
    let mut counts = BTreeMap::<_, u64>::new();
    let (mut requests, mut runs) = (0, 0);
    for seed in (0..count).map(|index| chosen_seed.unwrap_or(0).wrapping_add(index)) {
        let played = std::panic::catch_unwind(|| play(seed, Sabotage::None, count == 1));
        let (history, broken) = played.unwrap_or_else(|_| panic!("SIMULATION_SEED={seed} panics"));
        if let Some(Broken { invariant, detail }) = broken.first() {
            let trace = play(seed, Sabotage::None, true).0.trace.unwrap();

            panic!("{trace}\nSIMULATION_SEED={seed} breaks `{invariant}`: {detail}");
        }
        print!("{}", history.trace.unwrap_or_default());
        requests += history.requests.len();
        runs += history.runs.len();
        for situation in history.situations {
            *counts.entry(situation).or_default() += 1;
        }
    }
    println!("{count} histories, {requests} requests, {runs} runs. Histories with each situation:");
    for (situation, histories) in &counts {
        println!("{histories:>8}  {situation}");
    }
    if count >= DEFAULT_HISTORIES {
        for situation in SITUATIONS {
            let histories = counts.get(situation).copied().unwrap_or(0);
            assert!(histories >= count / 100, "`{situation}` is too rare");
        }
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
    let breaks = |&seed: &u64| {
        let (_, broken) = play(seed, sabotage, false);
        broken.iter().any(|broken| broken.invariant == invariant)
    };
    let seed = (0..5_000).find(breaks);
    let seed = seed.unwrap_or_else(|| panic!("{sabotage:?} never broke `{invariant}`"));
    println!("{sabotage:?} breaks `{invariant}` at seed {seed}");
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
