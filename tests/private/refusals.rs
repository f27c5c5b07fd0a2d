//! What is refused, and with which code.

use http::{Request, Response};
use tower_idempotency::{
    Keyring, MemoryStore, OnAbandoned,
    store::{Entry, Fingerprint},
};

use crate::{
    shop::*,
    support::{forged::alterations, *},
};

fn encrypting(store: &MemoryStore) -> tower_idempotency::IdempotencyLayer {
    layer_with(store.clone(), Some(Keyring::new(OLD)))
}

async fn completed(key: &str) -> Entry {
    let store = MemoryStore::new();
    echo(encrypting(&store)).send(order(key)).await;
    entry(&store, key).await
}

/// The answer to the order `key`, where `record` has the response `envelope`. Nothing may run.
async fn answer_to(key: &str, record: Forged, envelope: &[u8]) -> Answer {
    let store = record.with_response(envelope).store().await;
    let app = echo(encrypting(&store));
    let answer = app.send(order(key)).await;
    assert_eq!(app.starts(), 0);
    answer
}

#[tokio::test(start_paused = true)]
async fn a_response_or_its_fingerprint_with_any_bit_changed_gives_503() {
    let entry = completed("k").await;
    let envelope = entry.record.response().unwrap();
    answer_to("k", Forged::like(&entry), envelope)
        .await
        .assert_replay(SECRET);
    for altered in alterations(envelope) {
        let answer = answer_to("k", Forged::like(&entry), &altered).await;
        answer.assert_error(503, "store_unavailable");
    }
    let fingerprints = alterations(entry.record.fingerprint().as_bytes());
    for altered in fingerprints.filter_map(|it| Fingerprint::from_bytes(&it).ok()) {
        let record = Forged::new(&entry.key, altered);
        (answer_to("k", record, envelope).await).assert_error(503, "store_unavailable");
    }
}

#[tokio::test(start_paused = true)]
async fn an_envelope_that_is_moved_to_another_key_gives_503() {
    let (source, target) = (completed("source").await, completed("target").await);
    let envelope = source.record.response().unwrap();
    let with_its_fingerprint = Forged::new(&target.key, *source.record.fingerprint());
    for record in [Forged::like(&target), with_its_fingerprint] {
        (answer_to("target", record, envelope).await).assert_error(503, "store_unavailable");
    }
}

#[tokio::test(start_paused = true)]
async fn a_keyed_record_takes_no_envelope_in_clear() {
    let entry = completed("k").await;
    let forged = b"\x01\x00\x00\xc8\x00\x00forged";
    let (key, fingerprint) = (entry.key.storage_key(), entry.record.fingerprint());
    let checksum = crc32fast::hash(&[key.as_bytes(), fingerprint.as_bytes(), forged].concat());
    let envelope = [&forged[..], &checksum.to_be_bytes()].concat();
    (answer_to("k", Forged::like(&entry), &envelope).await).assert_error(503, "store_unavailable");
}

#[tokio::test(start_paused = true)]
async fn a_step_that_is_altered_or_renamed_gives_503() {
    let store = MemoryStore::new();
    let first = Charges::default().checkout(encrypting(&store));
    first.send(failing_order("k")).await;
    let entry = entry(&store, "k").await;
    let sound = &entry.steps.as_ref().unwrap()[0];
    let with_step = |name: &[u8], value: &[u8]| Forged::like(&entry).with_step(name, value);
    let unaltered = with_step(&sound.name, &sound.value).store().await;
    let app = Charges::default().checkout(encrypting(&unaltered));
    app.send(order("k")).await.assert_fresh(SECRET);

    let altered = alterations(&sound.value).map(|value| with_step(&sound.name, &value));
    for record in altered.chain([with_step(b"=receipt", &sound.value)]) {
        let store = record.store().await;
        let app = Charges::default().checkout(encrypting(&store));
        (app.send(order("k")).await).assert_error(503, "store_unavailable");
        assert_eq!(app.starts(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn a_record_under_an_unknown_key_gives_503_in_every_state_and_for_any_request() {
    let store = MemoryStore::new();
    echo(encrypting(&store)).send(order("completed")).await;
    let slow = App::slow(encrypting(&store), 9999 * SECOND);
    let _running = slow.begin(order("running")).await;
    let cut_short = encrypting(&store).max_run_time(SECOND);
    App::slow(cut_short, 9 * SECOND)
        .send(order("abandoned"))
        .await;

    for keyring in [
        None,
        Some(Keyring::new(NEW)),
        Some(Keyring::decrypt_only(NEW)),
    ] {
        let layer = layer_with(store.clone(), keyring).on_abandoned(OnAbandoned::Rerun);
        let app = echo(layer.run_unprotected_when_store_is_down(true));
        for key in ["completed", "running", "abandoned"] {
            let another = keyed(key).header("user", "ann").with("another body");
            for request in [order(key), another] {
                (app.send(request).await).assert_error(503, "store_unavailable");
            }
        }
        assert_eq!(app.starts(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn another_request_gets_422_under_any_key_of_the_ring_or_none() {
    let ring = Keyring::new(NEW).or_decrypt_with(OLD);
    for writer in [None, Some(Keyring::new(OLD)), Some(Keyring::new(NEW))] {
        let store = MemoryStore::new();
        let first = layer_with(store.clone(), writer);
        echo(first.clone()).send(order("completed")).await;
        App::slow(first.max_run_time(SECOND), 9 * SECOND)
            .send(order("abandoned"))
            .await;

        let app = echo(layer_with(store, Some(ring.clone())).on_abandoned(OnAbandoned::Rerun));
        for key in ["completed", "abandoned"] {
            let another = keyed(key).header("user", "ann").with("another body");
            let elsewhere = Request::put("/").header("idempotency-key", key);
            app.send(another).await.assert_error(422, "key_reused");
            let problem = app.send(elsewhere.header("user", "ann").with(SECRET)).await;
            let detail = problem.assert_error(422, "key_reused")["detail"].to_string();
            assert!(detail.contains("method or path"), "{detail}");
        }
        assert_eq!(app.starts(), 0);
        app.send(order("completed")).await.assert_replay(SECRET);
        app.send(order("abandoned")).await.assert_fresh(SECRET);
        app.send(order("abandoned")).await.assert_replay(SECRET);
    }
}

#[tokio::test(start_paused = true)]
async fn an_operators_answer_needs_the_records_key_and_is_encrypted_with_it() {
    let store = MemoryStore::new();
    let app = App::slow(encrypting(&store).max_run_time(SECOND), 9 * SECOND);
    app.send(order("k")).await;
    let seen = entry(&store, "k").await;
    let resolve =
        async |seen| tower_idempotency::resolve(&store, &seen, Response::new(SECRET)).await;
    assert!(resolve(seen.clone()).await.is_err());
    assert!(
        resolve(seen.with_keyring(&Keyring::decrypt_only(OLD)))
            .await
            .unwrap()
    );
    app.send(order("k")).await.assert_replay(SECRET);
    assert_eq!(entry(&store, "k").await.record.response().unwrap()[0], 2);
}
