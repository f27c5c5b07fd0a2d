//! Each HTTP scenario on each store, with two application instances that share it.
#![cfg(feature = "axum")]

mod instances;
mod scenarios;
#[allow(dead_code, unused_imports, reason = "shared with the layer's tests")]
#[path = "../layer/support/mod.rs"]
mod support;

/// A module with a test for each scenario. Its tests share `$server`, and each connects twice.
macro_rules! on_store {
    ($store:ident, $server:ident: $kind:ty = $start:expr, $connect:expr) => {
        mod $store {
            use std::sync::{Arc, LazyLock};

            static $server: LazyLock<$kind> = LazyLock::new(|| $start);

            on_store!(@tests $connect;
                retry_replays_and_a_changed_body_is_refused,
                two_users_with_one_key_run_once_each,
                two_hundred_duplicates_start_one_handler,
                hang_up_mid_handler_is_replayed,
                hang_up_mid_stream_is_replayed,
                panic_is_not_run_again,
                decline_stays_and_throttling_releases,
                largest_response_replays,
                oversized_response_is_not_run_again,
                expired_key_is_new,
                two_resumers_finish_what_no_client_retries,
                journal_is_followed_and_overdue_work_is_undone,
                handler_three_times_slower_than_its_lease_runs_once,
                handler_past_max_run_time_leaves_its_outcome_unknown
            );
        }
    };
    (@tests $connect:expr; $($scenario:ident),*) => {$(
        #[tokio::test(flavor = "multi_thread")]
        async fn $scenario() {
            crate::scenarios::$scenario(&[Arc::new($connect), Arc::new($connect)]).await;
        }
    )*};
}

include!("../support/each_store.rs");
