use std::io;

use serde_json::json;
use tower_idempotency::store::{Caller, ScopedKey};

use crate::fixture::{Fixture, Run, alice, tool};

#[tokio::test]
async fn each_filter_selects_its_records() {
    let app = Fixture::sqlite().await;
    let keys = [
        alice("a"),
        ScopedKey::new("eu", Caller::User("alice"), "b"),
        ScopedKey::new("", Caller::Ip("192.0.2.1"), "c"),
        ScopedKey::new("", Caller::Global, "d"),
        ScopedKey::new("", Caller::User("bob"), "a"),
    ];
    for key in keys {
        app.claim(key).await;
    }

    assert_eq!(app.keys("--user alice"), ["a", "b"]);
    assert_eq!(app.keys("--user alice --namespace="), ["a"]);
    assert_eq!(app.keys("--user alice --namespace eu --key b"), ["b"]);
    assert_eq!(app.keys("--ip ::ffff:192.0.2.1"), ["c"]);
    assert_eq!(app.keys("--global"), ["d"]);
    assert_eq!(app.keys("--key a"), ["a", "a"]);
    assert_eq!(app.keys("--limit 3").len(), 3);
    assert!(app.keys("--state abandoned").is_empty());
    app.run("show --key a")
        .fails_with("2 records have this key");
    app.run("list --global --user bob")
        .fails_with("cannot be used");
}

#[tokio::test]
async fn the_table_has_a_line_for_each_record_oldest_first() {
    let app = Fixture::sqlite().await;
    app.abandon(alice("lost")).await;
    app.post("alice", "paid", b"").await;
    app.post("bob", "huge", &[0; 2000]).await;

    let table = app.run("list").success();

    let start = |line: &str| Vec::from_iter(line.split_whitespace().take(6)).join(" ");
    let expected = [
        "STATE NAMESPACE SCOPE KEY ATTEMPT RESULT",
        "abandoned - user:alice lost 1 -",
        "completed - user:alice paid 1 201",
        "completed - user:bob huge 1 201,response_not_stored",
    ];
    assert_eq!(Vec::from_iter(table.lines().map(start)), expected);
}

#[tokio::test]
async fn json_holds_every_field_of_a_record() {
    let app = Fixture::sqlite().await;
    app.post("alice", "paid", b"\xff\x00").await;
    let id = alice("paid").storage_key();

    let mut shown = app.run(&format!("show {id} --body --json")).json();

    let mut time = |field| -> jiff::Timestamp {
        let text = shown.as_object_mut().unwrap().remove(field).unwrap();
        text.as_str().unwrap().parse().unwrap()
    };
    let lifetime = time("expires_at").duration_since(time("claimed_at"));
    assert_eq!(lifetime.as_hours(), 24);
    // `steps.rs` and `changing.rs` check these members.
    for added in [
        "downstream_key",
        "method",
        "route",
        "resumable",
        "steps",
        "seen",
    ] {
        shown.as_object_mut().unwrap().remove(added).unwrap();
    }
    let expected = json!({
        "id": id.to_string(), "state": "completed", "namespace": "", "scope": "user",
        "caller": "alice", "key": "paid", "attempt": 1, "status": 201, "error": null,
        "waiting": null, "host": null, "resumer_tries": 0, "given_up": false, "failed": false,
        "changes": [],
        "response": {
            "headers": [["location", "/orders/caf\\xe9"], ["set-cookie", "session=s3cret"]],
            "trailers": [], "body_length": 2, "body_hex": "ff00",
        },
    });
    assert_eq!(shown, expected);
}

#[tokio::test]
async fn bodies_and_cookies_are_printed_only_on_request() {
    let app = Fixture::sqlite().await;
    for format in ["", "--json"] {
        app.post("alice", "paid", b"card s3cret").await;
        let secrets = |line| {
            let output = app.run(&format!("{line} {format}")).success();
            output.matches("s3cret").count()
        };

        assert_eq!(secrets("list"), 0);
        assert_eq!(secrets("show --key paid"), 0);
        assert_eq!(secrets("show --key paid --body"), 2);
        assert_eq!(secrets("forget --key paid --state completed"), 0);
    }
}

#[tokio::test]
async fn text_from_users_cannot_control_the_terminal_and_is_exact_in_json() {
    let app = Fixture::sqlite().await;
    let text = "Zoë\x1b[2J\r\n\u{9b}31m\x7f\u{202e}\u{e0001}\0";
    app.post(text, "k", text.as_bytes()).await;

    let lines = ["list", "show --key k --body"];
    for line in lines
        .map(|line| [line.into(), format!("{line} --json")])
        .concat()
    {
        let output = app.run(&line).success();
        let harmless = |character| matches!(character, ' '..='~' | '\n' | 'ë');
        assert!(output.chars().all(harmless), "{line}: {output:?}");
        assert!(output.contains("Zoë"));
    }
    assert_eq!(app.run("list").success().lines().count(), 2);
    let shown = app.run("show --key k --body --json").json();
    assert_eq!(shown["caller"], text);
    assert_eq!(shown["response"]["body"], text);
}

#[tokio::test]
async fn closed_pipes_cause_no_panic_and_do_not_cut_forgetting_short() {
    let app = Fixture::sqlite().await;
    app.abandon(alice("lost-1")).await;
    app.abandon(alice("lost-2")).await;
    let closed = || io::pipe().unwrap().1;

    for line in [
        "list",
        "show --key lost-1",
        "forget --user alice -y",
        "list",
    ] {
        let mut command = tool(&app.url, line);
        command.stdout(closed()).stderr(closed());
        Run::of(command).success();
    }
    assert!(app.keys("").is_empty());
}
