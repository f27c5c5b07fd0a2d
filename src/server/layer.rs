use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderName, Method, Response, response};
use ipnet::IpNet;
use tower::Layer;

use super::{
    extension::OptionsId, key_source::KeySource, options::Options, rejection::Rejection,
    scope::Scope, service::IdempotencyService,
};
use crate::{
    engine::{Engine, Settings, Unfinished, positive},
    fingerprint::FingerprintRules,
    record::{CENTURY, OnAbandoned},
    store::Store,
};

const NOT_BOTH: &str = "a route cannot have both `resumable` and the request `transaction`, whose \
    rollback would undo writes that a recorded step depends on: use `Steps::transaction`";

/// Runs the handler once for each idempotency key, and replays its response to retries.
///
/// Clones share the store and one [`drain`](Self::drain). To give a route its own options, call
/// the builders on a clone. A request must pass through one set of options only: where a
/// router-wide layer and a route's layer both meet a keyed request, an unchanged clone passes it on
/// and any other answers `misconfigured`.
///
/// Put authentication, rate limits, timeouts and compression outside this layer, because a replay
/// skips everything inside it.
///
/// ```
/// use std::time::Duration;
///
/// use axum::{Router, routing::post};
/// use tower_idempotency::{IdempotencyLayer, MemoryStore, Scope};
///
/// #[derive(Clone)]
/// struct UserId(u64);
///
/// let user = Scope::user(|request| request.extensions.get().map(|UserId(id)| id.to_string()));
/// let idempotent = IdempotencyLayer::new(MemoryStore::new(), user);
/// let strict = idempotent.clone().require_key(true).ttl(Duration::from_secs(600));
///
/// let app: Router = Router::new()
///     .route("/orders", post(async || "ordered").layer(idempotent))
///     .route("/payments", post(async || "charged").layer(strict));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct IdempotencyLayer {
    options: Arc<Options>,
}

impl IdempotencyLayer {
    /// A layer that keeps its records in `store`, with a separate set of keys for each `scope`.
    pub fn new(store: impl Store, scope: Scope) -> Self {
        let options = Arc::new(Options::new(Engine::new(store), scope));
        Self { options }
    }

    /// How long a response replays, counted from its completion. The default is 24 hours.
    ///
    /// # Panics
    ///
    /// If `ttl` is zero.
    #[track_caller]
    pub fn ttl(self, ttl: Duration) -> Self {
        let ttl = positive("IdempotencyLayer::ttl", ttl);
        self.with_settings(|settings| settings.ttl = ttl)
    }

    /// How long a claim outlives its process before it counts as abandoned. The default is 30
    /// seconds. It does not limit the handler: the lease is renewed while the handler runs.
    ///
    /// # Panics
    ///
    /// If `lock_timeout` is zero.
    #[track_caller]
    pub fn lock_timeout(self, lock_timeout: Duration) -> Self {
        let lock_timeout = positive("IdempotencyLayer::lock_timeout", lock_timeout);
        self.with_settings(|settings| settings.lock_timeout = lock_timeout)
    }

    /// Whose keys are kept apart. Replaces the scope given to [`new`](Self::new).
    pub fn scope(self, scope: Scope) -> Self {
        self.with(|options| options.scope = scope)
    }

    /// The header that carries the key. The default is `idempotency-key`.
    pub fn header(self, name: HeaderName) -> Self {
        self.key_from(KeySource::header(name))
    }

    /// Makes `source` the first place to look for the key, in place of the header.
    ///
    /// Use it when the key is in a form or a body. A browser or a proxy may add an
    /// `Idempotency-Key` header of its own, new for each try, and that must not win.
    pub fn key_from(self, source: KeySource) -> Self {
        self.with(|options| options.key_sources[0] = source)
    }

    /// Adds a place to look for the key when the earlier ones have none.
    ///
    /// A body that could hold the key has to be read, so it is subject to
    /// [`max_request_body`](Self::max_request_body) even if it turns out to hold none.
    pub fn or_key_from(self, source: KeySource) -> Self {
        self.with(|options| options.key_sources.push(source))
    }

    /// Whether a request without a key gets 400. By default it passes through.
    pub fn require_key(self, require: bool) -> Self {
        self.with(|options| options.require_key = require)
    }

    /// The methods to protect; others pass through untouched, and the first key on one logs a warning.
    ///
    /// The default is POST, PUT, PATCH and DELETE. A DELETE without a key passes even under
    /// [`require_key`](Self::require_key), unless this names DELETE.
    pub fn methods(self, methods: impl IntoIterator<Item = Method>) -> Self {
        self.with(|options| options.methods = Some(methods.into_iter().collect()))
    }

