//! Erasing, and records that are encrypted.

use serde_json::json;
use tower_idempotency::Keyring;

use crate::{
    fixture::{Fixture, Run, alice, tool},
    shop::{RESULT, Shop},
};

const KEY: [u8; 32] = [0xab; 32];

fn with_keys(app: &Fixture, keys: &str, line: &str) -> Run {
    let mut command = tool(&app.url, line);
    command.env("TOWER_IDEMPOTENCY_KEYRING", keys);
    Run::of(command)
}

/// A shop that has completed `paid` and suspended `cart`, and its key's id.
async fn encrypted(app: &Fixture) -> (Shop, String) {
    let mut shop = Shop::new(app);
    shop.layer = shop.layer.encrypt(Keyring::new(KEY));
    shop.checkout("paid", 201).await;
    shop.started = Default::default();
    shop.checkout("cart", 502).await;
    let id = app.run("show --key paid --json").json()["key_id"].take();
    (shop, id.as_str().unwrap().to_owned())
}

#[tokio::test]
async fn erasing_a_user_keeps_their_keys_used_and_spares_other_users() {
    Fixture::on_each_store(async |app| {
        for (user, key) in [("alice", "a"), ("alice", "b"), ("bob", "a")] {
            app.post(user, key, b"address").await;
        }
        app.abandon(alice("lost")).await;
        app.run("erase").fails_with("required");
        for unset in ["--user", "--key"] {
            (app.run_with("erase --yes", &[unset, ""])).fails_with("a value is required");
        }
        app.run("erase --user alice")
            .fails_with("--yes to erase 3 records");
        assert!(
            app.run("erase --key b")
                .success()
                .ends_with("Erased 1 record.\n")
        );
        let report = app.run("erase --user alice --yes --json").json();
        assert_eq!(report["erased"].as_array().unwrap().len(), 2);
        assert_eq!(
            app.run("erase --user alice").success(),
            "Erased 0 records.\n"
        );

        for key in ["a", "b", "lost"] {
            assert_eq!(app.post("alice", key, b"").await, 500);
            let shown = app
                .run(&format!("show --key {key} --user alice --body --json"))
                .json();
            let seen = json!([shown["state"], shown["error"], shown["response"]]);
            assert_eq!(seen, json!(["completed", "response_erased", null]));
        }
        assert_eq!(
            (app.post("bob", "a", b"").await.as_u16(), app.starts()),
            (201, 3)
        );
    })
    .await;
}

#[tokio::test]
async fn without_keys_it_lists_names_the_key_erases_and_forgets() {
    Fixture::on_each_store(async |app| {
        let (_, id) = encrypted(&app).await;
        assert_eq!(app.keys("--state completed"), ["paid"]);
        assert_eq!(app.keys("--state abandoned"), ["cart"]);
        let table = app.run("list").success();
        assert_eq!(
            table.matches(&format!("needs-key:{id}")).count(),
            2,
            "{table}"
        );
        let shown = app.run("show --key paid --body").success();
        assert!(shown.contains(&format!("KEY-ID     {id}")) && !shown.contains(RESULT));
        app.run("show --key cart --step order").fails_with(&id);
        app.run("resolve --key cart --status 201")
            .fails_with("TOWER_IDEMPOTENCY_KEYRING");

        app.run("erase --key cart").success();
        app.run("forget --key paid --state completed").success();
        assert_eq!(app.keys(""), ["cart"]);
    })
    .await;
}

#[tokio::test]
async fn with_keys_from_the_environment_or_a_file_it_shows_and_resolves() {
    let app = Fixture::sqlite().await;
    let (shop, _) = encrypted(&app).await;
    let (key, other) = (hex::encode(KEY), "0".repeat(64));
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("{other}\r\n{}\r\n", key.to_uppercase())).unwrap();

    let line = "show --key cart --body --json";
    let from_file = app.run_with(line, &["--keyring-file", file.path().to_str().unwrap()]);
    for run in [from_file, with_keys(&app, &format!("{other}, {key}"), line)] {
        let step = run.json()["steps"][0].take();
        assert_eq!(step["key"], shop.started.key("order"));
        assert!(step["result"].as_str().unwrap().contains(RESULT));
    }
    with_keys(&app, &key, "resolve --key cart --status 201 --body [7]").success();
    assert_eq!(shop.checkout("cart", 201).await.into_body(), "[7]");
}

#[tokio::test]
async fn a_malformed_key_is_named_by_its_place_and_not_repeated() {
    let app = Fixture::sqlite().await;
    let keys = format!("{},{}", hex::encode(KEY), hex::encode(&KEY[1..]));
    let run = with_keys(&app, &keys, "list");
    let run = run.fails_with("key 2 of TOWER_IDEMPOTENCY_KEYRING is not 64 hexadecimal digits");
    assert!(!run.stderr.contains("abab"));
    assert!(!with_keys(&app, &keys, "--help").success().contains("abab"));
}
