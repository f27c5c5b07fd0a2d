//! The first release's tables, under a role that cannot add the one for steps.

use std::panic::{AssertUnwindSafe, catch_unwind};

use test_servers::Postgres;

use super::{
    POSTGRES,
    instance::Answer,
    resolve,
    versions::{
        ORDER, Options,
        Version::{New, Old},
        new,
    },
};

/// The URL, as the new `role`, of a database in which the old code has completed the key `old`.
async fn old_database_as(role: &str) -> String {
    let url = POSTGRES.create_database();
    let old = Old.start(&url, Options::Default).await;
    assert_eq!(old.post(ORDER, "old").await, Answer::ran("old"));
    let password = Postgres::PASSWORD;
    let sql = format!(
        "CREATE ROLE {role} LOGIN PASSWORD '{password}'; \
         REVOKE CREATE ON SCHEMA public FROM PUBLIC; \
         GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}"
    );
    POSTGRES.psql(&url, &sql);
    url.replace("//postgres:", &format!("//{role}:"))
}

#[tokio::test]
async fn ordinary_routes_and_the_tool_need_no_migration() {
    let url = &old_database_as("ordinary").await;
    New.crash_in(url, ORDER, "lost").await;
    resolve(url, "lost", "7");

    let new = New.start(url, Options::Default).await;

    assert_eq!(new.post(ORDER, "old").await, Answer::replayed("old"));
    assert_eq!(new.post(ORDER, "lost").await, Answer::replayed("7"));
    assert_eq!(new.post(ORDER, "new").await, Answer::ran("new"));
    assert_eq!(new.post(ORDER, "new").await, Answer::replayed("new"));
    assert_eq!(new.started(), ["handler"]);
    let steps = "SELECT to_regclass('idempotency_records_steps') IS NULL";
    assert_eq!(POSTGRES.psql(url, steps), "t");
}

#[tokio::test]
async fn resumable_panics_and_names_the_missing_table() {
    let (store, _) = new::open(&old_database_as("resuming").await).await;
    let layer = new::layer(store, Options::Default);

    let panic = catch_unwind(AssertUnwindSafe(|| layer.resumable())).unwrap_err();

    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    let message = formatted.or(panic.downcast_ref().copied()).unwrap();
    assert!(message.contains("create the `_steps` table"), "{message}");
}
