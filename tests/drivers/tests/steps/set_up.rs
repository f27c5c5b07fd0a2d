use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use test_servers::Proxy;
use tower_idempotency::{
    IdempotencyLayer, Isolation, PostgresStore, Scope, StepError, Store,
    store::{Forget, StoreAdmin},
};

use crate::shop::{SERVER, Shop, commit, send};

fn grant_in_the_manual() -> &'static str {
    let manual = include_str!("../../../../docs/transactions.md");
    let (_, grant) = manual.split_once("```sql").unwrap();
    grant.split_once("```").unwrap().0
}

fn resumable(store: impl Store) -> IdempotencyLayer {
    IdempotencyLayer::new(store, Scope::global()).resumable()
}

#[tokio::test]
async fn the_manuals_grant_serves_another_role_with_another_search_path() {
    let shop = Shop::open().await;
    shop.execute("CREATE ROLE tenant; CREATE SCHEMA own; REVOKE ALL ON SCHEMA public FROM PUBLIC")
        .await;
    shop.execute(grant_in_the_manual()).await;
    let test = async |shop: &Shop| {
        let attempt = shop.attempt().await;
        let order = attempt.steps.transaction("order", async |step| {
            let mut session = shop.write("first").await?;
            session
                .execute("SET LOCAL ROLE tenant; SET LOCAL search_path = own")
                .await?;
            commit(session, &step, "first").await
        });
        assert_eq!(
            (order.await.unwrap(), attempt.end(201).await),
            ("first".into(), 201)
        );
        for secret in [
            "head FROM idempotency_records",
            "value FROM idempotency_records_entries",
            "response FROM idempotency_records",
            "value FROM idempotency_records_steps",
        ] {
            let read = format!("SET LOCAL ROLE tenant; SELECT {secret}");
            assert!(shop.write("").await.unwrap().execute(&read).await.is_err());
        }
    };
    shop.in_every_way(test).await;
}

#[tokio::test]
async fn steps_go_beside_the_records_whatever_their_schema_is_called() {
    let shop = Shop::open().await;
    let schema = r#""Odd. ""name""""#;
    shop.execute(&format!("CREATE SCHEMA {schema}; CREATE SCHEMA first"))
        .await;
    let database = shop.url.rsplit('/').next().unwrap();
    shop.execute(&format!(
        "ALTER DATABASE {database} SET search_path = first, {schema}, public"
    ))
    .await;
    let first_version = &PostgresStore::builder().table("keys").migrations().unwrap()[0];
    shop.execute(&format!(
        "SET LOCAL search_path = {schema}; {first_version}"
    ))
    .await;
    let store = PostgresStore::builder().table("keys").connect(&shop.url);
    let store = Arc::new(store.await.unwrap());
    shop.order(&send(resumable(store)).await.unwrap(), "first")
        .await;
    assert_eq!(
        shop.select(&format!("SELECT count(*) FROM {schema}.keys_entries"))
            .await,
        "1"
    );
}

#[tokio::test]
async fn steps_and_the_request_transaction_are_refused_together() {
    let layer = IdempotencyLayer::new(Shop::open().await.store, Scope::global());
    let orders: [fn(IdempotencyLayer) -> IdempotencyLayer; 2] = [
        |layer| layer.resumable().transaction(Isolation::ReadCommitted),
        |layer| layer.transaction(Isolation::ReadCommitted).resumable(),
    ];
    for both in orders {
        let panic = std::panic::catch_unwind(AssertUnwindSafe(|| both(layer.clone()))).unwrap_err();
        assert!(
            panic
                .downcast_ref::<&str>()
                .unwrap()
                .contains("Steps::transaction")
        );
    }
}

#[tokio::test]
async fn a_run_step_and_a_once_step_take_two_round_trips_each() {
    let (shop, proxy) = (Shop::open().await, Proxy::start(SERVER.port()));
    let builder = PostgresStore::builder()
        .max_connections(1)
        .purge_interval(Duration::from_hours(1));
    let store = builder.connect(proxy.reroute(&shop.url)).await.unwrap();
    let attempt = send(resumable(store).lock_timeout(Duration::from_hours(1)))
        .await
        .unwrap();
    let work = async |_| Ok::<_, StepError>(());
    // By then the statement is prepared, and the first purge has had its turns.
    for name in ["a", "b", "c", "d"] {
        attempt.steps.run(name, work).await.unwrap();
    }
    let before = proxy.round_trips();
    attempt.steps.run("run", work).await.unwrap();
    assert_eq!(proxy.round_trips() - before, 2);
    attempt
        .steps
        .once("once", work)
        .await
        .unwrap()
        .known()
        .unwrap();
    assert_eq!(proxy.round_trips() - before, 4);
}

#[tokio::test]
async fn forgetting_a_key_deletes_its_steps() {
    let shop = Shop::open().await;
    let attempt = shop.attempt().await;
    shop.order(&attempt, "first").await;
    attempt.end(201).await;
    let entry = shop.record().await;
    assert_eq!(entry.steps.unwrap().len(), 1);
    assert!(
        shop.store
            .forget(&entry.key.storage_key(), Forget::Always)
            .await
            .unwrap()
    );
    assert_eq!(shop.entries().await, "0");
}

#[tokio::test]
async fn steps_are_purged_only_with_their_record() {
    let shop = Shop::open().await;
    let builder = PostgresStore::builder().purge_interval(Duration::from_millis(10));
    let layer = resumable(builder.connect(&shop.url).await.unwrap());
    let attempt = send(layer.lock_timeout(Duration::from_hours(1)))
        .await
        .unwrap();
    shop.order(&attempt, "first").await;
    shop.execute(
        "INSERT INTO idempotency_records (storage_key, format, claimed_at, expires_at) \
         VALUES ('expired', 3, now(), now())",
    )
    .await;
    shop.until("SELECT count(*) = 1 FROM idempotency_records")
        .await;
    assert_eq!(shop.entries().await, "1");
    shop.execute("UPDATE idempotency_records SET expires_at = now()")
        .await;
    shop.until("SELECT count(*) = 0 FROM idempotency_records_entries")
        .await;
}
