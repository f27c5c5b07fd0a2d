//! The stored form of a response, which every later version must read.

use axum::{body::Body, response::Response};
use http_body::Frame;
use tower::{Layer, ServiceExt, service_fn};
use tower_idempotency::{
    Idempotency, IdempotencyLayer, Keep, MemoryStore, OnAbandoned, Scope, Store, StoredResponse,
    store::{Caller, Entry, Filter, Fingerprint, ScopedKey, StoreAdmin},
};

use crate::support::*;

type Respond = fn() -> Response;

async fn entry_after(respond: Respond) -> Entry {
    let store = MemoryStore::new();
    let layer = IdempotencyLayer::new(store.clone(), Scope::global()).max_response_body(9);
    let service = layer.layer(service_fn(move |_| async move { Ok::<_, ()>(respond()) }));
    let _ = tokio::spawn(service.oneshot(payment())).await;
    store
        .list(&Filter::new(), None)
        .await
        .unwrap()
        .entries
        .remove(0)
}

fn created() -> Response {
    let head = Response::builder().status(201).header("a", "bc");
    head.body(Body::from("ok")).unwrap()
}

/// An app whose key `k` holds this, and which would run if anything let it.
async fn holding(record: Forged) -> App {
    let store = record.store().await;
    let layer = IdempotencyLayer::new(store, Scope::global()).on_abandoned(OnAbandoned::Rerun);
    App::charging(layer.run_unprotected_when_store_is_down(true))
}

#[tokio::test]
async fn each_kind_of_record_has_its_golden_bytes() {
    let cases: [(Respond, &str); _] = [
        (created, "01 00 00c9 000161 000000026263 0000 6f6b"),
        (
            || Response::new(chunked([Frame::trailers(fields(&[("t", "1")]))])),
            "01 01 00c8 0000 000174 0000000131 0000",
        ),
        (|| Response::new("over the limit".into()), "01 02 00c8"),
        (|| panic!("boom"), "01 03"),
    ];
    for (respond, golden) in cases {
        let entry = entry_after(respond).await;
        let mut expected = hex::decode(golden.replace(' ', "")).unwrap();
        let key = entry.key.storage_key();
        let covered = [
            key.as_bytes(),
            entry.record.fingerprint().as_bytes(),
            &expected,
        ]
        .concat();
        expected.extend(crc32fast::hash(&covered).to_be_bytes());
        assert_eq!(entry.record.response().unwrap(), &expected, "{golden}");
        assert!(StoredResponse::from_entry(&entry).unwrap().is_some());
    }
}

fn showing_its_downstream_key(layer: IdempotencyLayer) -> App {
    App::new(layer, async |_, request| {
        let idempotency: &Idempotency = request.extensions().get().unwrap();
        idempotency.downstream_key()
    })
}

#[tokio::test(start_paused = true)]
async fn downstream_key_never_changes_and_differs_for_the_keys_next_request() {
    // Computed from `docs/formats.md` by a separate program.
    let golden = "61400550-6b00-8c0b-87f9-4fabcc0d34a5";
    let app = showing_its_downstream_key(layer().ttl(SECOND));
    app.send(payment()).await.assert_fresh(golden);
    tokio::time::sleep(2 * SECOND).await;
    let other = app.send(keyed("k").with("other")).await;
    assert!(other.status == 200 && other.body != golden);
    tokio::time::sleep(2 * SECOND).await;
    app.send(payment()).await.assert_fresh(golden);
}

#[tokio::test]
async fn record_with_a_first_version_fingerprint_matches_its_retry_and_keeps_its_downstream_key() {
    let key = ScopedKey::new("", Caller::Global, "k");
    let first = "01d2bd8071179fe6f7e0c9c61c27f6e219ce6e1719ec771ad8ee651655d2ac8507";
    let first = Fingerprint::from_bytes(&hex::decode(first).unwrap()).unwrap();
    let old = Forged::new(&key, first);
    // Field 22, which says that format 1 or 2 has used the key.
    let store = old.store_as(old.head(&[0xb0, 1, 1]), Vec::new()).await;
    let layer = IdempotencyLayer::new(store.clone(), Scope::global());
    let app = showing_its_downstream_key(layer.on_abandoned(OnAbandoned::Rerun));
    let retry = || {
        keyed("k")
            .uri("/a%3ab%7E?i[][id]=1&i[][n]=2&i[][id]=3")
            .with("")
    };
    // The first half of the SHA-256 of `0:6:global0:1:k`, with the bits of a version 8 UUID.
    let golden = "a2c64f79-7491-8c6a-9016-caff127c671f";
    app.send(payment()).await.assert_error(422, "key_reused");
    app.send(retry()).await.assert_fresh(golden);
    app.send(retry()).await.assert_replay(golden);
    assert_eq!(entries(&store).await[0].downstream_key(), golden);
}