    /// Names a separate set of keys in the same store. The default is the empty name.
    ///
    /// Give each service its own from the start: a new name makes live keys new.
    pub fn namespace(self, namespace: &str) -> Self {
        self.with(|options| options.namespace = namespace.to_owned())
    }

    /// How long a duplicate waits for the first request's response before it gets 409. The default
    /// is not to wait. If the key is released meanwhile, one waiter runs.
    pub fn wait_for(self, wait_for: Duration) -> Self {
        self.with_settings(|settings| settings.wait_for = wait_for.min(CENTURY))
    }

    /// What a retry does when the key's claim is abandoned. The default is to refuse.
    pub fn on_abandoned(self, on_abandoned: OnAbandoned) -> Self {
        self.with_settings(|settings| settings.on_abandoned = on_abandoned)
    }

    /// Gives each request [`Steps`](crate::Steps), so that its retry resumes after a crash.
    ///
    /// A 5xx, a panic or an `Err` *suspends* the key: its steps stay, and the next retry resumes at
    /// once. So does a response that would release a key that has steps. After a crash a retry resumes
    /// once the lease has lapsed. A record is resumed only if it was claimed as resumable, and only
    /// within one [`ttl`](Self::ttl) of its first claim; else the answer is `outcome_unknown`.
    ///
    /// Such a route always requires a key, ignores [`on_abandoned`](Self::on_abandoned) and never
    /// [runs unprotected](Self::run_unprotected_when_store_is_down).
    ///
    /// # Panics
    ///
    /// If the layer has the request transaction.
    #[track_caller]
    pub fn resumable(self) -> Self {
        assert!(
            self.options.engine.settings.transaction.is_none(),
            "{NOT_BOTH}"
        );
        self.with_settings(|settings| settings.is_resumable = true)
    }

    /// Gives each request a [`Transaction`](crate::Transaction), whose writes commit only together with the stored
    /// response. With [`OnAbandoned::Rerun`](crate::OnAbandoned::Rerun) they then happen exactly
    /// once, through any crash.
    ///
    /// A response below 400 is buffered, stored in the transaction, committed, and only then sent.
    /// Anything else rolls back, unless it carries [`CommitOnError`](crate::CommitOnError). A request without a key gets
    /// the same transaction and no record.
    ///
    /// ```no_run
    /// use axum::{Router, http::StatusCode, routing::post};
    /// use tower_idempotency::{
    ///     IdempotencyLayer, Isolation, OnAbandoned, PostgresStore, Scope, Transaction,
    /// };
    ///
    /// async fn order(mut transaction: Transaction) -> StatusCode {
    ///     let insert = async {
    ///         let insert = sqlx::query("INSERT INTO orders DEFAULT VALUES");
    ///         insert.execute(&mut *transaction.connection().await?).await
    ///     };
    ///     insert.await.map_or(StatusCode::SERVICE_UNAVAILABLE, |_| StatusCode::CREATED)
    /// }
    ///
    /// fn app(store: PostgresStore, scope: Scope) -> Router {
    ///     let exactly_once = IdempotencyLayer::new(store, scope)
    ///         .transaction(Isolation::ReadCommitted)
    ///         .on_abandoned(OnAbandoned::Rerun)
    ///         // A failure has rolled back, so its retry may as well run.
    ///         .store_if(|response| !matches!(response.status.as_u16(), 401 | 405 | 429 | 500..));
    ///     Router::new().route("/orders", post(order).layer(exactly_once))
    /// }
    /// ```
    ///
    /// # Panics
    ///
    /// If the layer's store is not a [`PostgresStore`](crate::PostgresStore), or a wrapper that
    /// returns the [`Store::abilities`] of one, or if the layer is [resumable](Self::resumable).
    #[cfg(feature = "postgres")]
    #[track_caller]
    pub fn transaction(self, isolation: crate::Isolation) -> Self {
        assert!(
            self.options.engine.has_transactions(),
            "`IdempotencyLayer::transaction` needs a layer made with a `PostgresStore`, since the \
             response is stored in the handler's own transaction; a wrapper around one must \
             return its `Store::abilities`"
        );
        assert!(!self.options.engine.settings.is_resumable, "{NOT_BOTH}");
        self.with_settings(|settings| settings.transaction = Some(isolation))
    }

