//! One process of an application, whichever version of the library it has.

use std::sync::{Arc, Mutex};

use axum::{
    Router,
    body::{Body, to_bytes},
    http::{HeaderMap, Request, StatusCode},
};
use tokio::{
    runtime::Runtime,
    sync::Notify,
    task::{JoinHandle, spawn_blocking},
};
use tower::ServiceExt;

/// How a handler ends. It travels in a header, which is no part of the fingerprint.
#[derive(Clone, Copy)]
pub(super) enum Ending {
    Status(u16),
    /// It waits for [`Running::finish`], and then answers 201.
    Paused,
}

#[derive(Debug, PartialEq)]
pub(super) enum Answer {
    Ran(u16, String),
    Replayed(u16, String),
    /// By the layer, with this code.
    Refused(String),
}

impl Answer {
    pub(super) fn ran(body: &str) -> Self {
        Self::Ran(201, body.into())
    }

    pub(super) fn replayed(body: &str) -> Self {
        Self::Replayed(201, body.into())
    }

    pub(super) fn refused(code: &str) -> Self {
        Self::Refused(code.into())
    }
}

/// What the handlers of one instance share.
#[derive(Default)]
pub(super) struct Handlers {
    started: Mutex<Vec<&'static str>>,
    paused: Notify,
    may_go_on: Notify,
}

impl Handlers {
    pub(super) fn start(&self, name: &'static str) {
        self.started.lock().unwrap().push(name);
    }

    pub(super) async fn end(&self, request: &HeaderMap) -> StatusCode {
        let Some(status) = request.get("answer-with") else {
            self.paused.notify_one();
            self.may_go_on.notified().await;
            return StatusCode::CREATED;
        };
        StatusCode::from_bytes(status.as_bytes()).unwrap()
    }
}

/// It has a runtime of its own, so that it can end as a killed process does: with no further write.
pub(super) struct Instance {
    app: Router,
    handlers: Arc<Handlers>,
    runtime: Option<Runtime>,
}

impl Instance {
    pub(super) async fn start<F>(app: impl FnOnce(Arc<Handlers>) -> F) -> Self
    where
        F: Future<Output = Router> + Send + 'static,
    {
        let mut instance = Self {
            app: Router::new(),
            handlers: Arc::default(),
            runtime: Some(Runtime::new().unwrap()),
        };
        instance.app = (instance.spawn(app(instance.handlers.clone())).await).unwrap();
        instance
    }

    pub(super) fn send(&self, path: &str, key: &str, ending: Ending) -> JoinHandle<Answer> {
        let mut request = Request::post(format!("{path}?b=2&a=1"))
            .header("idempotency-key", key)
            .header("content-type", "application/json");
        if let Ending::Status(status) = ending {
            request = request.header("answer-with", status);
        }
        let request = request.body(Body::from(r#"{"amount": 20.0}"#)).unwrap();
        let response = self.app.clone().oneshot(request);
        self.spawn(async {
            let (head, body) = response.await.unwrap().into_parts();
            let body = String::from_utf8(to_bytes(body, 1000).await.unwrap().into()).unwrap();
            let json: serde_json::Value = serde_json::from_str(&body).unwrap_or_default();
            match json["code"].as_str() {
                Some(code) => Answer::refused(code),
                None if head.headers.contains_key("idempotency-replayed") => {
                    Answer::Replayed(head.status.as_u16(), body)
                }
                None => Answer::Ran(head.status.as_u16(), body),
            }
        })
    }

    /// The answer to a request whose handler, if it runs, answers 201.
    pub(super) async fn post(&self, path: &str, key: &str) -> Answer {
        self.send(path, key, Ending::Status(201)).await.unwrap()
    }

    /// Returns once the request's handler has paused, with the answer to come.
    pub(super) async fn pause_in(&self, path: &str, key: &str) -> Running {
        let mut answer = self.send(path, key, Ending::Paused);
        tokio::select! {
            () = self.handlers.paused.notified() => Running(answer, self.handlers.clone()),
            answer = &mut answer => panic!("the handler did not pause: {answer:?}"),
        }
    }

    /// Ends in the middle of a request.
    pub(super) async fn crash_in(mut self, path: &str, key: &str) {
        let _running = self.pause_in(path, key).await;
        let runtime = self.runtime.take();
        spawn_blocking(|| drop(runtime)).await.unwrap();
    }

    /// Shuts down cleanly, so that every write that it still owed has reached the store.
    pub(super) async fn stop(self) {
        let request = Request::post("/drain").body(Body::empty()).unwrap();
        let response = self.spawn(self.app.clone().oneshot(request)).await;
        assert_eq!(response.unwrap().unwrap().status(), StatusCode::OK);
    }

    /// Every handler and step that has started here, in order.
    pub(super) fn started(&self) -> Vec<&'static str> {
        self.handlers.started.lock().unwrap().clone()
    }

    fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<T> {
        self.runtime.as_ref().unwrap().spawn(task)
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

/// A request whose handler has paused.
pub(super) struct Running(JoinHandle<Answer>, Arc<Handlers>);

impl Running {
    pub(super) async fn finish(self) -> Answer {
        self.1.may_go_on.notify_one();
        self.0.await.unwrap()
    }
}
