//! Routes, downstream keys and steps.

use serde_json::json;
use tower_idempotency::{IdempotencyLayer, job::Jobs};

use crate::{
    fixture::{Fixture, HOUR, alice, rot},
    owner::Owner,
    shop::{RESULT, Shop},
};

/// A store with the suspended checkout `cart`.
async fn suspended() -> (Fixture, Shop) {
    let app = Fixture::sqlite().await;
    let shop = Shop::new(&app);
    shop.checkout("cart", 502).await;
    (app, shop)
}

/// The words of each line of `list` that follow the ID.
fn added_columns(app: &Fixture) -> Vec<String> {
    let added = |line: &str| Vec::from_iter(line.split_whitespace().skip(9)).join(" ");
    app.run("list").success().lines().map(added).collect()
}

#[tokio::test]
async fn json_gives_the_route_and_the_keys_that_the_handler_and_its_steps_got() {
    Fixture::on_each_store(async |app| {
        let shop = Shop::new(&app);
        shop.checkout("cart", 502).await;
        let key = |name| shop.started.key(name);

        let listed = app.run("list --state abandoned --json").json()[0].take();
        for record in [listed, app.run("show --key cart --json").json()] {
            assert_eq!(record["method"], "PUT");
            assert_eq!(record["route"], "/orders");
            assert_eq!(record["downstream_key"], key("handler"));
            assert_eq!(record["resumable"], true);
            let time = |step: usize, name: &str| record["steps"][step][name].as_str().unwrap();
            let steps = json!([
                { "name": "order", "key": key("order"), "state": "done", "undo": false,
                  "began_at": time(0, "began_at"), "ended_at": time(0, "ended_at") },
                { "name": "receipt", "key": key("receipt"), "state": "started", "undo": false,
                  "outcome": "under_way", "began_at": time(1, "began_at"), "ended_at": null },
            ]);
            assert_eq!(record["steps"], steps);
        }
    })
    .await;
}

#[tokio::test]
async fn an_ordinary_record_with_no_known_route_has_nulls_and_no_steps() {
    let app = Fixture::sqlite().await;
    let jobs = Jobs::new(app.store.clone(), "shipping").store_timeout(HOUR);
    let job = async |_| Ok::<_, ()>(7);
    jobs.run("parcel", "", job).await.unwrap();

    let record = app.run("show --key parcel --json").json();

    let added = ["method", "route", "resumable", "steps"].map(|name| record.get(name).unwrap());
    assert_eq!(json!(added), json!([null, null, false, []]));
    let downstream_key = record["downstream_key"].as_str().unwrap();
    assert_eq!(added_columns(&app)[1], format!("{downstream_key} - - - -"));
}

#[tokio::test]
async fn the_table_gives_them_after_the_id() {
    let (app, shop) = suspended().await;
    let [handler, order, receipt] = ["handler", "order", "receipt"].map(|it| shop.started.key(it));

    let table = app.run("list").success();

    let ninth = |line| str::split_whitespace(line).nth(8).unwrap();
    let id = alice("cart").storage_key().to_string();
    assert_eq!(Vec::from_iter(table.lines().map(ninth)), ["ID", &id]);
    let row =
        format!("{handler} PUT /orders order:done:{order},receipt:started:{receipt} suspended");
    assert_eq!(
        added_columns(&app),
        ["DOWNSTREAM METHOD ROUTE STEPS WAITING", &row]
    );
}

#[tokio::test]
async fn show_gives_a_line_to_each_step_after_the_id() {
    let (app, shop) = suspended().await;
    let key = |name| shop.started.key(name);

    let shown = app.run("show --key cart").success();

    let expected = [
        format!("ID         {}", alice("cart").storage_key()),
        format!("DOWNSTREAM {}", key("handler")),
        "METHOD     PUT".into(),
        "ROUTE      /orders".into(),
        "RESUMABLE  yes".into(),
        "STEPS      2".into(),
        format!("STEP       {}  done     order", key("order")),
        format!("STEP       {}  started  receipt", key("receipt")),
    ];
    let lines = shown.lines().skip(8).filter(|it| !it.starts_with("TIMES"));
    assert_eq!(Vec::from_iter(lines.take(expected.len())), expected);
}

