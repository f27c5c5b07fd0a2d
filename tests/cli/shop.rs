//! An application whose requests can be left unfinished, for alice.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_idempotency::{IDEMPOTENCY_KEY, Idempotency, IdempotencyLayer, Scope, Step, Steps};

use crate::fixture::{Fixture, HOUR};

/// What the checkout's steps return.
pub(crate) const RESULT: &str = "card s3cret";

/// The name and the key of each handler and step that started.
#[derive(Clone, Default)]
pub(crate) struct Started(Arc<Mutex<Vec<(String, String)>>>);

impl Started {
    fn add(&self, name: &str, key: &str) {
        self.0.lock().unwrap().push((name.into(), key.into()));
    }

    fn keys(&self, name: &str) -> Vec<String> {
        let started = self.0.lock().unwrap();
        let named = started.iter().filter(|(known, _)| known == name);
        named.map(|(_, key)| key.clone()).collect()
    }

    pub(crate) fn count(&self, name: &str) -> usize {
        self.keys(name).len()
    }

    /// The downstream key of `handler`, or a step's key.
    pub(crate) fn key(&self, name: &str) -> String {
        self.keys(name).remove(0)
    }
}

pub(crate) struct Shop {
    pub(crate) started: Started,
    pub(crate) layer: IdempotencyLayer,
    pub(crate) path: &'static str,
    pub(crate) first_step: &'static str,
}

impl Shop {
    pub(crate) fn new(app: &Fixture) -> Self {
        let scope = Scope::user(|_| Some("alice".to_owned()));
        Self {
            started: Started::default(),
            layer: IdempotencyLayer::new(app.store.clone(), scope).store_timeout(HOUR),
            path: "/orders?coupon=hunter2",
            first_step: "order",
        }
    }

    /// An ordinary request, whose handler answers 200.
    pub(crate) async fn order(&self, key: &str) -> Response<Bytes> {
        self.send(self.layer.clone(), key, |_| async { 200 }).await
    }

    /// Leaves an ordinary request abandoned.
    pub(crate) async fn abandon_order(&self, key: &str) {
        let layer = self.layer.clone().max_run_time(Duration::from_millis(300));
        self.send(layer, key, |_| std::future::pending()).await;
    }

    /// The first step ends, `receipt` only starts, `charge` starts on a retry, and it answers `status`.
    pub(crate) async fn checkout(&self, key: &str, status: u16) -> Response<Bytes> {
        let (started, first) = (self.started.clone(), self.first_step);
        let handler = move |steps: Option<Steps>| {
            let (steps, started) = (steps.unwrap(), started.clone());
            let work = move |name: &'static str| {
                let started = started.clone();
                async move |step: Step| {
                    started.add(name, step.key());
                    let result = (name == first).then(|| RESULT.to_owned());
                    result.ok_or(BoxError::from("no answer"))
                }
            };
            async move {
                steps.run(first, work(first)).await.unwrap();
                if steps.once("receipt", work("receipt")).await.is_ok() {
                    steps.run("charge", work("charge")).await.unwrap_err();
                }
                status
            }
        };
        (self.send(self.layer.clone().resumable(), key, handler)).await
    }

    async fn send<F: Future<Output = u16> + Send + 'static>(
        &self,
        layer: IdempotencyLayer,
        key: &str,
        work: impl Fn(Option<Steps>) -> F + Clone + Send + 'static,
    ) -> Response<Bytes> {
        let started = self.started.clone();
        let handler = service_fn(move |request: Request<_>| {
            let idempotency: &Idempotency = request.extensions().get().unwrap();
            started.add("handler", &idempotency.downstream_key());
            let status = work(request.extensions().get().cloned());
            async {
                let response = Response::builder().status(status.await);
                Ok::<_, Infallible>(response.body(Full::<Bytes>::default()).unwrap())
            }
        });
        let request = Request::put(self.path).header(IDEMPOTENCY_KEY, key);
        let request = request.body(Full::<Bytes>::default()).unwrap();
        let response = layer.layer(handler).oneshot(request).await.unwrap();
        let (head, body) = response.into_parts();
        Response::from_parts(head, body.collect().await.unwrap().to_bytes())
    }
}
