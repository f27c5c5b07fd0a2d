//! Sends the kept requests of unfinished records through the application again.

use std::{fmt, future::poll_fn, panic::AssertUnwindSafe, pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{
    FutureExt,
    future::{BoxFuture, Either, select},
};
use http::{Request, Response, StatusCode};
use http_body::Body;
use http_body_util::{BodyExt, Full};
use prost::Message;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until},
};
use tower::Service;
use tracing::Instrument;

use super::{
    options::Options,
    resume::{KeptRequest, Resumption},
};
use crate::{
    engine::Due,
    record::{CENTURY, Try, keyring::Keyring},
    store::{Cursor, StorageKey, StoreError, StoreErrorKind},
};

/// An instance sweeps this often, or every `after` if that is less.
const LONGEST_INTERVAL: Duration = Duration::from_mins(1);
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);

type Application = dyn Fn(Request<Bytes>) -> BoxFuture<'static, Sent> + Send + Sync;

enum Sent {
    No,
    Failed,
    /// The response has ended.
    Answered(StatusCode),
}

/// Finishes requests that began a step, and whose client never came back.
///
/// [`IdempotencyLayer::resumer`](crate::IdempotencyLayer::resumer) makes it. Run one on every instance:
/// they need no leader. The client's later retry gets the resumer's response as a replay.
#[derive(Clone)]
#[must_use = "it does nothing until it is run"]
pub struct Resumer {
    /// For each namespace, the options of its routes that keep requests.
    namespaces: Vec<Arc<[Arc<Options>]>>,
    send: Arc<Application>,
    after: Duration,
    concurrency: usize,
}

impl Resumer {
    #[track_caller]
    pub(super) fn new<'a, S, B>(routes: impl Iterator<Item = &'a Arc<Options>>, service: S) -> Self
    where
        S: Service<Request<Full<Bytes>>, Response = Response<B>, Future: Send>
            + Clone
            + Send
            + Sync
            + 'static,
        B: Body + Send + 'static,
    {
        let mut routes = Vec::from_iter(
            routes
                .filter(|it| it.keep.is_some() && !it.is_exempt)
                .cloned(),
        );
        assert!(
            !routes.is_empty(),
            "a resumer needs a layer or a route with `keep_request`"
        );
        // A namespace's first route sets the back-off, which must suit the shortest `resume_within`.
        routes.sort_by_key(|it| (it.namespace.clone(), it.engine.settings.resume_within()));
        Self {
            namespaces: routes
                .chunk_by(|a, b| a.namespace == b.namespace)
                .map(Arc::from)
                .collect(),
            send: Arc::new(move |request| Box::pin(send(service.clone(), request))),
            after: Duration::from_mins(1),
            concurrency: 8,
        }
    }

    /// How long a key is left to its client before the first try. The default is one minute. Later tries
    /// back off from that, up to an hour or an eighth of `resume_within`, whichever is less.
    pub fn after(mut self, after: Duration) -> Self {
        self.after = after.min(CENTURY);
        self
    }

    /// How many requests this instance resumes at once. The default is 8, and the least is 1.
    ///
    /// While the layer or its clones get live requests, the resumer rests between tries, so that it has
    /// about a twentieth of the requests in progress. A rest lasts at most a second.
    pub fn concurrency(mut self, requests: usize) -> Self {
        self.concurrency = requests.max(1);
        self
    }

    /// Sweeps until the layer [drains](crate::IdempotencyLayer::drain).
    pub async fn run(self) {
        let mut tries = JoinSet::new();
        let mut position = Position::default();
        let sweeps = async {
            loop {
                if let Err(error) = self.sweep(&mut position, &mut tries, &mut 0).await {
                    tracing::warn!(%error, "could not look for requests to resume");
                    if error.kind() != StoreErrorKind::Unavailable {
                        position = Position::default();
                    }
                }
                tokio::time::sleep(self.after.clamp(SHORTEST_INTERVAL, LONGEST_INTERVAL)).await;
            }
        };
        self.unless_draining(sweeps).await;
        tries.join_all().await;
    }

    /// Tries each request that is due, waits for them, and returns how many it tried.
    ///
    /// # Errors
    ///
    /// If the store cannot be scanned.
    pub async fn run_once(&self) -> Result<usize, StoreError> {
        let (mut tries, mut tried) = (JoinSet::new(), 0);
        let swept = self
            .unless_draining(self.sweep(&mut Position::default(), &mut tries, &mut tried))
            .await;
        tried += tries
            .join_all()
            .await
            .iter()
            .filter(|it| it.was_due)
            .count();
        swept.transpose().map(|_| tried)
    }

    async fn unless_draining<T>(&self, future: impl Future<Output = T>) -> Option<T> {
        let draining = pin!(self.namespaces[0][0].engine.until_draining());
        match select(draining, pin!(future)).await {
            Either::Left(_) => None,
            Either::Right((output, _)) => Some(output),
        }
    }

    /// It does not wait for the last tries, so one that hangs holds up no other.
    async fn sweep(
        &self,
        position: &mut Position,
        tries: &mut JoinSet<Tried>,
        tried: &mut usize,
    ) -> Result<(), StoreError> {
        while let Some(routes) = self.namespaces.get(position.namespace) {
            let (
                Options {
                    engine, namespace, ..
                },
                cursor,
            ) = (&*routes[0], &mut position.cursor);
            loop {
                let (keys, next) = engine.due(namespace, self.after, cursor.as_ref()).await?;
                for key in keys {
                    while tries.len() >= self.concurrency {
                        if let Some(Ok(ended)) = tries.join_next().await {
                            *tried += usize::from(ended.was_due);
                            if let Some(end) = ended.rests_until {
                                sleep_until(end).await;
                            }
                        }
                    }
                    let (routes, send) = (Arc::clone(routes), Arc::clone(&self.send));
                    let (after, places) = (self.after, self.concurrency);
                    tries.spawn(async move {
                        let pace = routes[0].engine.pace();
                        let was_due = try_key(&routes, &*send, key, after).await;
                        let rests_until = pace.rests_until(places, was_due);
                        Tried {
                            was_due,
                            rests_until,
                        }
                    });
                }
                *cursor = next;
                if cursor.is_none() {
                    break;
                }
            }
            position.namespace += 1;
        }
        position.namespace = 0;
        Ok(())
    }
}