#[tokio::test]
async fn record_with_any_byte_changed_or_missing_gives_503_and_no_run() {
    let entry = entry_after(created).await;
    let sound = entry.record.response().unwrap();
    let app = holding(Forged::like(&entry).with_response(sound)).await;
    app.send(payment()).await.assert_replay("ok");
    for index in 0..sound.len() {
        let mut changed = sound.to_vec();
        changed[index] ^= 0x40;
        for damaged in [changed.into(), sound.slice(..index)] {
            let app = holding(Forged::like(&entry).with_response(&damaged)).await;
            for request in [payment(), keyed("k").with("other")] {
                app.send(request)
                    .await
                    .assert_error(503, "store_unavailable");
            }
            assert_eq!(app.starts(), 0);
        }
    }
}

#[tokio::test]
async fn fingerprint_from_a_newer_version_gives_503_and_no_run() {
    let entry = entry_after(created).await;
    let open = Forged::new(&entry.key, Fingerprint::new(3, [0; 32]));
    let done = open.clone().with_response(entry.record.response().unwrap());
    for record in [open, done] {
        let app = holding(record).await;
        app.send(payment())
            .await
            .assert_error(503, "store_unavailable");
        assert_eq!(app.starts(), 0);
    }
}

/// The payload in an envelope in clear.
fn payload(envelope: &[u8]) -> String {
    hex::encode(&envelope[1..envelope.len() - 4])
}

#[tokio::test]
async fn variant_and_extension_have_their_golden_bytes() {
    let store = MemoryStore::new();
    let layer = IdempotencyLayer::new(store.clone(), Scope::global()).replay_extension::<u8>("n");
    let app = App::new(layer, async |_, _| {
        let head = Response::builder().header("vary", "x").extension(7_u8);
        head.body(Body::from_stream(futures_util::stream::empty::<
            Result<String, String>,
        >()))
        .unwrap()
    });
    app.send(keyed("k").header("x", "a/b; q=1, c").with(""))
        .await;
    // The digest is the first half of the SHA-256 of `a/b;q=1;\rc;\r\n`.
    let golden = "06 c327607e3353abd54ea6eb71664ff2b9 00  07 00016e 0000000137  00 00c8 000476617279 0000000178 0000";
    let entry = entries(&store).await.remove(0);
    assert_eq!(
        payload(entry.record.response().unwrap()),
        golden.replace(' ', "")
    );
}

#[tokio::test(start_paused = true)]
async fn kept_request_has_its_golden_bytes() {
    let store = MemoryStore::new();
    let keep = Keep::new()
        .header("h".parse().unwrap())
        .extension::<u8>("n");
    let layer = IdempotencyLayer::new(store.clone(), Scope::global()).namespace("");
    let request = keyed("k").header("h", "v").extension(7_u8).with("pay");
    App::slow(layer.keep_request(keep), SECOND)
        .begin(request)
        .await;
    let key = ScopedKey::new("", Caller::Global, "k").storage_key();
    let (_, entries) = store.read(&key).await.unwrap().unwrap();
    let digest = "4c4a5d6f24814b4903f6c7df9466271611839496f6c05fc0971a7440be274a0c";
    let golden = format!(
        "0a04504f5354 12012f 1a060a0168120176 22060a016e120137 2a03706179 322101{digest} 322102{digest}"
    );
    // The entry's name, and the length of its value.
    let envelope = entries[0].strip_prefix(b"\x0a\x01R\x12\x69").unwrap();
    assert_eq!(payload(envelope), golden.replace(' ', ""));
}
