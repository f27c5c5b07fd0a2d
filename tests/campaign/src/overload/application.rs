use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use axum::{Router, body::Body, extract::Request, routing::post};
use tokio::sync::watch;
use tower::ServiceExt;
use tower_idempotency::{IDEMPOTENCY_KEY, IDEMPOTENCY_REPLAYED, Idempotency, IdempotencyLayer};

/// What the handlers of every process share.
#[derive(Clone, Default)]
pub(super) struct Handlers {
    starts: Arc<Mutex<HashMap<String, u32>>>,
    /// The handler of a key that starts with `slow` waits until this is true.
    pub(super) finish: watch::Sender<bool>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Answer {
    Ran,
    Replayed,
    Refused(u16),
}

#[derive(Clone)]
pub(super) struct Application(Router);

impl Handlers {
    pub(super) fn behind(&self, layer: IdempotencyLayer) -> Application {
        let handlers = self.clone();
        let handler = async move |idempotency: Idempotency| {
            let key = idempotency.key();
            *(handlers.starts.lock().unwrap().entry(key.to_owned())).or_default() += 1;
            if key.starts_with("slow") {
                handlers
                    .finish
                    .subscribe()
                    .wait_for(|it| *it)
                    .await
                    .unwrap();
            }
            "charged"
        };
        Application(
            Router::new()
                .route("/", post(handler).layer(layer))
                .with_state(()),
        )
    }

    pub(super) fn starts(&self, key: &str) -> u32 {
        self.starts.lock().unwrap().get(key).copied().unwrap_or(0)
    }

    pub(super) fn keys_run_twice(&self) -> usize {
        let starts = self.starts.lock().unwrap();
        starts.values().filter(|count| **count > 1).count()
    }

    pub(super) async fn until_started(&self, key: &str) {
        while self.starts(key) == 0 {
            tokio::time::sleep(std::time::Duration::from_millis(5)).await;
        }
    }
}

impl Application {
    pub(super) fn send(
        &self,
        key: &str,
        body: &'static str,
    ) -> impl Future<Output = Answer> + use<> {
        let request = Request::post("/").header(IDEMPOTENCY_KEY, key);
        let response = self
            .0
            .clone()
            .oneshot(request.body(Body::from(body)).unwrap());
        async {
            let response = response.await.unwrap();
            match response.status().as_u16() {
                200 if response.headers().contains_key(IDEMPOTENCY_REPLAYED) => Answer::Replayed,
                200 => Answer::Ran,
                status => Answer::Refused(status),
            }
        }
    }
}
