//! When a resumer tries: beside live requests, on a store that keeps failing, and at an undo that has failed.
#![cfg(feature = "axum")]

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use axum::{Router, body::Body, routing::post};
use bytes::Bytes;
use futures_util::future::join_all;
use http::{Request, StatusCode};
use tokio::{
    sync::Mutex,
    time::{Instant, sleep},
};
use tower::{BoxError, ServiceExt};
use tower_idempotency::{
    IDEMPOTENCY_KEY, Idempotency, IdempotencyLayer, Keep, MemoryStore, Scope, StepError, Steps,
    Store,
    store::{
        Abilities, Cursor, Row, Rows, Scan, StorageKey, StoreError, Version, Write, Written,
        async_trait,
    },
};

const MINUTE: Duration = Duration::from_mins(1);
const QUERY: Duration = Duration::from_millis(10);
const BACKLOG: u32 = 400;
/// The database has time for as many queries as the backlog needs.
const TURN: Duration = QUERY.saturating_mul(BACKLOG);

fn layer(store: impl Store) -> IdempotencyLayer {
    let layer = IdempotencyLayer::new(store, Scope::global());
    (layer.namespace("shop").resumable()).keep_request(Keep::new())
}

async fn send(app: &Router, key: String, body: &str) -> StatusCode {
    let request = Request::post("/").header(IDEMPOTENCY_KEY, key);
    let request = request.body(Body::from(body.to_owned())).unwrap();
    app.clone().oneshot(request).await.unwrap().status()
}

/// A shop with a backlog, whose database runs one query at a time.
struct Shop {
    layer: IdempotencyLayer,
    app: Router,
    resumed: Arc<AtomicUsize>,
    keys: AtomicUsize,
}

impl Shop {
    async fn new() -> Self {
        let (layer, resumed) = (layer(MemoryStore::new()), Arc::<AtomicUsize>::default());
        let (database, counter) = (Arc::new(Mutex::new(())), resumed.clone());
        let checkout = async move |steps: Steps, body: String| {
            let order = steps.run("order", async |step| {
                if body == "fails" && !step.unattended() {
                    return Err(BoxError::from("no answer"));
                }
                let _only_query = database.lock().await;
                sleep(QUERY).await;
                counter.fetch_add(step.unattended().into(), SeqCst);
                Ok(())
            });
            order.await.or(Err(StatusCode::BAD_GATEWAY))
        };
        let app = Router::new().route("/", post(checkout).layer(layer.clone()));
        for key in 0..BACKLOG {
            assert_eq!(send(&app, format!("left-{key}"), "fails").await, 502);
        }
        sleep(MINUTE).await;
        let keys = AtomicUsize::new(0);
        Self {
            layer,
            app,
            resumed,
            keys,
        }
    }

    /// How many requests so many callers get through in a turn.
    async fn serve(&self, callers: usize) -> usize {
        let (end, before) = (Instant::now() + TURN, self.keys.load(SeqCst));
        let caller = async |_| {
            while Instant::now() < end {
                let key = self.keys.fetch_add(1, SeqCst).to_string();
                assert_eq!(send(&self.app, key, "").await, 200);
            }
        };
        join_all((0..callers).map(caller)).await;
        self.keys.load(SeqCst) - before
    }
}

