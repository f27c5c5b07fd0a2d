//! No stored bytes make an operator's call or a retry panic, what is read is all that was there, and
//! damage is seen. The input is tried in each part of a row, bare and behind the right checksum.
#![no_main]

#[allow(dead_code, reason = "shared with the layer's tests")]
#[path = "../../support/forged.rs"]
mod forged;

use std::convert::Infallible;

use forged::{Forged, seal_old_value};
use http::{HeaderMap, Request, Response};
use tower::{Layer, ServiceExt, service_fn};
use tower_idempotency::{
    IDEMPOTENCY_KEY, IDEMPOTENCY_REPLAYED, IdempotencyLayer, MemoryStore, OnAbandoned, Scope,
    StoredResponse, StoredStep,
    store::{Bytes, Caller, Filter, Fingerprint, ScopedKey, StoreAdmin, StoreError},
};
use tower_idempotency_fuzz::{FingerprintRules, neighbours, post};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Ok(key) = ScopedKey::from_bytes(input) {
        assert_eq!(
            ScopedKey::new(key.namespace(), key.caller(), key.key()).as_bytes(),
            input
        );
    }
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_time().start_paused(true).build().unwrap();
    runtime.block_on(as_a_response(input));
    runtime.block_on(as_a_row(input));
});

fn key() -> ScopedKey {
    ScopedKey::new("", Caller::Global, "k")
}

fn request() -> Request<String> {
    let mut head = post("/", b"text/plain").unwrap();
    head.headers.insert(IDEMPOTENCY_KEY, "k".parse().unwrap());
    Request::from_parts(head, String::new())
}

fn fingerprint() -> Fingerprint {
    let (head, _) = request().into_parts();
    tower_idempotency_fuzz::fingerprint(&FingerprintRules::default(), &head, b"")
}

fn envelope(name: &[u8], payload: &[u8]) -> Vec<u8> {
    let (key, fingerprint) = (key().storage_key(), fingerprint());
    let covered = [key.as_bytes(), fingerprint.as_bytes(), name, &[1], payload].concat();
    [&[1], payload, &crc32fast::hash(&covered).to_be_bytes()].concat()
}

async fn as_a_row(input: &[u8]) {
    let open = Forged::new(&key(), fingerprint());
    let done = (open.clone()).with_response(&envelope(b"", b"\0\0\xc8\0\0ok"));
    let suspended = open.clone().with_step(b"=a", &envelope(b"=a", b"1"));
    let entries = Vec::from_iter(input.split(|it| *it == b'\n').map(Bytes::copy_from_slice));

    exercise(open.store_as(input.to_vec(), Vec::new()).await).await;
    for name in [&b""[..], b"=a", input] {
        let step = open.clone().with_step(name, &envelope(name, input));
        exercise(step.store().await).await;
        exercise(open.store_as(open.head(&[]), step.entries()).await).await;
    }
    for record in [open, done, suspended] {
        // Zeros leave the value as it is, and a later field replaces an earlier one.
        let mut value = record.old_value();
        (value.iter_mut().zip(input)).for_each(|(byte, change)| *byte ^= change);
        for (head, entries) in [
            (record.head(input), record.entries()),
            (record.head(&[]), entries.clone()),
            (seal_old_value(value), Vec::new()),
            ([&record.old_columns(), input].concat(), Vec::new()),
        ] {
            exercise(record.store_as(head, entries).await).await;
        }
    }
}

async fn exercise(store: MemoryStore) {
    let found = store.get(&key().storage_key()).await;
    let page = store.list(&Filter::new(), None).await.unwrap();
    let entry = found.as_ref().ok().and_then(Option::as_ref);
    assert_eq!(page.unreadable.len(), usize::from(found.is_err()));
    assert_eq!(page.entries.len(), usize::from(entry.is_some()));
    drop(entry.map(|entry| {
        (
            StoredResponse::from_entry(entry),
            StoredStep::from_entry(entry),
        )
    }));

    // An operator cannot read a record whose key is damaged, and a retry has no need of that.
    let may_replay = found.is_err() || entry.is_some_and(|it| it.record.response().is_some());
    let layer = IdempotencyLayer::new(store, Scope::global());
    for layer in [
        layer.clone(),
        layer.clone().on_abandoned(OnAbandoned::Rerun),
        layer.resumable(),
    ] {
        let handler = service_fn(async |_| Ok::<_, Infallible>(Response::new(String::new())));
        let response = layer.layer(handler).oneshot(request()).await.unwrap();
        assert!(may_replay || !response.headers().contains_key(IDEMPOTENCY_REPLAYED));
        if response.status().is_success() {
            return;
        }
    }
}

async fn decode(envelope: &[u8]) -> Result<Option<StoredResponse>, StoreError> {
    let record = Forged::new(&key(), fingerprint()).with_response(envelope);
    let entry = record.store().await.get(&key().storage_key()).await;
    StoredResponse::from_entry(&entry.unwrap().unwrap())
}

fn encoded_length(fields: &HeaderMap) -> usize {
    let lengths = fields
        .iter()
        .map(|(name, value)| 2 + name.as_str().len() + 4 + value.len());
    lengths.sum::<usize>() + 2
}

async fn as_a_response(input: &[u8]) {
    drop(decode(input).await);

    let sealed = envelope(b"", input);
    // A CRC is sure to see a changed byte, but only likely to see a changed length.
    for damaged in neighbours(&sealed, b"\0\x01\xff") {
        let is_changed = damaged.len() == sealed.len() && damaged != sealed;
        assert!(decode(&damaged).await.is_err() || !is_changed);
    }

    match decode(&sealed).await {
        Ok(Some(StoredResponse::Whole {
            headers,
            body,
            trailers,
            ..
        })) => {
            let head = 3 + encoded_length(&headers) + trailers.as_ref().map_or(0, encoded_length);
            assert_eq!(body, input[head..]);
        }
        Ok(response) => assert!(response.is_some() && input.len() <= 3),
        // This payload is valid, so the target fails if its checksum is not the library's.
        Err(_) => assert_ne!(input, b"\x03"),
    }
}