#[tokio::test]
async fn results_are_printed_only_by_show_with_body() {
    let app = Fixture::sqlite().await;
    for format in ["", "--json"] {
        Shop::new(&app).checkout("cart", 502).await;
        let results = |line| {
            let run = app.run(&format!("{line} {format}"));
            (run.stderr.clone() + &run.success())
                .matches(RESULT)
                .count()
        };

        assert_eq!(results("list"), 0);
        assert_eq!(results("show --key cart"), 0);
        assert_eq!(results("show --key cart --step order"), 0);
        assert_eq!(results("show --key cart --body"), 1);
        assert_eq!(results("resolve --key cart --status 200 --body {}"), 0);
        assert_eq!(results("forget --key cart --state completed"), 0);
    }
}

#[tokio::test]
async fn show_gives_the_key_of_a_step_that_is_not_in_the_record_with_a_warning() {
    let (app, shop) = suspended().await;

    let early = app.run("show --key cart --step charge");

    assert!(early.stderr.contains("check its spelling"));
    shop.checkout("cart", 502).await;
    assert_eq!(early.success(), shop.started.key("charge") + "\n");
    let recorded = app.run("show --key cart --step order --json");
    assert_eq!(recorded.stderr, "");
    let expected = json!({ "name": "order", "key": shop.started.key("order"), "state": "done" });
    assert_eq!(recorded.json(), expected);
}

#[tokio::test]
async fn show_gives_no_key_that_no_step_can_have() {
    let (app, shop) = suspended().await;
    shop.order("plain").await;

    (app.run("show --key plain --step charge")).fails_with("not resumable");
    (app.run("show --key cart --step=")).fails_with("1 to 255 bytes");
}

#[tokio::test]
async fn a_resumable_record_that_has_no_steps_yet_says_so() {
    let app = Fixture::sqlite().await;
    Owner::start(
        app.store.clone(),
        &alice("cart"),
        IdempotencyLayer::resumable,
    )
    .await;
    assert!(added_columns(&app)[1].ends_with(" none -"));
}

#[tokio::test]
async fn steps_that_do_not_decode_are_shown_as_such_with_the_cause() {
    let (app, _) = suspended().await;
    let id = alice("cart").storage_key();
    app.rewrite(id, |write| rot(&mut write.appends[0])).await;

    for line in ["list --state abandoned", "show --key cart --body"] {
        let output = app.run(line).success();
        assert!(output.contains("unreadable: its checksum does not match"));
    }
    let shown = app.run("show --key cart --json").json();
    assert_eq!(shown.get("steps"), Some(&json!(null)));
    assert_eq!(shown["steps_cause"], "its checksum does not match");
    app.run("forget --key cart").fails_with("--discard-steps");
}

#[tokio::test]
async fn names_and_routes_cannot_control_the_terminal_and_are_exact_in_json() {
    let app = Fixture::sqlite().await;
    let shop = Shop {
        path: "/a\u{9b}31m\u{202e}",
        first_step: "b\x1b[2J\r\n\x01\x7f\u{202e}",
        ..Shop::new(&app)
    };
    shop.checkout("cart", 502).await;

    for line in ["list", "show --key cart"] {
        for format in ["", "--json"] {
            let output = app.run(&format!("{line} {format}")).success();
            let harmless = |character| matches!(character, ' '..='~' | '\n');
            assert!(output.chars().all(harmless), "{line}: {output:?}");
        }
    }
    assert_eq!(app.run("list").success().lines().count(), 2);
    let shown = app.run("show --key cart --json").json();
    assert_eq!(shown["route"], shop.path);
    assert_eq!(shown["steps"][0]["name"], shop.first_step);
}

#[tokio::test]
async fn a_sweep_forgets_ordinary_records_and_leaves_a_suspended_one_to_resume() {
    Fixture::on_each_store(async |app| {
        let shop = Shop::new(&app);
        shop.checkout("cart", 502).await;
        app.abandon(alice("lost")).await;

        let id = alice("cart").storage_key().to_string();
        for selection in ["--state abandoned", "--user alice --force", &id] {
            (app.run(&format!("forget --yes {selection}"))).fails_with("--discard-steps");
        }

        assert_eq!(app.keys(""), ["cart"]);
        assert_eq!(shop.checkout("cart", 200).await.status(), 200);
        assert_eq!(shop.started.count("receipt"), 1);
    })
    .await;
}

#[tokio::test]
async fn discarding_its_steps_makes_a_once_step_run_again() {
    let (app, shop) = suspended().await;

    app.run("forget --key cart --discard-steps").success();

    shop.checkout("cart", 200).await;
    assert_eq!(shop.started.count("receipt"), 2);
}
