//! The data of every release opens whole. `fixtures/README.md` says how it was written.
#![cfg(feature = "axum")]

mod cases;
mod fixture;
mod handler;
mod notes;
mod operators;
mod retries;
mod shop;
mod sites;
mod writer;

/// The format that this checkout writes.
const FORMAT: u8 = 3;

/// A module for the store, and in it one for each format with a test for each check. Every test
/// loads its own copy of the fixture.
macro_rules! on_store {
    ($store:ident: $site:ty, $file:literal, $formats:tt, $more:tt) => {
        mod $store {
            #[test]
            #[ignore = "adds a fixture, once for each format"]
            fn write_fixture() {
                let file = crate::fixture::path(crate::FORMAT, $file);
                crate::writer::write(&<$site>::new(), crate::FORMAT, &file);
            }

            on_store!(@formats $site, $file, $formats, $more);
        }
    };
    (@formats $site:ty, $file:literal, [$($module:ident = $format:literal),*], $more:tt) => {$(
        mod $module {
            on_store!(@tests $site, $file, $format, $more);
            on_store!(@tests $site, $file, $format, [
                retries::each_retry_replays_resumes_runs_or_is_refused,
                retries::rerun_takes_over_only_what_is_abandoned,
                retries::takeover_that_fails_leaves_the_record_as_it_was,
                retries::steps_and_rerun_do_not_take_over_from_each_other,
                retries::changed_request_is_told_which_part_differs,
                retries::without_a_keyring_only_encrypted_records_are_refused,
                operators::listing_is_what_the_writer_listed,
                operators::each_record_is_what_the_writer_saw,
                operators::only_what_is_abandoned_can_be_resolved,
                operators::erasing_needs_no_keyring_and_leaves_no_result,
                operators::forgotten_key_starts_from_nothing
            ]);
        }
    )*};
    (@tests $site:ty, $file:literal, $format:literal, [$($module:ident::$check:ident),*]) => {$(
        #[tokio::test]
        async fn $check() {
            let fixture = crate::fixture::Fixture::load(<$site>::new(), $format, $file).await;
            crate::$module::$check(fixture).await;
        }
    )*};
}

on_store!(map: crate::sites::map::Map, "map.txt", [v2 = 2, v3 = 3], []);

#[cfg(feature = "redis")]
on_store!(redis: crate::sites::redis::Server, "redis.txt", [v1 = 1, v2 = 2, v3 = 3], []);

#[cfg(feature = "postgres")]
on_store!(
    postgres: crate::sites::postgres::Database, "postgres.sql", [v1 = 1, v2 = 2, v3 = 3],
    [operators::purge_deletes_what_has_expired_and_nothing_else]
);

#[cfg(feature = "sqlite")]
on_store!(
    sqlite: crate::sites::sqlite::File, "sqlite.db", [v1 = 1, v2 = 2, v3 = 3],
    [operators::purge_deletes_what_has_expired_and_nothing_else]
);