    /// Decides which responses are stored. For the others the key is released, and **a retry runs
    /// the handler again**.
    ///
    /// It replaces the default rule, which stores all but 401, 405 and 429 (in gRPC, `UNAUTHENTICATED`
    /// and `RESOURCE_EXHAUSTED` before the message was read). A panic or an `Err` is shown to it as a
    /// bare 500. A response with [`ReleaseKey`](super::ReleaseKey) is never stored.
    pub fn store_if(self, rule: impl Fn(&response::Parts) -> bool + Send + Sync + 'static) -> Self {
        self.with(|options| options.store_if = Some(Arc::new(rule)))
    }

    /// The largest body that a keyed request may have; a larger one gets 413. The default is 2 MiB.
    pub fn max_request_body(self, bytes: usize) -> Self {
        self.with(|options| options.max_request_body = bytes)
    }

    /// How much memory the buffered request bodies of the layer and its clones may take together. The
    /// default is 512 MiB, and it is never less than twice `max_request_body`.
    ///
    /// A body that does not fit gets 503 `overloaded`. Those over 64 KiB may fill only three
    /// quarters of it, and those up to 4 KiB are not counted, so small requests still get through.
    pub fn max_buffered_bytes(self, bytes: usize) -> Self {
        self.with(|options| options.max_buffered_bytes = bytes)
    }

    /// How long a body that is being buffered may send nothing. The default is 30 seconds, and the
    /// whole body may take 20 times as long. Then it gets 400 `request_unreadable`.
    ///
    /// With the `grpc` feature, a gRPC call has 5 seconds and 30 in all, whatever this says.
    ///
    /// # Panics
    ///
    /// If `timeout` is zero.
    #[track_caller]
    pub fn body_stall_timeout(self, timeout: Duration) -> Self {
        let timeout = positive("IdempotencyLayer::body_stall_timeout", timeout);
        self.with(|options| options.body_stall_timeout = timeout)
    }

    /// The largest response body to store. The default is 1 MiB. A larger one is delivered whole,
    /// and its retries get `response_not_stored`. It also limits the results of a request's steps together.
    pub fn max_response_body(self, bytes: usize) -> Self {
        self.with_settings(|settings| settings.max_stored_bytes = bytes)
    }

    /// How long the handler and its response body may take, from the claim. The default is 15
    /// minutes. Then the handler is dropped and its claim is abandoned.
    ///
    /// # Panics
    ///
    /// If `max_run_time` is zero.
    #[track_caller]
    pub fn max_run_time(self, max_run_time: Duration) -> Self {
        let max_run_time = positive("IdempotencyLayer::max_run_time", max_run_time);
        self.with_settings(|settings| settings.max_run_time = max_run_time)
    }

    /// How many keyed requests may be in progress, with those that wait and those whose client has
    /// left; more get 503. The default is 10,000.
    ///
    /// Each call starts a count of its own, shared by the clones made afterwards.
    pub fn max_in_flight(self, requests: usize) -> Self {
        self.with(|options| Arc::make_mut(&mut options.engine).limit_in_flight(requests))
    }

    /// How many of [`max_in_flight`](Self::max_in_flight) may be one caller's, with its duplicates
    /// that wait; more get 503. By default a user or an address may have half, and the global
    /// scope all.
    ///
    /// A caller is a user or an address, in all namespaces together. In the global scope it is a
    /// namespace. Each call starts a count of its own, shared by the clones made afterwards.
    pub fn max_in_flight_per_caller(self, requests: usize) -> Self {
        self.with(|options| Arc::make_mut(&mut options.engine).limit_in_flight_per_caller(requests))
    }

    /// Encrypts the responses and steps' results that are stored, and keys requests' fingerprints.
    /// The client's key, the scope's value, the route's pattern and the steps' names stay readable.
    ///
    /// See [`Keyring`](crate::Keyring) for the order of deploys.
    #[cfg(feature = "encryption")]
    pub fn encrypt(self, keyring: crate::Keyring) -> Self {
        self.with(|options| Arc::make_mut(&mut options.engine).keyring = Some(keyring))
    }

    /// The deadline for one store operation, from when it is sent. The default is 5 seconds.
    ///
    /// When the store is busy, a claim waits up to an eighth of this to be sent, and then gets 503.
    ///
    /// # Panics
    ///
    /// If `store_timeout` is zero.
    #[track_caller]
    pub fn store_timeout(self, store_timeout: Duration) -> Self {
        let store_timeout = positive("IdempotencyLayer::store_timeout", store_timeout);
        self.with_settings(|settings| settings.store_timeout = store_timeout)
    }

    /// The peers whose `X-Forwarded-For` is believed when the scope needs the client's address. The
    /// client is the rightmost address outside these networks. By default no peer is believed.
    pub fn trusted_proxies(self, networks: impl IntoIterator<Item = IpNet>) -> Self {
        self.with(|options| options.trusted_proxies = networks.into_iter().collect())
    }

