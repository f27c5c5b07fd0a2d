//! The layer's own cost on the memory store: `cargo bench --bench layer --features encryption`.
#![allow(missing_docs, reason = "criterion's macros make public functions")]

mod workload;

use std::time::Duration;

use axum::{Router, extract::Request, routing::post};
use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use http_body_util::BodyExt;
use tokio::runtime::Runtime;
use tower::ServiceExt;
use tower_idempotency::{IDEMPOTENCY_REPLAYED, IdempotencyLayer, Keyring, MemoryStore, Scope};
use workload::{fresh_keys, json_of, payment, request, route};

fn layer() -> IdempotencyLayer {
    IdempotencyLayer::new(MemoryStore::new().max_bytes(usize::MAX), Scope::global())
}

/// Returns whether the answer was a replay.
async fn send(app: &Router, request: Request) -> bool {
    let (head, body) = app.clone().oneshot(request).await.unwrap().into_parts();
    assert!(head.status.is_success());
    body.collect().await.unwrap();
    head.headers.contains_key(IDEMPOTENCY_REPLAYED)
}

fn requests(criterion: &mut Criterion) {
    let runtime = Runtime::new().unwrap();
    let bare = route().with_state(());
    let app = route().layer(layer()).with_state(());
    let expiring = route()
        .layer(layer().ttl(Duration::from_secs(1)))
        .with_state(());
    let encrypting = layer().encrypt(Keyring::new([7; 32]));
    let private = route().layer(encrypting.ttl(Duration::from_secs(1)));
    let private_replays = route().layer(layer().encrypt(Keyring::new([7; 32])));
    let [private, private_replays] = [private, private_replays].map(|it| it.with_state(()));
    let stored = fresh_keys(1).next();
    runtime.block_on(send(&app, payment(stored)));
    runtime.block_on(send(&private_replays, payment(stored)));

    let mut group = criterion.benchmark_group("request");
    let cases: [(_, _, &dyn Fn() -> Option<u64>, _); _] = [
        ("bare route", &bare, &|| None, false),
        ("pass through", &app, &|| None, false),
        ("first", &expiring, &|| fresh_keys(1).next(), false),
        (
            "first, encrypted",
            &private,
            &|| fresh_keys(1).next(),
            false,
        ),
        ("replay", &app, &|| stored, true),
        ("replay, encrypted", &private_replays, &|| stored, true),
    ];
    for (name, app, key, is_replay) in cases {
        group.bench_function(name, |bencher| {
            let once = async || assert_eq!(send(app, payment(key())).await, is_replay);
            bencher.to_async(&runtime).iter(once);
        });
    }
}

/// Replays, whose cost is nearly all the fingerprint's.
fn fingerprints(criterion: &mut Criterion) {
    let runtime = Runtime::new().unwrap();
    let app = Router::new()
        .route("/payments", post(async || ()))
        .layer(layer());
    let mut group = criterion.benchmark_group("fingerprint");
    for (name, media_type, body) in [
        ("64 KiB of JSON", "application/json", json_of(64 << 10)),
        ("2 MiB of JSON", "application/json", json_of(2 << 20)),
        (
            "64 KiB of form",
            "application/x-www-form-urlencoded",
            "b=1+2&a=%41&".repeat(5461).into(),
        ),
        (
            "1 MiB of bytes",
            "application/octet-stream",
            vec![7; 1 << 20].into(),
        ),
    ] {
        let key = fresh_keys(1).next();
        let once = async || send(&app, request(key, media_type, body.clone())).await;
        runtime.block_on(once());
        group.throughput(Throughput::Bytes(body.len() as u64));
        group.bench_function(name, |bencher| {
            bencher
                .to_async(&runtime)
                .iter(async || assert!(once().await));
        });
    }
}

criterion_group!(benches, requests, fingerprints);
criterion_main!(benches);
