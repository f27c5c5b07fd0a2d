//! The application that writes the fixtures and later opens them. Each call meets a new instance.

use std::time::Duration;

use axum::{
    Router,
    body::{Body, to_bytes},
    response::IntoResponse,
    routing::post,
};
use http::{Extensions, Request, Response, StatusCode};
use tower::ServiceExt;
use tower_idempotency::{
    Idempotency, IdempotencyLayer, OnAbandoned, Rejection, Scope,
    job::{self, Job, JobError, Jobs},
    store::{Caller, Entry, ScopedKey, StorageKey, StoreError},
};

use crate::{
    cases::{Case, Ending, RESOLUTION},
    handler::{Handler, MAX_RESPONSE, Start},
    sites::{SharedStore, Site},
};

pub(crate) const CENTURY: Duration = Duration::from_hours(100 * 365 * 24);

#[cfg(feature = "encryption")]
pub(crate) fn keyring() -> tower_idempotency::Keyring {
    tower_idempotency::Keyring::new([7; 32])
}

pub(crate) fn storage_key(case: &Case) -> StorageKey {
    let caller = if case.is_job() {
        Caller::Job
    } else {
        Caller::User("ann")
    };
    ScopedKey::new("shop", caller, case.key).storage_key()
}

/// A request or a delivery, with the options of the instance that gets it.
#[derive(Clone, Copy)]
pub(crate) struct Call {
    pub(crate) case: Case,
    pub(crate) path: &'static str,
    pub(crate) body: &'static str,
    pub(crate) ending: Ending,
    pub(crate) ends_in: Option<&'static str>,
    pub(crate) skips_steps: bool,
    pub(crate) on_abandoned: OnAbandoned,
    pub(crate) is_resumable: bool,
    pub(crate) has_keyring: bool,
    pub(crate) lease: Duration,
    pub(crate) ttl: Duration,
}

impl Call {
    pub(crate) fn retry(case: Case) -> Self {
        Self {
            case,
            path: if case.is_resumable() {
                "/carts/7"
            } else {
                "/orders/7"
            },
            body: r#"{"item":"tea","count":2}"#,
            ending: Ending::Answers,
            ends_in: None,
            skips_steps: false,
            on_abandoned: OnAbandoned::Refuse,
            is_resumable: case.is_resumable(),
            has_keyring: case.is_encrypted(),
            lease: Duration::from_secs(60),
            ttl: CENTURY,
        }
    }

    fn has_steps(&self) -> bool {
        self.is_resumable && !self.skips_steps
    }
}

#[derive(Debug, PartialEq)]
pub(crate) enum Answer {
    Fresh(String),
    Replayed(String),
    /// With its detail.
    Refused(tower_idempotency::ErrorCode, String),
    /// The handler failed, or has yet to end.
    None,
}

#[derive(Clone)]
pub(crate) struct Shop {
    pub(crate) store: SharedStore,
    database: Option<String>,
}

impl Shop {
    pub(crate) async fn open(site: &dyn Site) -> Self {
        Self {
            store: site.connect(Duration::from_hours(1)).await,
            database: site.postgres_url().map(str::to_owned),
        }
    }

    /// Returns once the call's writes have landed, or its handler is stuck.
    pub(crate) async fn send(&self, call: Call) -> (Answer, Vec<Start>) {
        let handler = Handler::new(call.ending, call.ends_in, self.database.as_deref());
        let sent = if call.case.is_job() {
            tokio::spawn(deliver(self.store.clone(), call, handler.clone()))
        } else {
            tokio::spawn(request(self.store.clone(), call, handler.clone()))
        };
        let answer = tokio::select! {
            answer = sent => answer.unwrap(),
            () = handler.is_stuck.notified() => Answer::None,
        };
        (answer, handler.starts.lock().clone())
    }

    pub(crate) async fn resolve(&self, entry: &Entry) -> Result<bool, StoreError> {
        if entry.key.caller() == Caller::Job {
            return job::resolve(&self.store, entry, RESOLUTION).await;
        }
        tower_idempotency::resolve(&self.store, entry, created(RESOLUTION.to_owned())).await
    }
}

fn created(body: String) -> Response<String> {
    let response = Response::builder().status(StatusCode::CREATED);
    response.header("location", "/orders/7").body(body).unwrap()
}

