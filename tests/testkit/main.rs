//! The conformance kit passes a correct store and names what is wrong with a broken one.
#![cfg(feature = "testkit")]

mod fence;
mod flawed;
mod map;
mod network;
mod wrappers;

use std::{future::ready, time::Duration};

use flawed::{
    Flaw::{self, *},
    FlawedStore,
};
use network::{Remote, Weather};
use tower_idempotency::{
    MemoryStore, Store,
    store::{
        Filter, Scan, StoreAdmin,
        testkit::{self, Violations, check_store},
    },
};

async fn check_fence(store: impl Store, database: FlawedStore) -> Result<(), Violations> {
    testkit::check_fence(store, move || ready(Ok(database.begin()))).await
}

#[track_caller]
fn assert_breaks(verdict: Result<(), Violations>, flaw: Flaw, rule: &str) {
    let Err(violations) = verdict else {
        panic!("{flaw:?} went unnoticed");
    };
    let named = violations.rules().any(|broken| broken == rule);
    assert!(named, "{flaw:?} did not break `{rule}`: {violations}");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_memory_store_passes_while_it_is_shared() {
    let store = MemoryStore::new();
    for check in [store.clone(), store].map(|store| tokio::spawn(check_store(store))) {
        check.await.unwrap().unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn the_manuals_store_passes() {
    check_store(map::MapStore::default()).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn the_kit_leaves_nothing_behind() {
    let store = FlawedStore::new(None);
    check_store(store.clone()).await.unwrap();
    check_fence(store.clone(), store.clone()).await.unwrap();
    let page = store.list(&Filter::new(), None).await.unwrap();
    assert!(page.entries.is_empty() && page.unreadable.is_empty());
    tokio::time::sleep(Duration::from_secs(1)).await;
    assert!(
        store
            .scan(Scan::All, None, 1)
            .await
            .unwrap()
            .rows
            .is_empty()
    );
}

#[tokio::test(start_paused = true)]
async fn a_store_with_small_rows_gets_none_that_is_larger() {
    check_store(FlawedStore::new(SmallRows)).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn a_correct_store_passes_however_its_calls_stall_or_get_lost() {
    for weather in [Weather::Stalls, Weather::Losses] {
        for seed in 0..10 {
            let store = FlawedStore::new(None);
            let remote = || Remote::new(store.clone(), weather, seed);
            check_store(remote()).await.unwrap();
            check_fence(remote(), store.clone()).await.unwrap();
        }
    }
}

#[tokio::test(start_paused = true)]
async fn each_flaw_of_a_store_breaks_its_rule() {
    #[rustfmt::skip]
    let flaws = [
        (InsertOverwrites, "a_write_at_another_version_is_answered_with_the_row"),
        (IgnoresVersion, "a_write_at_another_version_is_answered_with_the_row"),
        (ConflictHidesRow, "a_write_at_another_version_is_answered_with_the_row"),
        (UpdateInserts, "a_write_that_expects_a_row_never_makes_one"),
        (VersionIsFloat, "every_bit_of_a_version_counts"),
        (KeyEndsAtNul, "every_bit_of_a_key_counts"),
        (NeverSaysYes, "a_write_that_is_made_is_acknowledged"),
        (RepeatSaysYes, "a_late_or_repeated_write_is_a_conflict"),
        (RepeatSaysYes, "racing_copies_of_a_write_land_once"),
        (FreeDeletes, "a_late_or_repeated_write_is_a_conflict"),
        (InsertNotAtomic, "one_of_many_writes_of_an_absent_key_wins"),
        (InsertNotAtomic, "one_of_many_writes_of_an_expired_key_wins"),
        (UpdateNotAtomic, "one_of_many_writes_at_a_version_wins"),
        (ReadNotAtomic, "a_read_sees_a_head_with_its_own_entries"),
        (EntriesAreSorted, "entries_stay_in_order_through_every_other_write"),
        (CompletionDropsEntries, "entries_stay_in_order_through_every_other_write"),
        (ClearsAfterAppending, "clearing_removes_the_entries_before_any_are_appended"),
        (KeepsOneHundredEntries, "a_row_holds_two_hundred_entries"),
        (HeadIsText, "empty_and_binary_bytes_come_back_unchanged"),
        (EntryCutAt64Kib, "large_heads_and_entries_come_back_unchanged"),
        (ConflictCutsHead, "large_heads_and_entries_come_back_unchanged"),
        (NoExpiry, "a_row_expires_on_time_however_often_it_is_used"),
        (ExpiresEarly, "a_row_expires_on_time_however_often_it_is_used"),
        (EntriesKeepFirstExpiry, "a_later_expiry_keeps_the_row_and_its_entries"),
        (EntriesOutliveRow, "an_expired_row_is_absent_and_leaves_nothing_to_the_next"),
        (ExpiresWithLease, "a_lease_of_zero_has_ended_and_leaves_the_row"),
        (ConflictExtendsExpiry, "a_conflict_gives_the_times_or_none_and_changes_none"),
        (KeepDropsLease, "each_write_sets_or_keeps_the_times"),
        (NoneKeepsLease, "each_write_sets_or_keeps_the_times"),
        (EveryWriteBegins, "each_write_sets_or_keeps_the_times"),
        (OnlyInsertBegins, "each_write_sets_or_keeps_the_times"),
        (MillisecondsHave32Bits, "two_hundred_years_do_not_overflow"),
        (ScanGivesExpired, "a_scan_gives_no_expired_row"),
        (ScanHasNoTimes, "a_scan_gives_each_row_with_its_times_and_a_preview"),
        (ScanCutsTooMuch, "a_scan_gives_each_row_with_its_times_and_a_preview"),
        (ScanIgnoresLimit, "pages_are_small_and_miss_nothing_while_rows_go"),
        (ScanStopsAfterOnePage, "pages_are_small_and_miss_nothing_while_rows_go"),
        (ScanNeverEnds, "pages_are_small_and_miss_nothing_while_rows_go"),
        (CursorIsOffset, "pages_are_small_and_miss_nothing_while_rows_go"),
        (LeasedMeansLive, "a_scan_finds_every_row_that_is_leased_queued_or_due"),
        (QueuedNeedsLease, "a_scan_finds_every_row_that_is_leased_queued_or_due"),
        (QueueIsSetOnce, "a_scan_finds_every_row_that_is_leased_queued_or_due"),
        (ParkedCallHoldsConnection, "a_parked_call_holds_up_no_other"),
        (DroppedCallLeaksConnection, "a_dropped_call_holds_up_no_other"),
        (RenewFails, "a_write_at_the_expected_version_is_made"),
        (RenewHangs, "a_write_at_the_expected_version_is_made"),
        (RenewPanics, "a_write_at_the_expected_version_is_made"),
    ];
    for (flaw, rule) in flaws {
        assert_breaks(check_store(FlawedStore::new(flaw)).await, flaw, rule);
    }
}

#[tokio::test(start_paused = true)]
async fn each_flaw_of_a_fence_breaks_its_rule() {
    #[rustfmt::skip]
    let flaws = [
        (FenceChangesVersion, "a_commit_adds_the_entry_and_keeps_the_version"),
        (CommittedSeesUncommitted, "an_entry_is_seen_only_once_it_has_committed"),
        (FenceIgnoresHolder, "the_fence_admits_only_the_holder"),
        (FenceGoesBySnapshotsExpiry, "renewals_and_appends_neither_wait_nor_fail_the_transaction"),
        (FenceAdmitsIdTwice, "the_fence_admits_an_id_once"),
        (IdOutlivesEntry, "an_id_goes_with_its_entry"),
        (IgnoresEntriesSeen, "a_write_that_missed_an_entry_is_a_conflict"),
        (IgnoresLeastEntries, "a_write_that_relies_on_an_entry_needs_it"),
        (CountsBeforeWaiting, "a_write_that_counts_entries_or_changes_the_holder_waits"),
        (CountingDoesNotWait, "a_write_that_counts_entries_or_changes_the_holder_waits"),
        (OtherKeysWait, "a_write_that_counts_entries_or_changes_the_holder_waits"),
        (NewHolderDoesNotWait, "a_write_that_counts_entries_or_changes_the_holder_waits"),
        (EveryWriteWaits, "renewals_and_appends_neither_wait_nor_fail_the_transaction"),
        (RenewalFailsTransaction, "renewals_and_appends_neither_wait_nor_fail_the_transaction"),
        (FenceReadsSnapshot, "the_fence_admits_only_the_holder"),
    ];
    for (flaw, rule) in flaws {
        let store = FlawedStore::new(flaw);
        assert_breaks(check_fence(store.clone(), store).await, flaw, rule);
    }
}

#[tokio::test(start_paused = true)]
async fn a_store_with_no_fence_fails_the_check_of_its_fence() {
    let verdict = check_fence(MemoryStore::new(), FlawedStore::new(None)).await;
    assert!(verdict.unwrap_err().to_string().contains("has no fence"));
}

#[tokio::test(start_paused = true)]
async fn a_failure_shows_the_rule_the_calls_and_what_was_expected() {
    let verdict = check_store(FlawedStore::new(InsertOverwrites)).await;
    let report = format!("{:?}", verdict.unwrap_err());
    let rule = "rule `a_write_at_another_version_is_answered_with_the_row`\n";
    let lines: Vec<_> = report
        .split_once(rule)
        .unwrap()
        .1
        .lines()
        .map(str::trim)
        .collect();
    for call in &lines[..2] {
        assert!(call.starts_with("write(absent, Start ") && call.ends_with("-> Yes"));
    }
    assert_eq!(lines[2], "the write should meet a conflict");
}
