//! Runs the `steps` example as a newcomer would.

use std::{fs, path::Path, process::Command};

use test_servers::Folder;

#[test]
fn the_steps_example_resumes_its_killed_checkout_and_leaves_nothing_behind() {
    let folder = Folder::create();
    let mut example = Command::new(env!("CARGO_BIN_EXE_campaign-steps"));
    example.current_dir(folder.path());
    let output = example.env("TMPDIR", folder.path()).output().unwrap();
    let story = String::from_utf8(output.stdout).unwrap();
    let errors = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{story}{errors}");

    let told = |what| story.matches(what).count();
    let steps = [
        "reserves 2",
        "asks for the charge",
        "saves order",
        "sends the receipt",
    ];
    assert_eq!(steps.map(told), [3, 4, 1, 1], "{story}");
    assert_eq!(["frees 2 mugs", "voids ch_2"].map(told), [2, 1], "{story}");
    assert!(story.ends_with("orders: 1, charges: 1, receipts: 1\n"));

    let shops = (story.lines()).filter_map(|line| line.split_once("starts as process "));
    let still_runs = shops.map(|(_, id)| Path::new("/proc").join(id).exists());
    assert_eq!(Vec::from_iter(still_runs), [false; 3]);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}
