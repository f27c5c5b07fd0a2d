//! A store that takes long to walk.

use std::time::Duration;

use test_servers::{Postgres, Proxy};
use tower_idempotency::{
    PostgresStore,
    store::{Caller, ScopedKey},
};

use crate::fixture::{Fixture, Run, tool};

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
