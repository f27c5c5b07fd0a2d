//! Histories in which records expire, the store is overloaded, or handlers use transactions or steps.

use crate::{
    flawed::Flaw,
    plan::Variant,
    sabotage::Sabotage,
    survey::{self, assert_caught},
};

#[track_caller]
fn assert_holds(variant: Variant, situations: &[&str]) {
    survey::assert_holds(variant, situations, 200);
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

#[cfg(all(feature = "postgres", feature = "testkit"))]
mod checkout {
    use super::*;
    use crate::world::play_variant;

    #[test]
    fn a_checkout_takes_effect_once_and_finishes() {
        let situations = [
            "charge repeated under its key",
            "crash during a run",
            "hang-up after the handler started",
            "key suspended",
            "resumed after the charge",
            "resumed after the order",
            "resumed after the receipt",
            "resumed before the order",
            "resumed inside the receipt",
            "run paused past its lease",
            "step refused",
            "step's transaction lost its key",
            "success claimed after a step error",
        ];
        assert_holds(Variant::Checkout, &situations);
    }

    #[test]
    fn a_seed_always_gives_the_same_checkouts() {
        for seed in 0..25 {
            let play = || play_variant(Variant::Checkout, seed, Sabotage::None, true);
            assert_eq!(play().0.trace, play().0.trace, "seed {seed}");
        }
    }

    #[test]
    fn the_store_used_for_sabotage_keeps_steps_without_it() {
        for seed in 0..60 {
            let sabotage = Sabotage::Store(Flaw::None);
            let (_, broken) = play_variant(Variant::Checkout, seed, sabotage, false);
            assert!(broken.is_empty(), "seed {seed}: {broken:?}");
        }
    }

    #[test]
    fn a_step_recorded_without_a_check_of_its_owner_or_value_is_caught() {
        let sabotage = Sabotage::Store(Flaw::StepIsUnchecked);
        assert_caught(Variant::Checkout, sabotage, "at_most_one_receipt");
    }

    #[test]
    fn a_takeover_that_leaves_steps_out_is_caught() {
        let sabotage = Sabotage::Store(Flaw::TakeoverLeavesOutSteps);
        assert_caught(Variant::Checkout, sabotage, "no_recorded_step_starts_again");
    }

    #[test]
    fn a_release_that_drops_steps_is_caught() {
        let sabotage = Sabotage::Store(Flaw::ReleaseDropsSteps);
        let invariant = "one_charge_key_with_unchanged_parameters";
        assert_caught(Variant::Checkout, sabotage, invariant);
    }

    #[test]
    fn a_transaction_step_that_commits_without_its_check_is_caught() {
        assert_caught(
            Variant::Checkout,
            Sabotage::NoStepFence,
            "no_duplicate_order",
        );
    }

    #[test]
    fn a_checkout_that_is_replayed_for_another_body_is_caught() {
        let invariant = "every_success_agrees_with_the_effects";
        assert_caught(Variant::Checkout, Sabotage::OneFingerprint, invariant);
    }

    #[test]
    fn a_key_that_never_resumes_is_caught() {
        let sabotage = Sabotage::Store(Flaw::LeaseNeverLapses);
        let invariant = "a_retry_finishes_once_faults_end";
        assert_caught(Variant::Checkout, sabotage, invariant);
    }
}
