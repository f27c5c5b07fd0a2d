//! Runs the `consumer` example as a newcomer would.

use std::{env, fs, path::Path, process::Command};

use test_servers::Folder;

use crate::MACHINE;

const EXAMPLE: &str = env!("CARGO_BIN_EXE_campaign-consumer-example");

const BOOKS: &str = "
shipped: order-1, order-3, order-5
dead letter: order-1, key_reused
dead letter: order-2, handler_failed
dead letter: order-4, out of stock
dead letter: order-5, outcome_unknown
pending: 0
";

#[test]
fn the_consumer_example_ships_each_order_once_and_leaves_nothing_behind() {
    // Its lease is a second long, which a full machine can miss.
    let _alone = MACHINE.blocking_lock();
    let folder = Folder::create();
    let mut example = Command::new(EXAMPLE);
    if let Some(program) = env::var_os("TEST_REDIS_SERVER") {
        example.arg("--server").arg(program);
    }
    let output = example.current_dir(folder.path()).output().unwrap();
    let story = String::from_utf8(output.stdout).unwrap();
    let errors = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{story}{errors}");
    assert!(story.ends_with(BOOKS), "{story}");

    let told = |what| story.matches(what).count();
    let deliveries = [
        "order-1 is acknowledged: replayed, parcel 1",
        "order-3 will come again",
        "order-4 will come again",
    ];
    assert_eq!(deliveries.map(told), [1, 1, 2], "{story}");

    let processes = (story.lines()).filter_map(|line| line.split_once("starts as process "));
    let still_runs = processes.map(|(_, id)| Path::new("/proc").join(id).exists());
    assert_eq!(Vec::from_iter(still_runs), [false; 3]);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn the_consumer_example_says_what_to_install() {
    let folder = Folder::create();
    let output = Command::new(EXAMPLE).env("PATH", folder.path()).output();
    let output = output.unwrap();
    assert!(!output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("install Redis"));
}
