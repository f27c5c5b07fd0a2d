//! Resumable records and routes' names as they are stored. Every later version must pass these tests,
//! with `fixtures/v2.sql` unchanged.

#[path = "../sql/resumable.rs"]
mod resumable;

use std::{fs::File, io::Write, sync::Arc};

use futures_util::FutureExt;
use resumable::Checkout;
use sqlx::AssertSqlSafe;
use tower_idempotency::{OnAbandoned, PostgresStore, Step, Store, store::StepEntry};

use crate::{
    SERVER, select,
    sql::{GOLDEN_STORAGE_KEY, RESPONSE, claim},
    store,
};

async fn fixture() -> PostgresStore {
    let url = SERVER.create_database();
    SERVER.psql(&url, include_str!("fixtures/v2.sql"));
    PostgresStore::connect(url).await.unwrap()
}

fn checkout(store: &PostgresStore) -> Checkout {
    let pool = store.pool().clone();
    Checkout::new(Some(Arc::new(move |step: Step| {
        let pool = pool.clone();
        async move {
            let mut transaction = pool.begin().await?;
            let result = step.result(step.key().to_owned())?;
            let record = sqlx::query(AssertSqlSafe(result.sql())).bind(result.parameter());
            record.execute(&mut *transaction).await?;
            transaction.commit().await?;
            Ok(result)
        }
        .boxed()
    })))
}

#[tokio::test]
async fn data_stored_in_format_2_lists_its_routes_and_steps() {
    let store = fixture().await;
    checkout(&store).assert_lists(store).await;
}

#[tokio::test]
async fn data_stored_in_format_2_resumes_and_replays() {
    let store = fixture().await;
    checkout(&store).assert_resumes(store).await;
}

#[tokio::test]
async fn resumable_rows_keep_their_format() {
    let store = store().await;
    let [first, second] = [claim("key"), claim("key")]
        .map(|claim| claim.resumable().with_on_abandoned(OnAbandoned::Rerun));
    let [owner, next_owner] = [&first, &second].map(|it| hex::encode(it.owner().as_bytes()));
    let rows = async |columns: &str, table: &str| {
        let rows = format!(
            "SELECT coalesce(string_agg(line, ', ' ORDER BY line), '') FROM \
             (SELECT concat_ws(' ', {columns}) AS line FROM idempotency_records{table} \
              WHERE storage_key = '\\x{GOLDEN_STORAGE_KEY}') lines"
        );
        select(store.pool(), &rows).await
    };
    let record = "format, attempt, owner, encode(scoped_key, 'escape'), encode(response, 'escape')";
    let lease = "format, holder, settled_owners";
    let steps =
        "encode(name, 'escape'), value, date_trunc('minute', purge_after - recorded_at + '1s')";
    let field = r"\000\000\000\0004:shop4:user6:al\000ice3:key";
    let recorded = r"=b \x6f6e65 01:00:00, >a \x 01:00:00";

    store.claim(&first).await.unwrap();
    for (name, value) in [("=b", "one"), (">a", "")] {
        let step = StepEntry::new(name.into(), value.into());
        store.record_step(&first, step).await.unwrap();
    }
    assert_eq!(rows(record, "").await, format!(r"2 1 \x{owner} {field}"));
    assert_eq!(rows(lease, "_leases").await, format!(r"2 \x{owner} \x"));
    assert_eq!(rows(steps, "_steps").await, recorded);

    store.suspend(&first).await.unwrap();
    let retired = "0".repeat(16) + &owner[16..];
    assert_eq!(rows(record, "").await, format!(r"2 1 \x{retired} {field}"));
    assert_eq!(
        rows(lease, "_leases").await,
        format!(r"2 \x{retired} \x{owner}")
    );

    store.claim(&second).await.unwrap();
    store.complete(&second, RESPONSE).await.unwrap();
    let completed = format!(r"2 2 \x{next_owner} {field} response");
    assert_eq!(rows(record, "").await, completed);
    assert_eq!(rows(lease, "_leases").await, "");
    assert_eq!(rows(steps, "_steps").await, recorded);
}

#[tokio::test]
async fn a_routes_name_keeps_its_format() {
    let store = store().await;
    checkout(&store).write(store.clone()).await;

    let names = "SELECT string_agg(concat_ws(' ', format, storage_key, holder, settled_owners), \
        ', ' ORDER BY storage_key) FROM idempotency_records_leases WHERE lease_ends_at IS NULL";
    let released = fixture().await;
    assert_eq!(
        select(store.pool(), names).await,
        select(released.pool(), names).await
    );
}

#[tokio::test]
#[ignore = "writes a fixture to the path in NEW_FIXTURE"]
async fn write_a_resumable_fixture() {
    let mut file = File::create_new(std::env::var("NEW_FIXTURE").unwrap()).unwrap();
    let store = store().await;
    checkout(&store).write(store.clone()).await;

    writeln!(file, "{}", PostgresStore::builder().schema().unwrap()).unwrap();
    for table in ["", "_leases", "_steps"].map(|suffix| format!("idempotency_records{suffix}")) {
        let insert = format!("INSERT INTO {table} SELECT (%L::{table}).*;");
        let rows = format!("SELECT string_agg(format('{insert}', t), E'\\n') FROM {table} t");
        writeln!(file, "{}", select(store.pool(), &rows).await).unwrap();
    }
}
