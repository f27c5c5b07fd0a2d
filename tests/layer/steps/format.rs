//! The stored form of steps, and their keys, which every later version must keep.

use sha2::{Digest, Sha256};
use tower_idempotency::{Scope, StoredStep};

use super::*;

async fn entry_of_a_checkout(started: &Started) -> Entry {
    let store = FaultyStore::default();
    started.checkout(store.layer()).send(payment()).await;
    only_entry(&store.memory).await
}

#[tokio::test]
async fn a_steps_key_never_changes() {
    let started = Started::default();
    let entry = entry_of_a_checkout(&started).await;
    let key = entry.key.storage_key();
    let parts = [
        b"step",
        &key.as_bytes()[..],
        &entry.record.fingerprint().as_bytes()[1..17],
        b"charge",
    ];
    let hash = hex::encode(Sha256::digest(parts.concat()));
    // The first half of that hash, with the bits of a version 8 UUID.
    assert!(started.keys()[0].starts_with(&hash[..8]));
    assert_eq!(started.keys()[0], "f465f88f-7d10-89f8-8b81-bbbaddf1b6e9");
    assert_eq!(entry.step_key("charge").unwrap(), started.keys()[0]);
}

#[tokio::test(start_paused = true)]
async fn each_kind_of_step_has_its_golden_bytes() {
    let entry = entry_of_a_checkout(&Started::default()).await;
    let key = entry.key.storage_key();
    let expected = [
        ("Scharge", "\x01\x22\x04\x10\x01\x18\x00"),
        ("Echarge", "\x01\x2a\x011"),
        (
            "Sreceipt",
            "\x01\x1a\x08\x0a\x06charge\x22\x06\x10\x01\x18\x01\x28\x01",
        ),
        ("Ereceipt", "\x01\x10\x01\x2a\x012"),
    ]
    .map(|(name, value)| {
        let (name, value) = (name.as_bytes(), value.as_bytes());
        let covered = [
            key.as_bytes(),
            entry.record.fingerprint().as_bytes(),
            name,
            value,
        ]
        .concat();
        let checksum = crc32fast::hash(&covered).to_be_bytes();
        [name.to_vec(), [value, &checksum].concat()]
    });
    let stored = entry.steps.unwrap().into_iter();
    assert_eq!(
        Vec::from_iter(stored.map(|step| [step.name, step.value])),
        expected
    );
}

#[tokio::test]
async fn an_operator_sees_each_step_with_its_key_and_result() {
    let started = Started::default();
    let steps = StoredStep::from_entry(&entry_of_a_checkout(&started).await).unwrap();
    let seen: Vec<_> = (steps.into_iter())
        .map(|step| (step.name, step.key, step.result.unwrap()))
        .collect();
    let keys = started.keys();
    assert_eq!(
        seen,
        [
            ("charge".into(), keys[0].clone(), "1".into()),
            ("receipt".into(), keys[1].clone(), "2".into())
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn a_step_with_any_byte_changed_gives_503_and_no_run() {
    let entry = entry_of_a_checkout(&Started::default()).await;
    let sound = entry.steps.as_ref().unwrap()[0].clone();
    let bytes = [&sound.name[..], &sound.value].concat();
    for index in 0..=bytes.len() {
        let mut name = bytes.clone();
        name.get_mut(index).into_iter().for_each(|byte| *byte ^= 3);
        let value = name.split_off(sound.name.len());
        let store = Forged::like(&entry).with_step(&name, &value).store().await;
        let app =
            Started::default().checkout(IdempotencyLayer::new(store.clone(), Scope::global()));
        let answer = app.send(payment()).await;
        if index == bytes.len() {
            answer.assert_fresh("1 Done(2)");
        } else {
            answer.assert_error(503, "store_unavailable");
            assert_eq!(
                (app.starts(), only_entry(&store).await.record.attempt()),
                (0, 1)
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_once_step_of_format_2_has_its_place_where_it_ended_and_keeps_its_result() {
    let entry = entry_of_a_checkout(&Started::default()).await;
    let (start, fast, slow) = ((">slow", "\0\0\0\x01"), ("=fast", "1"), ("=slow", "2"));
    for (entries, winner) in [
        (&[start, fast][..], "fast"),
        (&[start, fast, slow], "fast"),
        (&[slow, start, fast], "Done(2)"),
    ] {
        let add = |record: Forged, (name, value): &(&str, &str)| {
            let (key, value) = (entry.key.storage_key(), format!("\x01{value}"));
            let fingerprint = entry.record.fingerprint().as_bytes();
            let covered = [
                key.as_bytes(),
                fingerprint,
                name.as_bytes(),
                value.as_bytes(),
            ];
            let checksum = crc32fast::hash(&covered.concat()).to_be_bytes();
            record.with_step(name.as_bytes(), &[value.as_bytes(), &checksum].concat())
        };
        let store = entries.iter().fold(Forged::like(&entry), add).store().await;
        let layer = IdempotencyLayer::new(store, Scope::global());
        let app = Started::default().app(layer, async |_, steps, started| {
            Ok(tokio::select! {
                slow = started.once(&steps, "slow") => format!("{:?}", slow?),
                fast = started.run(&steps, "fast") => fast.map(|_| "fast".to_owned())?,
            })
        });
        app.send(payment()).await.assert_fresh(winner);
    }
}
