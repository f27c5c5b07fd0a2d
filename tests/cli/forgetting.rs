use std::{
    io::{Read, Write},
    process::{Command, Stdio},
};

use tower_idempotency::store::{Caller, ScopedKey};

use crate::fixture::{Fixture, Run, STORE_VARIABLE, TOOL, alice};

/// Runs `forget --state abandoned` on a terminal, and does `meanwhile` while it waits for `answer`.
async fn forget_on_a_terminal(app: &Fixture, meanwhile: impl AsyncFnOnce(), answer: &str) -> Run {
    let line = format!("'{TOOL}' forget --state abandoned");
    let mut terminal = Command::new("script")
        .args(["--quiet", "--return", "--command", &line, "/dev/null"])
        .env(STORE_VARIABLE, &app.url)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .expect("util-linux's `script` supplies the terminal");
    let (mut screen, mut keyboard) = (
        terminal.stdout.take().unwrap(),
        terminal.stdin.take().unwrap(),
    );

    let mut question = Vec::new();
    while !question.ends_with(b"[y/N] ") {
        let mut byte = [0];
        screen.read_exact(&mut byte).expect("the tool asks");
        question.extend(byte);
    }
    meanwhile().await;
    writeln!(keyboard, "{answer}").unwrap();

    let mut stdout = String::from_utf8(question).unwrap();
    screen.read_to_string(&mut stdout).unwrap();
    Run {
        code: terminal.wait().unwrap().code(),
        stdout,
        stderr: String::new(),
    }
}

#[tokio::test]
async fn bulk_forgetting_shows_the_records_and_takes_only_yes_for_an_answer() {
    let app = Fixture::sqlite().await;
    app.abandon(alice("lost-1")).await;
    app.abandon(alice("lost-2")).await;

    for (answer, code, left) in [("", 1, 2), ("no", 1, 2), ("Y", 0, 0)] {
        let run = forget_on_a_terminal(&app, async || {}, answer).await;

        let (shown, _) = run.stdout.split_once("Forget 2 records?").unwrap();
        assert!(shown.contains("lost-1") && shown.contains("lost-2"));
        assert_eq!((run.code, app.keys("").len()), (Some(code), left));
    }
}

#[tokio::test]
async fn records_that_change_while_the_question_waits_are_kept() {
    let app = Fixture::sqlite().await;
    let finishes = app.abandon(alice("finishes")).await;
    let reused = app.abandon(alice("reused")).await;
    app.abandon(alice("lost")).await;
    let meanwhile = async || {
        finishes.answer(201).await;
        // This answer releases the key.
        reused.answer(429).await;
        app.abandon(alice("reused")).await;
        app.abandon(alice("unseen")).await;
    };

    let run = forget_on_a_terminal(&app, meanwhile, "y").await;

    assert_eq!(run.code, Some(1));
    assert_eq!(run.stdout.matches("it changed").count(), 2, "{run:?}");
    assert_eq!(app.keys(""), ["finishes", "reused", "unseen"]);
}

#[tokio::test]
async fn bulk_forgetting_without_a_terminal_needs_yes() {
    let app = Fixture::sqlite().await;
    let first = app.abandon(alice("k")).await.id;
    let second = app.abandon(ScopedKey::new("", Caller::Global, "k")).await;
    let ids = format!("{first} {}", second.id);

    for selection in ["--state abandoned", "--key k", "--user alice", &ids] {
        app.run(&format!("forget {selection}")).fails_with("--yes");
    }
    app.run("forget --yes").fails_with("required");
    assert_eq!(app.keys("").len(), 2);

    let output = app.run(&format!("forget {ids} {first} --yes")).success();
    assert!(output.ends_with("Forgot 2 records.\n"), "{output}");
    assert!(app.keys("").is_empty());
}

#[tokio::test]
async fn a_running_claim_needs_force_and_does_not_hold_up_the_others() {
    let app = Fixture::sqlite().await;
    app.claim(alice("busy")).await;
    app.abandon(alice("lost")).await;

    app.run("forget --user alice --yes").fails_with("--force");
    app.run("forget --state running -y").fails_with("--force");
    assert_eq!(app.keys(""), ["busy"]);

    app.run("forget --key busy --force").success();
    assert!(app.keys("").is_empty());
}

#[tokio::test]
async fn a_completed_record_is_forgotten_only_when_its_state_is_named() {
    let app = Fixture::sqlite().await;
    app.post("alice", "paid", b"").await;
    let forget = |options| app.run(&format!("forget {} {options}", alice("paid").storage_key()));

    forget("").fails_with("--state completed");
    forget("--force --yes").fails_with("--state completed");
    forget("--state abandoned").fails_with("it is completed");
    app.post("alice", "paid", b"").await;
    assert_eq!(app.starts(), 1);

    forget("--state completed").success();
    app.post("alice", "paid", b"").await;
    assert_eq!(app.starts(), 2);
}

#[tokio::test]
async fn a_damaged_response_is_reported_and_can_be_forgotten() {
    let app = Fixture::sqlite().await;
    app.damage_response("damaged").await;

    assert_eq!(app.keys("--state unreadable --user alice"), ["damaged"]);
    assert!(app.run("show --key damaged").success().contains("checksum"));
    app.run("forget --state unreadable --force -y").success();
    assert!(app.keys("").is_empty());
}

#[tokio::test]
async fn naming_a_record_that_is_not_there_fails_but_an_empty_sweep_does_not() {
    let app = Fixture::sqlite().await;
    let id = alice("typo").storage_key();

    app.run("forget --key typo").fails_with("no record");
    app.run(&format!("forget {id}")).fails_with("no record");
    app.run("forget typo").fails_with("use --key");
    let output = app.run("forget --state abandoned").success();
    assert_eq!(output, "Forgot 0 records.\n");
}
