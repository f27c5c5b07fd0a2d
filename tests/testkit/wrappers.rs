//! A store gets steps, routes, listing, resolving and erasing with no code of its own.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use http::{Request, Response, StatusCode};
use http_body_util::BodyExt;
use tower::{Layer, ServiceExt, service_fn};
use tower_idempotency::{
    IdempotencyLayer, MemoryStore, Scope, StepError, Steps, Store, StoredStep,
    store::{Filter, Forget, KeyState, StoreAdmin},
};

use crate::{
    flawed::FlawedStore,
    map::MapStore,
    network::{Remote, Weather},
};

/// A checkout that charges in a step, and then answers with the status in its `status` header.
async fn runs_a_shop(store: impl Store + Clone) {
    let charges = &Arc::new(AtomicUsize::new(0));
    let layer = &IdempotencyLayer::new(store.clone(), Scope::global()).resumable();
    let send = async |key: &str, status: u16| {
        let charges = charges.clone();
        let checkout = service_fn(move |request: Request<_>| {
            let steps = request.extensions().get::<Steps>().unwrap().clone();
            let charges = charges.clone();
            async move {
                let charge = async |_| Ok::<_, StepError>(charges.fetch_add(1, SeqCst) + 1);
                let charge = steps.run("charge", charge).await.unwrap();
                Response::builder()
                    .status(status)
                    .body(format!("charge {charge}"))
            }
        });
        let request = Request::post("/checkout").header("idempotency-key", key);
        let request = request.body(String::new()).unwrap();
        let (head, body) = layer
            .layer(checkout)
            .oneshot(request)
            .await
            .unwrap()
            .into_parts();
        let body = body.collect().await.unwrap().to_bytes();
        (head.status, String::from_utf8(body.into()).unwrap())
    };
    let entry = async |key: &str| {
        let page = store
            .list(&Filter::new().with_key(key), None)
            .await
            .unwrap();
        let [entry] = page.entries.try_into().unwrap();
        entry
    };

    let paid = |charge| (StatusCode::CREATED, format!("charge {charge}"));
    assert_eq!(send("paid", 201).await, paid(1));
    assert_eq!(send("paid", 200).await, paid(1));
    assert_eq!(send("resumed", 503).await.0, 503);
    assert_eq!(send("resumed", 201).await, paid(2));

    send("resolved", 503).await;
    let seen = entry("resolved").await;
    assert_eq!(seen.record.state(), KeyState::Abandoned);
    assert_eq!(seen.route.as_deref(), Some("POST /checkout"));
    let [step] = StoredStep::from_entry(&seen).unwrap().try_into().unwrap();
    assert_eq!((&*step.name, step.result), ("charge", Some("3".into())));
    let resolved = tower_idempotency::resolve(&store, &seen, Response::new("by hand"));
    assert!(resolved.await.unwrap());
    assert_eq!(send("resolved", 201).await.1, "by hand");

    let key = entry("paid").await.key.storage_key();
    assert!(store.erase(&key).await.unwrap());
    assert!(send("paid", 201).await.1.contains("response_erased"));
    assert!(store.forget(&key, Forget::Always).await.unwrap());
    assert_eq!(send("paid", 201).await, paid(4));
    store.check_health().await.unwrap();
}

#[tokio::test]
async fn pointers_keep_everything() {
    runs_a_shop(Arc::new(MemoryStore::new()) as Arc<dyn Store>).await;
    runs_a_shop(Box::new(MemoryStore::new())).await;
    let boxed: Box<dyn Store> = Box::new(FlawedStore::new(None));
    assert!(Store::abilities(&Arc::new(boxed)).fence.is_some());
}

#[tokio::test]
async fn a_wrapper_keeps_everything() {
    runs_a_shop(Arc::new(Remote::new(MemoryStore::new(), Weather::Fine, 0))).await;
}

#[tokio::test]
async fn the_manuals_store_gets_everything() {
    runs_a_shop(Arc::new(MapStore::default())).await;
}

#[test]
fn the_map_store_is_the_manuals() {
    let (_, store) = include_str!("map.rs").split_once("\n\n").unwrap();
    let manual = include_str!("../../docs/custom-stores.md");
    assert!(manual.contains(&store.replace("pub(crate) ", "")));
}
