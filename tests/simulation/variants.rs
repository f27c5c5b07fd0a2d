//! Histories with a twist, or whose handlers use transactions or steps.

use crate::{
    plan::{Handler, Twist, Variant},
    sabotage::Sabotage,
    survey::{self, assert_caught, assert_repeats},
};

#[track_caller]
fn assert_holds(variant: Variant, situations: &[&str]) {
    survey::assert_holds(variant, situations, 200);
}

mod plain {
    use super::*;

    const EXPIRY: Variant = Handler::Plain.with(Twist::Expiry);
    const OVERLOAD: Variant = Handler::Plain.with(Twist::Overload);
    const FAILOVER: Variant = Handler::Plain.with(Twist::Failover);
    const OPERATORS: Variant = Handler::Plain.with(Twist::Operators);

    #[test]
    fn the_promise_holds_while_records_expire() {
        assert_holds(EXPIRY, &["run after an expiry", "replay"]);
    }

    #[test]
    fn a_record_that_expires_under_a_renewed_lease_is_caught() {
        let invariant = "no_second_start_while_the_record_lives";
        assert_caught(EXPIRY, Sabotage::RenewalKeepsExpiry, invariant);
    }

    #[test]
    fn a_replay_that_extends_the_ttl_is_caught() {
        let invariant = "no_replay_outlives_its_ttl";
        assert_caught(EXPIRY, Sabotage::ConflictExtendsExpiry, invariant);
    }

    #[test]
    fn a_record_that_never_expires_is_caught() {
        let invariant = "an_expired_key_is_new";
        assert_caught(EXPIRY, Sabotage::NoExpiry, invariant);
    }

    #[test]
    fn the_promise_holds_under_overload() {
        assert_holds(OVERLOAD, &["503 overloaded", "lease renewed"]);
    }

    #[test]
    fn a_lease_that_starves_under_overload_is_caught() {
        let invariant = "no_lease_is_lost_to_load";
        assert_caught(OVERLOAD, Sabotage::NoRenewal, invariant);
    }

    #[test]
    fn the_promise_holds_through_failovers() {
        assert_holds(
            FAILOVER,
            &["failover loses a write", "write meets its own copy"],
        );
    }

    #[test]
    fn a_resend_that_skips_the_replica_is_caught() {
        let invariant = "no_second_start_under_refuse";
        assert_caught(FAILOVER, Sabotage::AcknowledgesItsOwnCopy, invariant);
    }

    #[test]
    fn the_promise_holds_beside_operators() {
        assert_holds(OPERATORS, &["key erased", "key forgotten", "key resolved"]);
    }

    #[test]
    fn an_operator_who_overrules_a_live_owner_is_caught() {
        let invariant = "only_an_abandoned_key_is_resolved_or_forgotten";
        assert_caught(OPERATORS, Sabotage::IgnoresVersion, invariant);
    }
}

#[cfg(feature = "postgres")]
mod transactions {
    use super::*;

    const TRANSACTIONS: Variant = Handler::Transaction.with(Twist::None);
    const OPERATORS: Variant = Handler::Transaction.with(Twist::Operators);

    #[test]
    fn writes_commit_exactly_with_their_response() {
        assert_holds(
            TRANSACTIONS,
            &[
                "commit after a takeover",
                "commit found after its reply was lost",
                "transaction lost its key",
                "write waits for a transaction",
            ],
        );
    }

    #[test]
    fn a_commit_without_an_owner_check_is_caught() {
        let invariant = "a_keys_writes_commit_at_most_once";
        assert_caught(TRANSACTIONS, Sabotage::FenceIgnoresHolder, invariant);
    }

    #[test]
    fn a_response_stored_outside_its_transaction_is_caught() {
        let invariant = "a_success_means_that_its_writes_committed";
        assert_caught(TRANSACTIONS, Sabotage::FenceCommitsAtOnce, invariant);
    }

