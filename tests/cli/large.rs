//! A store that takes long to walk.

use std::{collections::HashSet, time::Duration};

use sqlx::{AssertSqlSafe, Connection, SqliteConnection};
use test_servers::{Postgres, Proxy};
use tower_idempotency::{
    PostgresStore,
    store::{Caller, ScopedKey},
};

use crate::{
    fixture::{Fixture, Run, tool},
    shop::Shop,
};

fn key(namespace: &str, key: &str) -> ScopedKey {
    ScopedKey::new(namespace, Caller::User("alice"), key)
}

async fn fill(app: &Fixture) {
    let names = Vec::from_iter((0..1000).map(|number| number.to_string()));
    futures_util::future::join_all(names.iter().map(|name| app.claim(key("shop", name)))).await;
}

#[tokio::test]
async fn show_tries_the_common_namespaces_first_and_a_change_looks_in_all() {
    let app = Fixture::sqlite().await;
    fill(&app).await;
    // Listed last, and so not in the sample.
    let is_last = |it: &ScopedKey| it.storage_key().as_bytes()[0] == 255;
    let rare = |name| {
        (0..)
            .map(|n| key(&format!("rare{n}"), name))
            .find(is_last)
            .unwrap()
    };
    app.abandon(rare("7")).await;
    app.abandon(rare("alone")).await;

    let common = app.run("show --key 7 --user alice");
    assert!(
        common
            .stderr
            .contains(r#"only in the common namespaces, {"", "shop"}"#),
        "{common:?}"
    );
    assert!(common.success().contains("NAMESPACE  shop"));
    assert!(
        app.run("show --key alone --user alice")
            .success()
            .contains("NAMESPACE  rare")
    );
    app.run("resolve --key 7 --user alice --status 200")
        .fails_with("2 records have this key");

    app.claim(key("", "7")).await;
    app.run("show --key 7 --user alice")
        .fails_with("2 records have this key");
}

#[tokio::test]
async fn a_long_listing_streams_each_record_once_and_waiting_ones_need_no_walk() {
    const COPIES: usize = 5_500;
    let app = Fixture::sqlite().await;
    app.post("alice", "paid", b"").await;
    let mut database = SqliteConnection::connect(&app.url).await.unwrap();
    let copy = format!(
        "CREATE TEMP TABLE copies AS WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT {COPIES})
             SELECT record.* FROM idempotency_records AS record, n;
         UPDATE copies SET storage_key = randomblob(32), head = x'03';
         INSERT INTO idempotency_records SELECT * FROM copies"
    );
    sqlx::raw_sql(AssertSqlSafe(copy))
        .execute(&mut database)
        .await
        .unwrap();
    Shop::new(&app).checkout("cart", 502).await;

    let listed = app.run("list --json");
    assert!(listed.stderr.contains("sorted only in batches"));
    let listed = listed.json();
    let ids = listed
        .as_array()
        .unwrap()
        .iter()
        .map(|row| row["id"].as_str());
    assert_eq!(
        (ids.len(), HashSet::<_>::from_iter(ids).len()),
        (COPIES + 2, COPIES + 2)
    );
    let table = app.run("list --limit 5400").success();
    assert_eq!(
        (table.lines().count(), table.matches("STATE").count()),
        (5401, 1)
    );

    // A walk would meet the copies, which are damaged, and warn of them.
    let waiting = app.run("list --state suspended,held");
    assert!(!waiting.stderr.contains("unreadable"), "{waiting:?}");
    assert_eq!(waiting.success().lines().count(), 2);
}

#[tokio::test]
async fn a_long_walk_shows_its_progress_apart_from_its_result() {
    let postgres = Postgres::start_with_quick_logins();
    let app = Fixture::new(
        postgres.url(),
        PostgresStore::connect(postgres.url()).await.unwrap(),
    );
    fill(&app).await;
    let proxy = Proxy::start(postgres.port());
    proxy.delay_requests(Duration::from_millis(150));

    let run = Run::of(tool(&proxy.reroute(&app.url), "list --json"));

    assert!(run.stderr.contains("this walks the whole store"), "{run:?}");
    assert!(run.stderr.contains("% walked"), "{run:?}");
    assert_eq!(run.json().as_array().unwrap().len(), 1000);
}
