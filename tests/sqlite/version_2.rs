//! Resumable records and routes' names as they are stored. Every later version must pass these tests,
//! with `fixtures/v2.db` unchanged.

#[path = "../sql/resumable.rs"]
mod resumable;

use resumable::Checkout;
use tower_idempotency::{
    OnAbandoned, Store,
    store::{StepEntry, StoreErrorKind},
};

use crate::{
    File, execute, select,
    sql::{GOLDEN_STORAGE_KEY, RESPONSE, assert_unreadable, claim},
};

fn fixture() -> File {
    let file = File::new();
    std::fs::write(&file.path, include_bytes!("fixtures/v2.db")).unwrap();
    file
}

fn step(name: &'static str, value: &'static str) -> StepEntry {
    StepEntry::new(name.into(), value.into())
}

#[tokio::test]
async fn data_stored_in_format_2_lists_its_routes_and_steps() {
    let file = fixture();
    Checkout::new(None).assert_lists(file.store().await).await;
}

#[tokio::test]
async fn data_stored_in_format_2_resumes_and_replays() {
    let file = fixture();
    Checkout::new(None).assert_resumes(file.store().await).await;
}

#[tokio::test]
async fn resumable_rows_keep_their_format() {
    let file = File::new();
    let (store, pool) = (file.store().await, file.pool());
    let (first, second) = (claim("key").resumable(), claim("key").resumable());
    let second = second.with_on_abandoned(OnAbandoned::Rerun);
    let (first_owner, second_owner) = (first.owner(), second.owner());
    let row = "SELECT lower(concat_ws(' ', format, hex(storage_key), attempt, hex(owner), \
        hex(settled_owners), hex(scoped_key), response)) FROM idempotency_records";
    let expected = |attempt, owner: &[u8], settled: &[u8]| {
        let field = b"\0\0\0\x02\0\0\0\x02=b\0\0\0\x03one\0\0\0\x02>a\0\0\0\0\
            4:shop4:user6:al\0ice3:key";
        let [owner, settled, field] = [owner, settled, field].map(hex::encode);
        format!("2 {GOLDEN_STORAGE_KEY} {attempt} {owner} {settled} {field}")
    };

    store.claim(&first).await.unwrap();
    store.record_step(&first, step("=b", "one")).await.unwrap();
    store.record_step(&first, step(">a", "")).await.unwrap();
    let owner = first_owner.as_bytes();
    assert_eq!(select(&pool, row).await, expected(1, owner, b""));

    store.suspend(&first).await.unwrap();
    let retired = [&[0; 8], &owner[8..]].concat();
    assert_eq!(select(&pool, row).await, expected(1, &retired, owner));

    store.claim(&second).await.unwrap();
    store.complete(&second, RESPONSE).await.unwrap();
    let completed = expected(2, second_owner.as_bytes(), b"") + " response";
    assert_eq!(select(&pool, row).await, completed);
}

#[tokio::test]
async fn a_routes_name_keeps_its_format() {
    let file = File::new();
    Checkout::new(None).write(file.store().await).await;

    let names = "SELECT group_concat(concat_ws(' ', format, hex(storage_key), hex(settled_owners)) \
        ORDER BY settled_owners) FROM idempotency_records WHERE attempt IS NULL";
    let released = fixture();
    assert_eq!(
        select(&file.pool(), names).await,
        select(&released.pool(), names).await
    );
}

#[tokio::test]
async fn a_row_whose_steps_are_cut_short_is_unreadable() {
    let file = File::new();
    let (store, pool) = (file.store().await, file.pool());
    let steps_length = b"\0\0\0\x01\0\0\0\x02=b\0\0\0\x03one".len();
    for length in 0..steps_length {
        let owner = claim("key").resumable();
        store.claim(&owner).await.unwrap();
        store.record_step(&owner, step("=b", "one")).await.unwrap();
        let cut = format!("scoped_key = substr(scoped_key, 1, {length})");
        execute(&pool, &format!("UPDATE idempotency_records SET {cut}")).await;
        assert_unreadable(&store, "key", &cut).await;
    }
}

#[tokio::test]
async fn a_row_whose_count_of_steps_is_too_low_is_unreadable() {
    let file = File::new();
    let (store, pool) = (file.store().await, file.pool());
    let owner = claim("key").resumable();
    store.claim(&owner).await.unwrap();
    store.record_step(&owner, step(">a", "")).await.unwrap();
    store.suspend(&owner).await.unwrap();
    let damage = "UPDATE idempotency_records \
        SET scoped_key = unhex('00000000' || hex(substr(scoped_key, 5)))";
    execute(&pool, damage).await;

    let retry = claim("key")
        .resumable()
        .with_on_abandoned(OnAbandoned::Rerun);
    let error = store.claim(&retry).await.unwrap_err();

    assert_eq!(error.kind(), StoreErrorKind::Unreadable);
}

#[tokio::test]
#[ignore = "writes a fixture to the path in NEW_FIXTURE"]
async fn write_a_resumable_fixture() {
    let file = File::new();
    Checkout::new(None).write(file.store().await).await;
    let copy = sqlx::query("VACUUM INTO ?1").bind(std::env::var("NEW_FIXTURE").unwrap());
    copy.execute(&file.pool()).await.unwrap();
}
