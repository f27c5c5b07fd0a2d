//! The requests behind each store's fixture of version 2, and what their retries must get for ever.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Router,
    body::{Body, to_bytes},
    http::{Request, Response, StatusCode},
    routing::post,
};
use futures_util::future::BoxFuture;
use tower::{BoxError, ServiceExt};
use tower_idempotency::{
    Idempotency, IdempotencyLayer, Once, Scope, Step, StepResult, Steps, Store, StoredStep,
    store::{Filter, KeyState, StoreAdmin},
};

/// The work of a transaction step, which only PostgreSQL has.
pub(crate) type Transaction =
    Arc<dyn Fn(Step) -> BoxFuture<'static, Result<StepResult<String>, BoxError>> + Send + Sync>;

/// A checkout whose steps each return their key, so that the stored results also pin the keys.
#[derive(Clone)]
pub(crate) struct Checkout {
    order: Option<Transaction>,
    started: Arc<Mutex<Vec<&'static str>>>,
}

impl Checkout {
    pub(crate) fn new(order: Option<Transaction>) -> Self {
        let started = Arc::default();
        Self { order, started }
    }

    /// Leaves a suspended and a completed resumable record, and an ordinary one on a named route.
    pub(crate) async fn write(&self, store: impl Store + Clone) {
        for (route, key, status) in [
            ("checkout", "suspended", StatusCode::BAD_GATEWAY),
            ("checkout", "completed", StatusCode::CREATED),
            ("notes", "ordinary", StatusCode::OK),
        ] {
            let app = self.app(store.clone(), status);
            if route == "checkout" {
                // Format 2 let the same attempt go on after a step that gave no answer.
                assert_eq!(send(&app, route, key).await.status(), 500);
            }
            assert_eq!(send(&app, route, key).await.status(), status);
        }
    }

    /// Checks what an operator sees.
    pub(crate) async fn assert_lists(&self, store: impl StoreAdmin) {
        let page = store.list(&Filter::new(), None).await.unwrap();
        assert_eq!((page.entries.len(), page.unreadable.len()), (3, 0));
        let entry = |key| page.entries.iter().find(|it| it.key.key() == key).unwrap();

        let ordinary = entry("ordinary");
        assert_eq!(ordinary.route.as_deref(), Some("POST /carts/{id}/notes"));
        assert_eq!(ordinary.steps, None);

        for (key, state) in [
            ("suspended", KeyState::Abandoned),
            ("completed", KeyState::Completed),
        ] {
            let entry = entry(key);
            let is_old = entry.steps.as_ref().unwrap()[0].name.starts_with(b"=");
            let attempt = if is_old { 1 } else { 2 };
            assert_eq!(
                (entry.record.state(), entry.record.attempt()),
                (state, attempt)
            );
            assert_eq!(entry.route.as_deref(), Some("POST /carts/{id}/checkout"));
            let steps = StoredStep::from_entry(entry).unwrap();
            let names = Vec::from_iter(steps.iter().map(|step| &step.name));
            let order = self.order.iter().map(|_| "order");
            assert_eq!(
                names,
                Vec::from_iter(order.chain(["charge", "text", "reçu"]))
            );
            for step in steps {
                let result = (step.name != "text").then(|| format!("{:?}", step.key).into());
                assert_eq!(step.result, result, "{step:?}");
            }
        }
    }

    /// Retries every request against a handler that would answer otherwise.
    pub(crate) async fn assert_resumes(&self, store: impl Store + Clone) {
        let entries = store.list(&Filter::new(), None).await.unwrap().entries;
        let entry = |key| entries.iter().find(|it| it.key.key() == key).unwrap();
        let results = |key| {
            let [order, charge, receipt] =
                ["order", "charge", "reçu"].map(|name| entry(key).step_key(name).unwrap());
            let order = self.order.as_ref().map_or("-", |_| &order);
            format!("{order} {charge} unknown {receipt}")
        };
        let app = self.app(store, StatusCode::ACCEPTED);

        for (route, key, status, is_replay, body) in [
            (
                "notes",
                "ordinary",
                200,
                true,
                entry("ordinary").downstream_key(),
            ),
            ("checkout", "completed", 201, true, results("completed")),
            ("checkout", "suspended", 202, false, results("suspended")),
            ("checkout", "suspended", 202, true, results("suspended")),
        ] {
            let retry = send(&app, route, key).await;
            assert_eq!((retry.status().as_u16(), retry.body()), (status, &body));
            let replayed = retry.headers().contains_key("idempotency-replayed");
            assert_eq!(replayed, is_replay, "{key}");
        }
        assert_eq!(*self.started.lock().unwrap(), ["handler"]);
    }

    fn app(&self, store: impl Store, status: StatusCode) -> Router {
        // The fixture's keys were first claimed long ago.
        let century = Duration::from_hours(100 * 365 * 24);
        let layer = IdempotencyLayer::new(store, Scope::user(|_| Some("zoë".to_owned())))
            .namespace("fixture")
            .resume_within(century)
            .ttl(century);
        let this = self.clone();
        let checkout = async move |steps| match this.run(steps).await {
            Ok(body) => (status, body),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()),
        };
        let note = async move |it: Idempotency| (status, it.downstream_key().to_string());
        Router::new()
            .route("/carts/{id}/notes", post(note).layer(layer.clone()))
            .route(
                "/carts/{id}/checkout",
                post(checkout).layer(layer.resumable()),
            )
    }

    async fn run(&self, steps: Steps) -> Result<String, BoxError> {
        let start = |name| self.started.lock().unwrap().push(name);
        let work = |name| {
            move |step: Step| {
                start(name);
                let key = (name != "text").then(|| step.key().to_owned());
                std::future::ready(key.ok_or(BoxError::from("no answer")))
            }
        };
        start("handler");
        let mut order = "-".to_owned();
        if let Some(transaction) = &self.order {
            let write = |step| {
                start("order");
                transaction(step)
            };
            order = steps.transaction("order", write).await?;
        }
        let charge = steps.run("charge", work("charge")).await?;
        let text = match steps.once("text", work("text")).await? {
            Once::Done(key) => key,
            Once::Unknown => "unknown".into(),
        };
        let receipt = steps.once("reçu", work("reçu")).await?.known()?;
        Ok(format!("{order} {charge} {text} {receipt}"))
    }
}

async fn send(app: &Router, route: &str, key: &str) -> Response<String> {
    let request = Request::post(format!("/carts/7/{route}?b=2&a=1"))
        .header("idempotency-key", key)
        .header("content-type", "application/json");
    let request = request.body(Body::from(r#"{"amount":2000,"currency":"usd"}"#));
    let response = app.clone().oneshot(request.unwrap()).await.unwrap();
    let (head, body) = response.into_parts();
    let body = to_bytes(body, 1000).await.unwrap();
    Response::from_parts(head, String::from_utf8(body.into()).unwrap())
}
