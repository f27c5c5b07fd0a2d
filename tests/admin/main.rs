//! `StoreAdmin` on each store, with records that real jobs and requests have made.

mod changing;
mod erasing;
mod forgetting;
mod key;
mod listing;
mod overtaken;
mod owner;
mod resolving;

/// A module with each test. They share `$server`, each in a namespace of its own.
macro_rules! on_store {
    ($store:ident, $server:ident: $kind:ty = $start:expr, $connect:expr) => {
        mod $store {
            static $server: std::sync::LazyLock<$kind> = std::sync::LazyLock::new(|| $start);

            on_store!(@tests $connect;
                listing::get_and_list_show_the_record_and_its_steps_in_each_state,
                listing::an_entry_tells_the_first_claim_and_the_expiry,
                listing::a_new_released_or_expired_key_has_no_entry,
                listing::a_response_over_an_expired_record_has_none_of_its_steps,
                listing::each_filter_matches_exactly,
                listing::odd_text_is_kept_apart_and_listed_unchanged,
                listing::pages_are_small_and_miss_nothing_while_keys_are_forgotten,
                changing::holding_takes_the_key_from_a_running_owner_until_it_is_resumed,
                changing::no_late_write_of_an_owner_follows_a_hold,
                changing::a_change_spares_a_record_that_is_not_as_it_was_seen,
                changing::each_change_is_only_for_records_that_it_suits,
                changing::a_step_gets_the_operators_result_or_runs_again,
                changing::giving_up_undoes_and_then_only_undo_and_added_steps_change,
                changing::reasons_outlast_completion_and_go_at_erasure,
                changing::waiting_records_are_listed_by_their_kind,
                forgetting::a_forgotten_key_is_new_and_has_no_steps,
                forgetting::forgetting_spares_a_record_in_another_state,
                forgetting::forgetting_by_state_spares_half_done_work,
                forgetting::forgetting_spares_a_record_that_gained_a_step_since_it_was_read,
                forgetting::forgetting_an_abandoned_key_spares_what_comes_meanwhile,
                forgetting::an_unreadable_record_is_left_alone_until_it_is_forgotten,
                resolving::resolving_completes_the_latest_attempt_for_one_ttl,
                resolving::resolving_takes_the_key_from_its_owner_and_keeps_the_steps,
                resolving::an_owners_renewals_leave_a_resolved_record_as_it_is,
                resolving::resolving_completes_a_suspended_record,
                resolving::resolving_spares_a_record_that_is_not_abandoned,
                resolving::resolving_spares_a_record_that_has_changed,
                resolving::only_one_of_many_racing_resolutions_is_stored,
                erasing::erasing_leaves_only_a_used_key_and_its_expiry,
                erasing::erasing_takes_the_key_from_its_owner,
                erasing::erasing_never_makes_a_record,
                erasing::nothing_that_comes_meanwhile_survives_erasing,
                erasing::erasing_all_counts_what_matches_and_spares_the_rest
            );
        }
    };
    (@tests $connect:expr; $($module:ident::$test:ident),*) => {$(
        #[tokio::test(flavor = "multi_thread")]
        async fn $test() {
            crate::$module::$test(crate::key::Key::new(std::sync::Arc::new($connect))).await;
        }
    )*};
}

include!("../support/each_store.rs");
