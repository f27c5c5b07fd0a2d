//! Routes behind the layer, for the tests that need real records.

use std::{
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use axum::{Router, body::Body, extract::Path, response::Response, routing::post};
use http::{HeaderMap, Request, StatusCode};
use tokio::sync::Notify;
use tower::{BoxError, ServiceExt};
use tower_idempotency::{IdempotencyLayer, OnAbandoned, RedisStore, Scope, Steps};

use crate::support::HOUR;

/// Its routes would run an abandoned key again, so a lease that is misread shows.
pub(crate) struct Shop {
    pub(crate) layer: IdempotencyLayer,
    app: Router,
    store: RedisStore,
    handlers: Arc<Handlers>,
}

#[derive(Default)]
struct Handlers {
    starts: AtomicUsize,
    steps: AtomicUsize,
    hanging: Notify,
}

impl Handlers {
    async fn answer(&self, headers: &HeaderMap) -> StatusCode {
        self.starts.fetch_add(1, Ordering::Relaxed);
        if headers.contains_key("hang") {
            self.hanging.notify_one();
            pending().await
        } else if headers.contains_key("fail") {
            StatusCode::BAD_GATEWAY
        } else {
            StatusCode::OK
        }
    }
}

impl Shop {
    pub(crate) fn new(store: RedisStore) -> Self {
        Self::instance(store, Arc::default())
    }

    fn instance(store: RedisStore, handlers: Arc<Handlers>) -> Self {
        let layer = IdempotencyLayer::new(store.clone(), Scope::user(|_| Some("ann".to_owned())))
            .namespace("shop")
            .lock_timeout(HOUR);
        let [plain, sized, refuse, stepping] = [(); 4].map(|()| Arc::clone(&handlers));
        let plain = async move |headers| plain.answer(&headers).await;
        let sized =
            async move |Path(bytes), headers| (sized.answer(&headers).await, vec![7_u8; bytes]);
        let refuse = async move |headers| {
            refuse.answer(&headers).await;
            StatusCode::UNAUTHORIZED
        };
        let stepping =
            async move |Path((count, bytes)): Path<(u32, usize)>, headers, steps: Steps| {
                for number in 0..count {
                    let work = async |_| {
                        stepping.steps.fetch_add(1, Ordering::Relaxed);
                        Ok::<_, BoxError>("x".repeat(bytes))
                    };
                    if steps.run(&number.to_string(), work).await.is_err() {
                        return StatusCode::INTERNAL_SERVER_ERROR;
                    }
                }
                stepping.answer(&headers).await
            };
        let app = Router::new()
            .route("/plain", post(plain))
            .route("/bytes/{bytes}", post(sized))
            .route("/refuse", post(refuse))
            .route_layer(layer.clone().on_abandoned(OnAbandoned::Rerun))
            .route(
                "/steps/{count}/{bytes}",
                post(stepping).layer(layer.clone().resumable()),
            );
        Self {
            layer,
            app,
            store,
            handlers,
        }
    }

    pub(crate) async fn send(&self, path: &str, key: &str) -> StatusCode {
        self.request(path, key, "answer").await.status()
    }

    /// A layer remembers a key for a while, so only another is sure to ask the store at once.
    pub(crate) fn another(&self) -> Self {
        Self::instance(self.store.clone(), Arc::clone(&self.handlers))
    }

    pub(crate) async fn leave_running(&self, path: &str, key: &str) {
        tokio::spawn(self.another().request(path, key, "hang"));
        self.handlers.hanging.notified().await;
    }

    pub(crate) async fn leave_suspended(&self, path: &str, key: &str) {
        assert_eq!(self.request(path, key, "fail").await.status(), 502);
    }

    /// How many handlers got as far as their answer.
    pub(crate) fn starts(&self) -> usize {
        self.handlers.starts.load(Ordering::Relaxed)
    }

    pub(crate) fn steps_run(&self) -> usize {
        self.handlers.steps.load(Ordering::Relaxed)
    }

    fn request(&self, path: &str, key: &str, act: &str) -> impl Future<Output = Response> + use<> {
        let request = Request::post(path).header("idempotency-key", key);
        let request = request.header(act, "yes").body(Body::empty()).unwrap();
        let response = self.app.clone().oneshot(request);
        async { response.await.unwrap() }
    }
}
