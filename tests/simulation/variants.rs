//! Histories in which records expire, the store is overloaded, or handlers use transactions.

use std::collections::BTreeMap;

use crate::{flawed::Flaw, network::Sabotage, plan::Variant, setting, world::play_variant};

#[track_caller]
fn assert_holds(variant: Variant, situations: &[&str]) {
    let count = setting("SIMULATION_HISTORIES").unwrap_or(crate::DEFAULT_HISTORIES);
    // A flood has fifty times the requests of another history.
    let count = if variant == Variant::Overload {
        count.div_ceil(50)
    } else {
        count
    };
    let mut counts = BTreeMap::<_, u64>::new();
    for seed in 0..count {
        let (history, broken) = play_variant(variant, seed, Sabotage::None, false);
        if let Some(broken) = broken.first() {
            let trace = play_variant(variant, seed, Sabotage::None, true).0.trace;
            panic!("{}\n{variant:?}, seed {seed}: {broken:?}", trace.unwrap());
        }
        for situation in history.situations {
            *counts.entry(situation).or_default() += 1;
        }
    }
    for situation in situations {
        let histories = counts.get(situation).copied().unwrap_or(0);
        println!("{variant:?}: {histories} of {count} histories with `{situation}`");
        assert!(
            histories >= count.div_ceil(200),
            "`{situation}` is too rare"
        );
    }
}

#[track_caller]
fn assert_caught(variant: Variant, sabotage: Sabotage, invariant: &str) {
    let breaks = |seed| {
        let (_, broken) = play_variant(variant, seed, sabotage, false);
        broken.iter().any(|broken| broken.invariant == invariant)
    };
    assert!(
        (0..5_000).any(breaks),
        "{sabotage:?} never broke `{invariant}`"
    );
}

#[test]
fn the_promise_holds_while_records_expire() {
    assert_holds(Variant::Expiry, &["run after an expiry", "replay"]);
}

#[test]
fn a_record_that_expires_under_a_renewed_lease_is_caught() {
    let sabotage = Sabotage::Store(Flaw::RenewKeepsExpiry);
    assert_caught(
        Variant::Expiry,
        sabotage,
        "no_second_start_while_the_record_lives",
    );
}

#[test]
fn a_replay_that_extends_the_ttl_is_caught() {
    let sabotage = Sabotage::Store(Flaw::ReplayExtendsTtl);
    assert_caught(Variant::Expiry, sabotage, "no_replay_outlives_its_ttl");
}

#[test]
fn a_record_that_never_expires_is_caught() {
    let sabotage = Sabotage::Store(Flaw::NoExpiry);
    assert_caught(Variant::Expiry, sabotage, "an_expired_key_is_new");
}

#[test]
fn the_promise_holds_under_overload() {
    assert_holds(Variant::Overload, &["503 overloaded", "lease renewed"]);
}

#[test]
fn a_lease_that_starves_under_overload_is_caught() {
    assert_caught(
        Variant::Overload,
        Sabotage::NoRenewal,
        "no_lease_is_lost_to_load",
    );
}

#[cfg(all(feature = "postgres", feature = "testkit"))]
mod transactions {
    use super::*;

    #[test]
    fn writes_commit_exactly_with_their_response() {
        let situations = [
            "commit after a takeover",
            "commit found after its reply was lost",
            "transaction lost its key",
        ];
        assert_holds(Variant::Transactions, &situations);
    }

    #[test]
    fn a_commit_without_an_owner_check_is_caught() {
        let invariant = "a_keys_writes_commit_at_most_once";
        assert_caught(Variant::Transactions, Sabotage::NoCommitFence, invariant);
    }

    #[test]
    fn a_response_stored_outside_its_transaction_is_caught() {
        let invariant = "a_success_means_that_its_writes_committed";
        assert_caught(Variant::Transactions, Sabotage::StageCompletes, invariant);
    }
}
