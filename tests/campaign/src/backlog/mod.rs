//! What a resumer costs: when it has nothing to do, and when it has very much.

mod idle;
mod work_off;

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{
    Router,
    body::{Body, to_bytes},
    http::{Request, StatusCode},
    routing::post,
};
use tower::ServiceExt;
use tower_idempotency::{
    IDEMPOTENCY_KEY, Idempotency, IdempotencyLayer, Keep, Resumer, Scope, StepError, Steps, Store,
};

/// A checkout of two steps, in this process.
#[derive(Clone)]
struct Shop {
    layer: IdempotencyLayer,
    app: Router,
}

/// How often a resumer has run the second step of each checkout that was left.
struct Orders(Vec<AtomicUsize>);

impl Shop {
    fn new(store: impl Store, orders: Arc<Orders>) -> Self {
        let layer = IdempotencyLayer::new(store, Scope::global()).namespace("shop");
        let layer = layer.resumable().keep_request(Keep::new());
        // A body with a number has its first attempt fail between the steps.
        let checkout = async move |steps: Steps, attempt: Idempotency, body: String| {
            steps
                .run("charge", async |_| Ok::<_, StepError>(()))
                .await?;
            let left = body.parse::<usize>().ok();
            if left.is_some() && attempt.attempt() == 1 {
                return Ok(StatusCode::BAD_GATEWAY);
            }
            let order =
                async |_| Ok::<_, StepError>(left.map(|it| orders.0[it].fetch_add(1, Relaxed)));
            steps.run("order", order).await?;
            Ok::<_, StepError>(StatusCode::OK)
        };
        let app = Router::new().route("/", post(checkout).layer(layer.clone()));
        Self { layer, app }
    }

    async fn send(&self, key: String, body: String) -> StatusCode {
        let request = Request::post("/").header(IDEMPOTENCY_KEY, key);
        let request = request.body(Body::from(body)).unwrap();
        let response = self.app.clone().oneshot(request).await.unwrap();
        let status = response.status();
        to_bytes(response.into_body(), usize::MAX).await.unwrap();
        status
    }

    async fn finish_one(&self) {
        let key = rand::random::<u128>().to_string();
        assert_eq!(self.send(key, String::new()).await, StatusCode::OK);
    }

    async fn leave(&self, number: usize) {
        let status = self.send(format!("left-{number}"), number.to_string());
        assert_eq!(status.await, StatusCode::BAD_GATEWAY);
    }

    fn resumer(&self) -> Resumer {
        (self.layer.resumer(self.app.clone())).after(Duration::from_secs(1))
    }
}

impl Orders {
    fn new(left: usize) -> Arc<Self> {
        Arc::new(Self((0..left).map(|_| AtomicUsize::new(0)).collect()))
    }

    fn total(&self) -> usize {
        self.0.iter().map(|runs| runs.load(Relaxed)).sum()
    }
}
