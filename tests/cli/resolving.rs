use std::{
    io::{BufRead, BufReader, Read, Write},
    process::Stdio,
};

use bytes::Bytes;
use http::Response;
use tower_idempotency::{
    IDEMPOTENCY_REPLAYED,
    store::{Caller, ScopedKey},
};

use crate::{
    fixture::{Fixture, Run, alice, tool},
    shop::Shop,
};

const ANSWER: &str = r#"--status 201 -H location:/orders/7 --body {"id":7}"#;

fn assert_is_the_answer(retry: &Response<Bytes>) {
    assert_eq!(retry.status(), 201);
    assert_eq!(retry.headers()[IDEMPOTENCY_REPLAYED], "true");
    assert_eq!(retry.headers()["location"], "/orders/7");
    assert_eq!(retry.headers()["content-type"], "application/json");
    assert_eq!(retry.body(), r#"{"id":7}"#);
}

/// Resolves `key`, and does `meanwhile` once the tool has read the record and waits for the body.
async fn resolve_from_input(app: &Fixture, key: &str, meanwhile: impl AsyncFnOnce()) -> Run {
    let line = format!("resolve --key {key} --status 201 -H location:/orders/7 --body-file -");
    let mut command = tool(&app.url, &line);
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
    let (mut notes, mut stderr) = (BufReader::new(child.stderr.take().unwrap()), String::new());
    notes.read_line(&mut stderr).unwrap();
    assert!(stderr.contains("standard input"), "{stderr}");

    meanwhile().await;
    (child.stdin.take().unwrap().write_all(br#"{"id":7}"#)).unwrap();

    notes.read_to_string(&mut stderr).unwrap();
    let run = child.wait_with_output().unwrap().into();
    Run { stderr, ..run }
}

#[tokio::test]
async fn the_retry_of_an_abandoned_key_replays_the_answer_and_no_handler_starts() {
    Fixture::on_each_store(async |app| {
        let shop = Shop::new(&app);
        shop.abandon_order("lost").await;
        assert_eq!(shop.order("lost").await.status(), 500);

        let line = format!("resolve --key lost --user alice {ANSWER} --json");
        let shown = app.run(&line).json();

        assert_eq!(shown, app.run("show --key lost --json").json());
        assert_eq!(shown["route"], "/orders");
        assert_is_the_answer(&shop.order("lost").await);
        assert_eq!(shop.started.count("handler"), 1);
    })
    .await;
}

#[tokio::test]
async fn the_retry_of_a_suspended_key_replays_the_answer_and_does_not_resume() {
    Fixture::on_each_store(async |app| {
        let shop = Shop::new(&app);
        shop.checkout("cart", 502).await;

        let id = alice("cart").storage_key();
        app.run(&format!("resolve {id} {ANSWER}")).success();

        assert_is_the_answer(&shop.checkout("cart", 200).await);
        assert_eq!(shop.started.count("handler"), 1);
    })
    .await;
}

#[tokio::test]
async fn the_body_may_come_from_standard_input() {
    let app = Fixture::sqlite().await;
    let shop = Shop::new(&app);
    shop.checkout("cart", 502).await;

    (resolve_from_input(&app, "cart", async || {}).await).success();

    assert_is_the_answer(&shop.checkout("cart", 200).await);
}

#[tokio::test]
async fn it_loses_to_an_owner_that_completes_first() {
    Fixture::on_each_store(async |app| {
        let owner = app.abandon(alice("slow")).await;
        let complete = async || owner.answer(202).await;

        let run = resolve_from_input(&app, "slow", complete).await;

        assert_eq!(run.fails_with("nothing was stored").code, Some(1));
        assert_eq!(app.run("show --key slow --json").json()["status"], 202);
    })
    .await;
}

#[tokio::test]
async fn it_loses_to_a_retry_that_resumes_first_and_names_its_result() {
    Fixture::on_each_store(async |app| {
        let shop = Shop::new(&app);
        shop.checkout("cart", 502).await;
        let resume = async || drop(shop.checkout("cart", 402).await);

        let run = resolve_from_input(&app, "cart", resume).await;

        assert_eq!(run.fails_with("is now completed (402)").stdout, "");
        assert_eq!(shop.checkout("cart", 200).await.status(), 402);
    })
    .await;
}

#[tokio::test]
async fn an_owner_that_returns_afterwards_has_lost_the_key() {
    let app = Fixture::sqlite().await;
    let owner = app.abandon(alice("slow")).await;

    app.run(&format!("resolve --key slow {ANSWER}")).success();

    owner.answer(202).await;
    assert_eq!(app.run("show --key slow --json").json()["status"], 201);
}

#[tokio::test]
async fn anything_but_one_abandoned_record_is_refused_as_what_it_is() {
    let app = Fixture::sqlite().await;
    app.claim(alice("busy")).await;
    app.post("alice", "paid", b"").await;
    app.damage_response("damaged").await;
    app.abandon(alice("two")).await;
    app.abandon(ScopedKey::new("", Caller::Global, "two")).await;
    let before = app.run("list --json").json();

    for (record, message) in [
        ("--key busy", "this is running"),
        ("--key paid", "this is completed (201)"),
        ("--key damaged", "this is unreadable"),
        ("--key typo", "no record"),
        ("--key two", "2 records have this key"),
        ("--user alice", "required"),
    ] {
        (app.run(&format!("resolve {record} {ANSWER}"))).fails_with(message);
    }

    assert_eq!(app.run("list --json").json(), before);
}