#[tokio::test(start_paused = true)]
async fn live_requests_keep_most_of_their_rate_and_the_backlog_still_shrinks() {
    for callers in [2, 8, 64] {
        let shop = Shop::new().await;
        let alone = shop.serve(callers).await;
        let resumer = tokio::spawn(shop.layer.resumer(shop.app.clone()).run());
        let beside = shop.serve(callers).await;
        let resumed = shop.resumed.load(SeqCst);
        let counts = format!("{callers} callers: {beside} of {alone}, and {resumed} resumed");
        assert!(beside * 10 >= alone * 8, "{counts}");
        assert!(resumed * 40 >= alone, "{counts}");
        shop.layer.drain().await;
        resumer.await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn a_resumer_with_no_live_requests_beside_it_never_rests() {
    let (shop, began) = (Shop::new().await, Instant::now());
    let tried = shop.layer.resumer(shop.app.clone()).run_once().await;
    assert_eq!((tried.unwrap(), began.elapsed()), (BACKLOG as usize, TURN));
}

#[tokio::test(start_paused = true)]
async fn an_undo_that_fails_is_tried_again_before_it_is_too_late() {
    let layer = layer(MemoryStore::new()).resume_within(10 * MINUTE);
    let voids = Arc::<AtomicUsize>::default();
    let counter = voids.clone();
    let checkout = async move |steps: Steps| {
        let no_answer = || Err::<(), BoxError>("no answer".into());
        let error = steps
            .run("charge", async |_| no_answer())
            .await
            .unwrap_err();
        if !error.downcast_ref().is_some_and(StepError::is_overdue) {
            return StatusCode::BAD_GATEWAY;
        }
        let void = async |_| match counter.fetch_add(1, SeqCst) {
            0 | 1 => no_answer(),
            _ => Ok(()),
        };
        let voided = steps.undo().run("void", void).await;
        voided.map_or(StatusCode::BAD_GATEWAY, |()| StatusCode::FAILED_DEPENDENCY)
    };
    let app = Router::new().route("/", post(checkout).layer(layer.clone()));
    assert_eq!(send(&app, "key".into(), "").await, 502);
    tokio::spawn(layer.resumer(app.clone()).run());
    sleep(60 * MINUTE).await;
    assert_eq!(voids.load(SeqCst), 3);
    assert_eq!(send(&app, "key".into(), "").await, 424);
}

/// Every second scan fails.
#[derive(Debug, Default)]
struct Flaky {
    store: MemoryStore,
    scans: AtomicUsize,
    /// Writes then land, and are not acknowledged.
    lacks_replica: Arc<AtomicBool>,
    /// So many of the next reads fail.
    failing_reads: Arc<AtomicUsize>,
}

#[async_trait]
impl Store for Flaky {
    async fn read(&self, key: &StorageKey) -> Result<Option<(Row, Vec<Bytes>)>, StoreError> {
        match (self.failing_reads).fetch_update(SeqCst, SeqCst, |it| it.checked_sub(1)) {
            Ok(_) => Err(StoreError::unavailable("it is down")),
            Err(_) => self.store.read(key).await,
        }
    }

    async fn write(
        &self,
        key: &StorageKey,
        expected: Option<Version>,
        write: &Write,
    ) -> Result<Written, StoreError> {
        let written = self.store.write(key, expected, write).await;
        if self.lacks_replica.load(SeqCst) {
            return Err(StoreError::unavailable("no replica answered"));
        }
        written
    }

    async fn scan(
        &self,
        scan: Scan,
        after: Option<&Cursor>,
        limit: usize,
    ) -> Result<Rows, StoreError> {
        if matches!(scan, Scan::Due(_)) && self.scans.fetch_add(1, SeqCst) % 2 == 1 {
            return Err(StoreError::unavailable("it is down"));
        }
        self.store.scan(scan, after, limit).await
    }

    fn abilities(&self) -> Abilities<'_> {
        self.store.abilities()
    }
}

#[tokio::test(start_paused = true)]
async fn a_sweep_goes_on_after_an_outage_so_failing_keys_starve_no_other() {
    // The back-off is then so short that each key is due in every sweep.
    let layer = layer(Flaky::default()).resume_within(MINUTE);
    let resumed = Arc::new(Mutex::new(HashSet::new()));
    let keys = resumed.clone();
    let checkout = async move |steps: Steps, attempt: Idempotency, number: String| {
        let _failed = steps
            .run("charge", async |_| Err::<(), BoxError>("no answer".into()))
            .await;
        if attempt.attempt() > 1 {
            keys.lock().await.insert(number);
        }
        StatusCode::BAD_GATEWAY
    };
    let app = Router::new().route("/", post(checkout).layer(layer.clone()));
    for key in 0..250 {
        assert_eq!(send(&app, key.to_string(), &key.to_string()).await, 502);
    }
    tokio::spawn(layer.resumer(app).run());
    sleep(8 * MINUTE).await;
    assert_eq!(resumed.lock().await.len(), 250);
}

#[tokio::test(start_paused = true)]
async fn tries_that_the_store_does_not_acknowledge_do_not_hold_a_key() {
    let store = Flaky::default();
    let (lacks_replica, layer) = (store.lacks_replica.clone(), layer(store));
    let checkout = async |steps: Steps| {
        let charge = steps.run("charge", async |step| {
            step.unattended()
                .then_some(())
                .ok_or(BoxError::from("no answer"))
        });
        charge.await.or(Err(StatusCode::BAD_GATEWAY))
    };
    let app = Router::new().route("/", post(checkout).layer(layer.clone()));
    assert_eq!(send(&app, "key".into(), "").await, 502);
    lacks_replica.store(true, SeqCst);
    tokio::spawn(layer.resumer(app.clone()).run());
    sleep(300 * MINUTE).await;
    lacks_replica.store(false, SeqCst);
    sleep(120 * MINUTE).await;
    assert_eq!(send(&app, "key".into(), "").await, 200);
}

#[tokio::test(start_paused = true)]
async fn a_hold_outlasts_an_outage_so_an_unprotected_handler_runs_once() {
    let store = Flaky::default();
    let (failing_reads, layer) = (store.failing_reads.clone(), layer(store));
    let checkout = async |steps: Steps| {
        let charge = steps.run("charge", async |_| Err::<(), BoxError>("no answer".into()));
        charge.await.or(Err(StatusCode::BAD_GATEWAY))
    };
    let app = Router::new().route("/", post(checkout).layer(layer.clone()));
    assert_eq!(send(&app, "key".into(), "").await, 502);

    let runs = Arc::<AtomicUsize>::default();
    let counter = runs.clone();
    let unprotected = async move || {
        counter.fetch_add(1, SeqCst);
        failing_reads.store(5, SeqCst);
    };
    let without_layer = Router::new().route("/", post(unprotected));
    tokio::spawn(layer.resumer(without_layer).run());
    sleep(300 * MINUTE).await;
    assert_eq!(runs.load(SeqCst), 1);
}
