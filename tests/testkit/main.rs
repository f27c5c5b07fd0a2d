//! The conformance kit passes a correct store and names what is wrong with a broken one.
#![cfg(feature = "testkit")]

mod flawed;
mod forwarding;
mod wrappers;

use std::fmt::Debug;

use flawed::{Flaw, FlawedStore};
use forwarding::{Forwarding, OperatorFlaw};
use tower_idempotency::{
    MemoryStore, Store,
    store::testkit::{
        Violations, check_admin, check_erase, check_resolve, check_store, check_unreadable,
    },
};
use wrappers::{AdminFlaw, Wrapped};

#[track_caller]
fn assert_breaks(verdict: Result<(), Violations>, flaw: impl Debug, rule: &str) {
    let Err(violations) = verdict else {
        panic!("{flaw:?} went unnoticed");
    };
    let named = violations.rules().any(|broken| broken == rule);
    assert!(named, "{flaw:?} did not break `{rule}`: {violations}");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_memory_store_keeps_every_rule_while_it_is_shared() {
    let store = MemoryStore::new();
    assert!(store.keeps_steps());
    let stores = [store.clone(), store.clone()];
    let checks = stores.map(|store| tokio::spawn(check_store(store)));
    check_admin(store.clone()).await.unwrap();
    check_resolve(store.clone()).await.unwrap();
    check_erase(store).await.unwrap();
    for check in checks {
        check.await.unwrap().unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn the_flawed_store_passes_when_it_has_no_flaw() {
    let store = FlawedStore::new(Flaw::None);
    check_store(store.clone()).await.unwrap();
    let damage = async |key| store.damage(key);
    check_unreadable(store.clone(), damage).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_correct_store_passes_however_its_calls_stall() {
    for seed in 0..10 {
        check_store(Wrapped::stalling(seed)).await.unwrap();
        check_admin(Wrapped::stalling(seed)).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_wrapper_that_forwards_steps_passes_however_its_calls_stall() {
    for seed in 0..10 {
        assert!(Forwarding::stalling(seed).keeps_steps());
        check_store(Forwarding::stalling(seed)).await.unwrap();
        check_admin(Forwarding::stalling(seed)).await.unwrap();
        check_resolve(Forwarding::stalling(seed)).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_store_of_the_first_release_fails_only_the_checks_of_resolving_and_erasing() {
    assert!(!Wrapped::default().keeps_steps());
    check_store(Wrapped::default()).await.unwrap();
    check_admin(Wrapped::default()).await.unwrap();
    let report = check_resolve(Wrapped::default()).await.unwrap_err();
    assert!((report.to_string()).contains("does not implement `complete_abandoned`"));
    let report = check_erase(Wrapped::default()).await.unwrap_err();
    assert!((report.to_string()).contains("does not implement `erase`"));
}

#[tokio::test(start_paused = true)]
async fn each_flaw_of_a_store_breaks_its_rule() {
    use Flaw::*;
    #[rustfmt::skip]
    let flaws = [
        (ClaimNotAtomic, "only_one_of_many_racing_claims_acquires"),
        (RenewNotAtomic, "a_takeover_and_a_renewal_never_both_win"),
        (CompleteNotAtomic, "only_one_of_many_racing_completions_is_stored"),
        (ReleaseNotAtomic, "racing_releases_all_settle_their_owners"),
        (RenewIgnoresOwner, "only_the_owner_can_renew"),
        (CompleteIgnoresOwner, "only_the_owner_can_complete"),
        (ReleaseIgnoresOwner, "only_the_owner_can_release"),
        (NoExpiry, "an_abandoned_record_expires_one_ttl_after_its_lease"),
        (LeaseNeverLapses, "a_lease_lapses_on_time_and_leaves_the_record"),
        (RecordExpiresWithLease, "an_abandoned_record_expires_one_ttl_after_its_lease"),
        (ReplayExtendsTtl, "a_response_expires_after_one_ttl_however_often_it_is_replayed"),
        (RepeatedCompleteExtendsTtl, "late_operations_do_not_extend_a_response"),
        (TtlCountsFromClaim, "the_ttl_counts_from_the_completion"),
        (RenewKeepsExpiry, "renew_keeps_the_record_past_its_first_expiry"),
        (AlwaysTakesOver, "a_lapsed_lease_is_taken_over_only_on_request"),
        (TakeoverIgnoresFingerprint, "another_request_never_takes_over"),
        (RepeatedClaimIsRefused, "a_repeated_claim_acquires_the_same_attempt"),
        (ReleaseDeletesTakeover, "releasing_a_takeover_restores_the_abandoned_record"),
        (ReleaseForgetsPreviousOwner, "releasing_a_takeover_restores_the_previous_owner"),
        (ReleaseNeedsRecord, "a_release_that_overtakes_its_claim_settles_the_owner"),
        (RemembersOneSettledOwner, "the_latest_settled_owners_are_all_remembered"),
        (CompleteNeedsRecord, "complete_writes_a_record_that_vanished"),
        (ResponseIsText, "a_binary_response_comes_back_unchanged"),
        (ResponseCutAt64Kib, "a_response_of_over_a_mebibyte_comes_back_unchanged"),
        (KeyEndsAtNul, "keys_and_scopes_with_odd_text_are_kept_apart"),
        (IgnoresScope, "keys_and_scopes_with_odd_text_are_kept_apart"),
        (RenewFails, "only_the_owner_can_renew"),
        (RenewHangs, "only_the_owner_can_renew"),
        (RenewPanics, "only_the_owner_can_renew"),
    ];
    for (flaw, rule) in flaws {
        assert_breaks(check_store(FlawedStore::new(flaw)).await, flaw, rule);
    }
}

#[tokio::test(start_paused = true)]
async fn each_flaw_of_an_admin_breaks_its_rule() {
    use AdminFlaw::*;
    #[rustfmt::skip]
    let flaws = [
        (IgnoresFilter, "each_filter_matches_exactly"),
        (IgnoresPageSize, "pages_are_small_and_miss_nothing_while_keys_are_forgotten"),
        (NeverEnds, "pages_are_small_and_miss_nothing_while_keys_are_forgotten"),
        (StopsAfterOnePage, "pages_are_small_and_miss_nothing_while_keys_are_forgotten"),
        (ForgetIgnoresState, "forget_spares_a_record_in_another_state"),
        (ForgetNotAtomic, "forgetting_an_abandoned_key_never_deletes_a_racing_response"),
        (ForgetDoesNothing, "a_forgotten_key_is_new"),
        (ExpiryIsClaimTime, "an_entry_tells_the_first_claim_and_the_expiry"),
    ];
    for (flaw, rule) in flaws {
        assert_breaks(check_admin(Wrapped::flawed(flaw)).await, flaw, rule);
    }
}

#[tokio::test(start_paused = true)]
async fn each_flaw_in_keeping_steps_breaks_its_rule() {
    use Flaw::*;
    #[rustfmt::skip]
    let flaws = [
        (StepIgnoresOwner, "only_the_owner_can_record_a_step"),
        (StepIgnoresSettling, "a_suspended_owner_is_settled"),
        (StepNotAtomic, "racing_steps_of_one_owner_are_all_recorded"),
        (StepNotAtomic, "a_step_racing_a_takeover_is_refused_or_given_to_the_successor"),
        (StepRenewsLease, "a_step_leaves_the_lease_as_it_is"),
        (StepExtendsExpiry, "a_step_does_not_extend_the_record"),
        (RepeatedStepReplaces, "another_value_for_a_recorded_step_is_refused"),
        (StepIsUnchecked, "only_the_owner_can_record_a_step"),
        (ChangedStepIsHeld, "another_value_for_a_recorded_step_is_refused"),
        (RepeatedStepIsAdded, "a_repeated_step_is_held_and_changes_nothing"),
        (OrdinaryRecordTakesSteps, "a_step_needs_a_resumable_record"),
        (StepNameIsText, "steps_with_binary_names_and_values_are_kept_apart"),
        (StepCutAt64Kib, "a_step_of_over_a_mebibyte_comes_back_unchanged"),
        (KeepsOneHundredSteps, "a_record_holds_two_hundred_steps"),
        (TakeoverLeavesOutSteps, "a_takeover_gets_the_steps_of_every_earlier_attempt"),
        (RepeatedClaimLeavesOutSteps, "a_repeated_claim_gets_the_steps_so_far"),
        (OrdinaryClaimResumes, "an_ordinary_claim_never_takes_over_a_resumable_record"),
        (ResumableClaimReruns, "a_resumable_claim_never_takes_over_an_ordinary_record"),
        (NoResumeWindow, "a_record_resumes_only_within_one_ttl_of_its_first_claim"),
        (TakeoverRestartsWindow, "a_record_resumes_only_within_one_ttl_of_its_first_claim"),
        (ReleaseDropsSteps, "releasing_a_record_with_steps_suspends_it"),
        (StepsOutliveRecord, "an_expired_record_leaves_no_steps_to_the_next_request"),
        (SuspendIgnoresOwner, "another_owners_suspend_gives_the_record_and_leaves_it"),
        (SuspendNotAtomic, "a_suspend_racing_a_takeover_leaves_the_successor_its_key"),
        (SuspendKeepsLease, "suspend_lapses_the_lease_and_keeps_the_steps_and_the_attempt"),
        (SuspendKeepsExpiry, "a_suspended_record_expires_one_ttl_after_the_suspension"),
        (SuspendDoesNotSettle, "a_suspended_owner_is_settled"),
        (SuspendHidesRecord, "another_owners_suspend_gives_the_record_and_leaves_it"),
        (RepeatedSuspendExtendsTtl, "a_repeated_suspend_does_not_extend_the_record"),
    ];
    for (flaw, rule) in flaws {
        assert_breaks(check_store(FlawedStore::new(flaw)).await, flaw, rule);
    }
}

#[tokio::test(start_paused = true)]
async fn each_flaw_in_showing_or_forgetting_steps_breaks_its_rule() {
    use OperatorFlaw::*;
    #[rustfmt::skip]
    let flaws = [
        (GetLeavesOutSteps, "get_and_list_show_the_steps_in_each_state"),
        (ListLeavesOutSteps, "get_and_list_show_the_steps_in_each_state"),
        (EveryEntryIsResumable, "an_entry_has_steps_only_if_its_claim_was_resumable"),
        (ForgetKeepsSteps, "a_forgotten_key_starts_again_with_no_steps"),
    ];
    for (flaw, rule) in flaws {
        assert_breaks(check_admin(Forwarding::flawed(flaw)).await, flaw, rule);
    }
}

#[tokio::test(start_paused = true)]
async fn each_flaw_in_resolving_breaks_its_rule() {
    use OperatorFlaw::*;
    #[rustfmt::skip]
    let flaws = [
        (ResolveDoesNothing, "resolving_completes_an_abandoned_record"),
        (ResolveIgnoresState, "resolving_spares_a_record_that_is_no_longer_abandoned"),
        (ResolveIgnoresFingerprint, "resolving_spares_another_request"),
        (ResolveIgnoresAttempt, "resolving_spares_a_later_attempt"),
        (ResolveIgnoresClaimTime, "resolving_spares_a_later_claim"),
        (ResolveIgnoresSteps, "resolving_spares_a_record_that_has_gained_a_step"),
        (ResolveCreatesRecord, "resolving_never_creates_a_record"),
        (ResolveLeavesOwner, "resolving_takes_the_key_from_its_owner"),
        (ResolveNotAtomic, "a_resolution_and_a_completion_have_exactly_one_winner"),
        (ResolveDropsSteps, "resolving_keeps_the_steps"),
        (ResolveHasItsOwnTtl, "a_resolved_record_expires_one_ttl_after_the_resolution"),
    ];
    for (flaw, rule) in flaws {
        assert_breaks(check_resolve(Forwarding::flawed(flaw)).await, flaw, rule);
    }
}

#[tokio::test(start_paused = true)]
async fn a_store_that_writes_over_an_unreadable_record_fails() {
    let flaw = Flaw::UnreadableIsAbsent;
    let store = FlawedStore::new(flaw);
    let verdict = check_unreadable(store.clone(), async |key| store.damage(key)).await;
    let rule = "an_unreadable_record_is_reported_and_left_alone";
    assert_breaks(verdict, flaw, rule);
}

#[tokio::test(start_paused = true)]
async fn a_failure_shows_the_rule_the_calls_and_the_expected_answer() {
    let store = FlawedStore::new(Flaw::RenewIgnoresOwner);
    let report = format!("{:?}", check_store(store).await.unwrap_err());
    let (_, rest) = report
        .split_once("rule `only_the_owner_can_renew`\n")
        .unwrap();
    let lines: Vec<_> = rest.lines().map(str::trim).collect();
    assert!(lines[0].starts_with("claim(") && lines[0].ends_with("-> Acquired { attempt: 1 }"));
    assert!(lines[1].starts_with("renew(") && lines[1].ends_with("-> Held"));
    assert_eq!(lines[2], "expected Lost, but got Held");
}