    /// The `Retry-After` of 409 and 503, rounded up to whole seconds. The default is 1 second.
    pub fn retry_after(self, retry_after: Duration) -> Self {
        self.with(|options| options.retry_after = retry_after.min(CENTURY))
    }

    /// The header that is set to `true` on a replay. The default is `idempotency-replayed`.
    pub fn replayed_header(self, name: HeaderName) -> Self {
        self.with(|options| options.replayed_header = name)
    }

    /// Whether `Set-Cookie` is stored and replayed. By default it is not, because cookies are often
    /// credentials and stores keep responses unencrypted.
    pub fn replay_cookies(self, replay: bool) -> Self {
        self.with(|options| options.replay_cookies = replay)
    }

    /// Whether to run the handler, with no record, when the store is down, slow or full. **Retries
    /// then run it again.** By default the request gets 503.
    pub fn run_unprotected_when_store_is_down(self, run: bool) -> Self {
        self.with_settings(|settings| settings.run_unprotected = run)
    }

    /// What counts when a retry is compared with the first request.
    pub fn fingerprint(self, rules: FingerprintRules) -> Self {
        self.with(|options| options.fingerprint = rules)
    }

    /// Renders the layer's errors in place of `application/problem+json`.
    ///
    /// The layer adds the `Idempotency-Error` header, the [`Rejection`] as an extension, and
    /// `Retry-After` where it is due, unless `render` sets that. gRPC calls always get a gRPC status.
    ///
    /// It also renders a [`StepError`](crate::StepError) that a resumable handler returns as its
    /// response. It does not see the rejections of this crate's extractors, so with the
    /// [`Idempotency`](crate::Idempotency) extractor set [`require_key`](Self::require_key).
    ///
    /// ```
    /// # use tower_idempotency::{IdempotencyLayer, MemoryStore, Scope};
    /// # let layer = IdempotencyLayer::new(MemoryStore::new(), Scope::global());
    /// let layer = layer.on_rejection(|rejection| {
    ///     let mut response = http::Response::new(rejection.detail().to_owned());
    ///     *response.status_mut() = rejection.status();
    ///     response
    /// });
    /// ```
    pub fn on_rejection<B: Into<Bytes>>(
        self,
        render: impl Fn(&Rejection) -> Response<B> + Send + Sync + 'static,
    ) -> Self {
        let render = move |rejection: &Rejection| render(rejection).map(Into::into);
        self.with(|options| options.on_rejection = Some(Arc::new(render)))
    }

    /// Adds a label to the metrics that count requests, abandoned claims, lost leases and claims in
    /// progress. Call it twice for both labels. By default they have neither.
    ///
    /// A layer and its clones use 500 combinations at most, and label the rest `other`. A namespace's
    /// counters start at zero when the layer is mounted, and a route's at its first keyed request.
    #[cfg(feature = "metrics")]
    pub fn label_metrics_by(self, label: crate::MetricLabel) -> Self {
        self.with_settings(|settings| settings.labelling.add(label))
    }

    /// Refuses keyed requests from now on, in every clone, and waits for the running handlers and
    /// for every write that the store has yet to take.
    ///
    /// Call it after the server's own graceful shutdown, which does not know of handlers whose
    /// client has left. It logs what it is waiting for. While the store is down it keeps waiting, so
    /// prefer [`drain_within`](Self::drain_within).
    pub async fn drain(&self) {
        self.options.engine.drain().await;
    }

    /// [Drains](Self::drain) for `timeout` at most.
    ///
    /// # Errors
    ///
    /// With the keys that are still unfinished then. Their work goes on for as long as the process does.
    pub async fn drain_within(&self, timeout: Duration) -> Result<(), Unfinished> {
        self.options.engine.drain_within(timeout).await
    }

    fn with(mut self, change: impl FnOnce(&mut Options)) -> Self {
        let options = Arc::make_mut(&mut self.options);
        options.id = OptionsId::unique();
        change(options);
        self
    }

    fn with_settings(self, change: impl FnOnce(&mut Settings)) -> Self {
        self.with(|options| change(&mut Arc::make_mut(&mut options.engine).settings))
    }
}

impl<S> Layer<S> for IdempotencyLayer {
    type Service = IdempotencyService<S>;

    fn layer(&self, inner: S) -> Self::Service {
        self.options.engine.announce(&self.options.namespace);
        IdempotencyService::new(inner, self.options.clone())
    }
}
