//! Requests, answers and handlers that the tests share.

mod faulty;
#[path = "../../support/forged.rs"]
pub(crate) mod forged;
#[path = "../../support/operation.rs"]
mod operation;

pub(crate) use faulty::{Fault, FaultyStore};
pub(crate) use forged::Forged;
pub(crate) use operation::Operation;

use std::{
    convert::Infallible,
    fmt::Debug,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use axum::{
    Router,
    body::Body,
    extract::Request,
    response::{IntoResponse, Response},
    routing::any,
};
use bytes::Bytes;
use http::{HeaderMap, StatusCode, request};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tokio::{sync::mpsc, task::JoinHandle};
use tower::{BoxError, ServiceExt};
use tower_idempotency::{
    IdempotencyLayer, MemoryStore, Scope,
    store::{Entry, Filter, StoreAdmin},
};

pub(crate) const SECOND: Duration = Duration::from_secs(1);

pub(crate) fn layer() -> IdempotencyLayer {
    IdempotencyLayer::new(MemoryStore::new(), Scope::global())
}

pub(crate) fn keyed(key: &str) -> request::Builder {
    Request::post("/").header("idempotency-key", key.as_bytes())
}

pub(crate) trait WithBody {
    fn with(self, body: impl Into<Body>) -> Request;
}

impl WithBody for request::Builder {
    fn with(self, body: impl Into<Body>) -> Request {
        self.body(body.into()).unwrap()
    }
}

/// The request that most tests send and retry.
pub(crate) fn payment() -> Request {
    keyed("k").with("pay")
}

/// Under paused time, returns once every other task has gone as far as it can.
pub(crate) async fn settle_down() {
    tokio::time::sleep(Duration::from_millis(1)).await;
}

/// Every page of the store's listing.
pub(crate) async fn entries(store: &MemoryStore) -> Vec<Entry> {
    let (mut entries, mut cursor) = (Vec::new(), None);
    loop {
        let page = store.list(&Filter::new(), cursor.as_ref()).await.unwrap();
        entries.extend(page.entries);
        let Some(next) = page.next else {
            return entries;
        };
        cursor = Some(next);
    }
}

/// Counts a handler's starts.
#[derive(Clone, Default)]
pub(crate) struct Starts(Arc<AtomicUsize>);

impl Starts {
    pub(crate) fn start(&self) -> usize {
        self.0.fetch_add(1, SeqCst) + 1
    }

    pub(crate) fn count(&self) -> usize {
        self.0.load(SeqCst)
    }
}

/// A router with one handler under the layer.
#[derive(Clone)]
pub(crate) struct App {
    pub(crate) router: Router,
    starts: Starts,
}

impl App {
    /// `handler` gets the number of its start, from 1.
    pub(crate) fn new<F, Fut>(layer: IdempotencyLayer, handler: F) -> Self
    where
        F: Fn(usize, Request) -> Fut + Clone + Send + Sync + 'static,
        Fut: Future<Output: IntoResponse> + Send + 'static,
    {
        let starts = Starts::default();
        let counter = starts.clone();
        let route = any(move |request: Request| handler(counter.start(), request));
        let router = Router::new().fallback_service(route).layer(layer);
        Self { router, starts }
    }

    /// Answers 201 with `charge <start>`.
    pub(crate) fn charging(layer: IdempotencyLayer) -> Self {
        Self::new(layer, async |start, _| charge(start))
    }

    /// The same, after `delay`.
    pub(crate) fn slow(layer: IdempotencyLayer, delay: Duration) -> Self {
        Self::new(layer, move |start, _| async move {
            tokio::time::sleep(delay).await;
            charge(start)
        })
    }

    pub(crate) fn starts(&self) -> usize {
        self.starts.count()
    }

    pub(crate) async fn head(&self, request: Request) -> Response {
        self.router.clone().oneshot(request).await.unwrap()
    }

    pub(crate) async fn send(&self, request: Request) -> Answer {
        Answer::read(self.head(request).await).await
    }

    /// Sends from another task, and returns once that has gone as far as it can.
    pub(crate) async fn begin(&self, request: Request) -> JoinHandle<Answer> {
        let app = self.clone();
        let task = tokio::spawn(async move { app.send(request).await });
        settle_down().await;
        task
    }
}

pub(crate) fn charge(start: usize) -> (StatusCode, String) {
    (StatusCode::CREATED, format!("charge {start}"))
}

/// A response, read to its end.
#[derive(Debug)]
pub(crate) struct Answer {
    pub(crate) status: StatusCode,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Bytes,
    pub(crate) trailers: Option<HeaderMap>,
}

impl Answer {
    pub(crate) async fn read(response: Response<impl http_body::Body<Error: Debug>>) -> Self {
        let (head, body) = response.into_parts();
        let collected = body.collect().await.unwrap();
        Self {
            status: head.status,
            headers: head.headers,
            trailers: collected.trailers().cloned(),
            body: collected.to_bytes(),
        }
    }

    pub(crate) fn is_replay(&self) -> bool {
        (self.headers.get("idempotency-replayed")).is_some_and(|value| value == "true")
    }

    #[track_caller]
    pub(crate) fn assert_fresh(&self, body: &str) {
        assert!(self.body == body && !self.is_replay(), "{self:?}");
    }

    #[track_caller]
    pub(crate) fn assert_replay(&self, body: &str) {
        assert!(self.body == body && self.is_replay(), "{self:?}");
    }

    /// Checks the whole problem document, and returns it.
    #[track_caller]
    pub(crate) fn assert_error(&self, status: u16, code: &str) -> serde_json::Value {
        assert_eq!(self.status, status, "{self:?}");
        assert_eq!(self.headers["content-type"], "application/problem+json");
        let problem: serde_json::Value = serde_json::from_slice(&self.body).unwrap();
        assert_eq!(problem["code"], code);
        assert_eq!(self.headers["idempotency-error"], code);
        assert_eq!(problem["status"], status);
        assert!(problem["type"].as_str().unwrap().ends_with(code));
        assert!(problem["title"].is_string() && problem["detail"].is_string());
        assert_eq!(
            self.headers.contains_key("retry-after"),
            [409, 503].contains(&status)
        );
        problem
    }
}

/// The producing end of a streamed body. Dropping it ends the stream.
pub(crate) struct Producer(mpsc::UnboundedSender<Result<Frame<Bytes>, BoxError>>);

impl Producer {
    pub(crate) fn with_body() -> (Self, Body) {
        let (sender, mut receiver) = mpsc::unbounded_channel();
        let frames = futures_util::stream::poll_fn(move |cx| receiver.poll_recv(cx));
        (Self(sender), Body::new(StreamBody::new(frames)))
    }

    pub(crate) fn send(&self, data: &'static str) {
        self.0.send(Ok(Frame::data(data.into()))).unwrap();
    }

    pub(crate) fn fail(self) {
        self.0.send(Err("the source broke".into())).unwrap();
    }
}

/// A body of unknown size whose frames are all ready.
pub(crate) fn chunked(frames: impl IntoIterator<Item = Frame<Bytes>>) -> Body {
    let frames: Vec<_> = frames.into_iter().map(Ok::<_, Infallible>).collect();
    Body::new(StreamBody::new(futures_util::stream::iter(frames)))
}

pub(crate) fn fields(pairs: &[(&'static str, &'static str)]) -> HeaderMap {
    let parse = |(name, value): &(&str, &str)| (name.parse().unwrap(), value.parse().unwrap());
    pairs.iter().map(parse).collect()
}