async fn request(store: SharedStore, call: Call, handler: Handler) -> Answer {
    let layer = layer(store, call);
    let handle = post(
        async move |idempotency: Idempotency, extensions: Extensions| {
            #[cfg(feature = "postgres")]
            if let Some(mut transaction) =
                extensions.get::<tower_idempotency::Transaction>().cloned()
            {
                let mut connection = transaction.connection().await.unwrap();
                let write = sqlx::query("SELECT pg_current_xact_id()::text");
                write.execute(&mut *connection).await.unwrap();
            }
            let steps = extensions.get().filter(|_| call.has_steps());
            let (attempt, key) = (idempotency.attempt(), idempotency.downstream_key());
            match handler.run(attempt, key, steps).await {
                Ok(body) => created(body).into_response(),
                Err(_) if call.is_resumable => StatusCode::BAD_GATEWAY.into_response(),
                Err(_) => StatusCode::TOO_MANY_REQUESTS.into_response(),
            }
        },
    );
    let app = Router::new()
        .route("/orders/{id}", handle.clone())
        .route("/carts/{id}", handle)
        .route_layer(layer.clone());
    let request = Request::post(format!("{}?gift=yes", call.path))
        .header("idempotency-key", call.case.key)
        .header("content-type", "application/json")
        .body(Body::from(call.body));
    let answer = tokio::spawn(async { read(app.oneshot(request.unwrap()).await.unwrap()).await });
    let answer = answer.await;
    layer.drain().await;
    if call.ending == Ending::Panics {
        return Answer::None;
    }
    answer.unwrap()
}

fn layer(store: SharedStore, call: Call) -> IdempotencyLayer {
    let layer = IdempotencyLayer::new(store, Scope::user(|_| Some("ann".to_owned())))
        .namespace("shop")
        .max_response_body(MAX_RESPONSE)
        .on_abandoned(call.on_abandoned)
        .lock_timeout(call.lease)
        .resume_within(CENTURY)
        .keep_unfinished(call.ttl)
        .ttl(call.ttl);
    let layer = match call.has_keyring {
        #[cfg(feature = "encryption")]
        true => layer.encrypt(keyring()),
        _ => layer,
    };
    match call.case.work {
        _ if call.is_resumable => layer.resumable(),
        #[cfg(feature = "postgres")]
        crate::cases::Work::Transfer => {
            layer.transaction(tower_idempotency::Isolation::ReadCommitted)
        }
        _ => layer,
    }
}

async fn read(response: Response<Body>) -> Answer {
    let (head, body) = response.into_parts();
    let body = String::from_utf8(to_bytes(body, usize::MAX).await.unwrap().into()).unwrap();
    if let Some(rejection) = head.extensions.get::<Rejection>() {
        return Answer::Refused(rejection.code(), rejection.detail().to_owned());
    }
    if head.status != StatusCode::CREATED {
        return Answer::None;
    }
    assert_eq!(head.headers["location"], "/orders/7");
    if head.headers.contains_key("idempotency-replayed") {
        Answer::Replayed(body)
    } else {
        Answer::Fresh(body)
    }
}

async fn deliver(store: SharedStore, call: Call, handler: Handler) -> Answer {
    let jobs = Jobs::new(store, "shop")
        .on_abandoned(call.on_abandoned)
        .lock_timeout(call.lease)
        .resume_within(CENTURY)
        .keep_unfinished(call.ttl)
        .ttl(call.ttl);
    let mut jobs = match call.has_keyring {
        #[cfg(feature = "encryption")]
        true => jobs.encrypt(keyring()),
        _ => jobs,
    };
    if call.is_resumable {
        jobs = jobs.resumable();
    }
    let work = move |job: Job| async move {
        let steps = call.has_steps().then(|| job.steps());
        (handler.run(job.attempt(), job.downstream_key(), steps)).await
    };
    let consumer = jobs.clone();
    let ran = tokio::spawn(async move { consumer.run(call.case.key, call.body, work).await }).await;
    jobs.drain().await;
    match ran {
        Ok(Ok(ran)) if ran.replayed() => Answer::Replayed(ran.into_value()),
        Ok(Ok(ran)) => Answer::Fresh(ran.into_value()),
        Ok(Err(JobError::Refused { code, detail, .. })) => Answer::Refused(code, detail.to_owned()),
        _ => Answer::None,
    }
}