    #[test]
    fn a_write_that_overlooks_a_commit_is_caught() {
        let invariant = "committed_writes_are_replayed";
        assert_caught(TRANSACTIONS, Sabotage::IgnoresEntriesSeen, invariant);
    }

    #[test]
    fn a_write_that_does_not_wait_for_a_commit_is_caught() {
        let invariant = "committed_writes_are_replayed";
        assert_caught(TRANSACTIONS, Sabotage::FenceTakesNoLock, invariant);
    }

    #[test]
    fn writes_commit_at_most_once_beside_operators() {
        assert_holds(
            OPERATORS,
            &[
                "commit defeats a write",
                "key erased",
                "key forgotten",
                "key resolved",
            ],
        );
    }

    #[test]
    fn an_erasure_that_leaves_a_response_is_caught() {
        let invariant = "nothing_outlives_an_erasure";
        assert_caught(OPERATORS, Sabotage::NeverClears, invariant);
    }
}

mod checkout {
    use super::*;

    const CHECKOUT: Variant = Handler::Checkout.with(Twist::None);
    const FAILOVER: Variant = Handler::Checkout.with(Twist::Failover);
    const OPERATORS: Variant = Handler::Checkout.with(Twist::Operators);

    #[test]
    fn a_checkout_takes_effect_once_and_finishes() {
        assert_holds(
            CHECKOUT,
            &[
                "charge repeated under its key",
                "commit defeats a write",
                "crash during a run",
                "hang-up after the handler started",
                "key suspended",
                "resumed after the charge",
                "resumed after the order",
                "resumed after the receipt",
                "resumed before the order",
                "resumed inside the charge",
                "resumed inside the receipt",
                "run paused past its lease",
                "step refused",
                "success claimed after a step error",
                "transaction lost its key",
                "write waits for a transaction",
            ],
        );
    }

    #[test]
    fn a_step_recorded_at_any_version_is_caught() {
        let invariant = "at_most_one_receipt";
        assert_caught(CHECKOUT, Sabotage::IgnoresVersion, invariant);
    }

    #[test]
    fn a_suspension_that_drops_steps_is_caught() {
        let invariant = "no_duplicate_order";
        assert_caught(CHECKOUT, Sabotage::DropsEntries, invariant);
    }

    #[test]
    fn a_transaction_step_that_commits_without_its_check_is_caught() {
        let invariant = "no_duplicate_order";
        assert_caught(CHECKOUT, Sabotage::FenceIgnoresHolder, invariant);
    }

    #[test]
    fn a_takeover_that_overlooks_a_transaction_step_is_caught() {
        let invariant = "no_recorded_step_starts_again";
        assert_caught(CHECKOUT, Sabotage::IgnoresEntriesSeen, invariant);
    }

    #[test]
    fn a_checkout_that_is_replayed_for_another_body_is_caught() {
        let invariant = "every_success_agrees_with_the_effects";
        assert_caught(CHECKOUT, Sabotage::OneFingerprint, invariant);
    }

    #[test]
    fn a_key_that_never_resumes_is_caught() {
        let invariant = "a_retry_finishes_once_faults_end";
        assert_caught(CHECKOUT, Sabotage::LeaseNeverLapses, invariant);
    }

    #[test]
    fn a_checkout_takes_effect_once_through_failovers() {
        assert_holds(FAILOVER, &["failover loses a write"]);
    }

    #[test]
    fn a_checkout_takes_effect_once_beside_operators() {
        assert_holds(
            OPERATORS,
            &[
                "commit defeats a write",
                "key erased",
                "key forgotten",
                "key resolved",
            ],
        );
    }

    #[test]
    fn a_seed_always_gives_the_same_checkouts() {
        assert_repeats(CHECKOUT);
    }

    #[test]
    fn a_seed_always_gives_the_same_failovers() {
        assert_repeats(FAILOVER);
    }
}