/// Where a sweep goes on after an outage. If it began again, a store that often fails would starve
/// the last keys.
#[derive(Default)]
struct Position {
    namespace: usize,
    cursor: Option<Cursor>,
}

struct Tried {
    was_due: bool,
    /// When its place may go to the next key, if not at once.
    rests_until: Option<Instant>,
}

/// Whether the key was due.
async fn try_key(
    routes: &[Arc<Options>],
    send: &Application,
    key: StorageKey,
    after: Duration,
) -> bool {
    let Options {
        engine, namespace, ..
    } = &*routes[0];
    let due = match engine.begin_try(&key, namespace, after).await {
        Ok(Some(due)) => due,
        Ok(None) => return false,
        Err(error) => {
            tracing::warn!(%error, id = %key, "could not begin to resume a request");
            return false;
        }
    };
    let span = tracing::info_span!("resumer", key = due.key.key());
    let ending = resume(routes, send, &due).instrument(span).await;
    if let Err(error) = engine.end_try(&due.key, ending).await {
        tracing::warn!(%error, key = due.key.key(), "could not note the end of a resumer's try");
    }
    true
}

async fn resume(routes: &[Arc<Options>], send: &Application, due: &Due) -> Try {
    let failed = Try::Ends { was_overdue: false };
    let (mut request, resumption) = match open(routes, due) {
        Ok(opened) => opened,
        Err(error) => {
            tracing::error!(%error, "cannot resume a request");
            return failed;
        }
    };
    request.extensions_mut().insert(resumption.clone());
    // `max_run_time` covers neither what is outside the layer nor a response that is not stored.
    let longest =
        |it: &Arc<Options>| it.engine.settings.max_run_time + 4 * it.engine.settings.store_timeout;
    let limit = routes.iter().map(longest).max().unwrap_or_default();
    let answer = AssertUnwindSafe(async { send(request).await }).catch_unwind();
    let status = match tokio::time::timeout(limit, answer).await {
        Ok(Ok(Sent::No)) => {
            tracing::error!(
                "cannot resume a request, since the resumer's service failed to get ready"
            );
            return failed;
        }
        Ok(Ok(Sent::Answered(status))) => Some(status.as_u16()),
        Ok(Ok(Sent::Failed) | Err(_)) => None,
        Err(_) => {
            tracing::error!("a resumed request had not ended after `max_run_time`");
            None
        }
    };
    match status {
        _ if resumption.has_met_layer() => {
            return Try::Ends {
                was_overdue: resumption.was_overdue(),
            };
        }
        Some(401) => tracing::error!(
            "a resumed request got 401 before it met the layer: it has no credentials, so give the \
             resumer the routes without their authentication, and keep the user with `Keep::extension`"
        ),
        Some(404 | 405) => tracing::error!(
            status,
            "a resumed request found no route: give the resumer that route, under the same prefix"
        ),
        _ => {
            tracing::error!(
                status,
                "a resumed request was answered by something other than the layer: give the resumer \
                 the routes with this layer, and without their authentication"
            );
            return Try::WentAstray;
        }
    }
    failed
}

fn open(routes: &[Arc<Options>], due: &Due) -> Result<(Request<Bytes>, Resumption), StoreError> {
    let encrypts =
        |route: &Arc<Options>| route.engine.keyring.as_ref().is_some_and(Keyring::encrypts);
    if due.is_in_clear() && routes.iter().all(encrypts) {
        return Err(StoreError::unreadable(
            "it is in clear, so anyone who can write to the store could have made it up",
        ));
    }
    let opened = routes
        .iter()
        .map(|route| due.request(&route.engine))
        .reduce(Result::or);
    let malformed = || StoreError::unreadable("its kept request is malformed");
    let kept = KeptRequest::decode(opened.ok_or_else(malformed)??).map_err(|_| malformed())?;
    let request = kept.to_request().ok_or_else(malformed)?;
    Ok((request, Resumption::new(due.key.clone(), due.route(), kept)))
}

async fn send<S, B>(mut service: S, request: Request<Bytes>) -> Sent
where
    S: Service<Request<Full<Bytes>>, Response = Response<B>>,
    B: Body,
{
    if poll_fn(|cx| service.poll_ready(cx)).await.is_err() {
        return Sent::No;
    }
    let Some(response) = service.call(request.map(Full::new)).await.ok() else {
        return Sent::Failed;
    };
    let (head, body) = response.into_parts();
    // The key is settled by the time that the body ends.
    let mut body = pin!(body);
    while body.frame().await.is_some_and(|frame| frame.is_ok()) {}
    // gRPC says the same under HTTP 200.
    Sent::Answered(
        match head
            .headers
            .get("grpc-status")
            .map(http::HeaderValue::as_bytes)
        {
            Some(b"16") => StatusCode::UNAUTHORIZED,
            Some(b"12") => StatusCode::NOT_FOUND,
            _ => head.status,
        },
    )
}

impl fmt::Debug for Resumer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Resumer")
            .field("after", &self.after)
            .field("concurrency", &self.concurrency)
            .finish_non_exhaustive()
    }
}
