use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body::Body;
use http_body_util::Full;
use tower::Service;

use super::IdempotencyLayer;
use crate::{
    engine::positive,
    record::OnAbandoned,
    server::{resume::Keep, resumer::Resumer},
};

/// What happens when a process or the store fails.
impl IdempotencyLayer {
    /// How long a claim outlives its process before it counts as abandoned. The default is 30
    /// seconds. It does not limit the handler: the lease is renewed while the handler runs.
    ///
    /// # Panics
    ///
    /// If `lock_timeout` is zero.
    #[track_caller]
    pub fn lock_timeout(self, lock_timeout: Duration) -> Self {
        let lock_timeout = positive("IdempotencyLayer::lock_timeout", lock_timeout);
        self.with_settings(move |settings| settings.lock_timeout = lock_timeout)
    }

    /// What a retry does when the key's claim is abandoned. The default is to refuse.
    pub fn on_abandoned(self, on_abandoned: OnAbandoned) -> Self {
        self.with_settings(move |settings| settings.on_abandoned = on_abandoned)
    }

    /// Gives each request [`Steps`](crate::Steps), so that its retry resumes after a crash.
    ///
    /// A 5xx, a panic or an `Err` *suspends* the key: its steps stay, and the next retry resumes at
    /// once. So does a response that would release a key that has steps. After a crash a retry resumes
    /// once the lease has lapsed. A record is resumed only if it was claimed as resumable, and goes
    /// forward only for [`resume_within`](Self::resume_within); else the answer is `outcome_unknown`.
    ///
    /// Such a route always requires a key, ignores [`on_abandoned`](Self::on_abandoned) and never
    /// [runs unprotected](Self::run_unprotected_when_store_is_down).
    ///
    /// # Panics
    ///
    /// If the layer has the request transaction.
    #[track_caller]
    pub fn resumable(self) -> Self {
        self.with_settings(|settings| settings.is_resumable = true)
    }

    /// Makes the route [resumable](Self::resumable), and keeps each request in its record until that has
    /// ended, so that a [resumer](Self::resumer) can finish it without its client.
    ///
    /// All of it is kept verbatim, secrets in a query or body too. A body over 2 MiB gets 413.
    ///
    /// # Panics
    ///
    /// Unless [`namespace`](Self::namespace) has been called: a resumer must meet no other service's
    /// records. If the fingerprint counts `Authorization`, `Proxy-Authorization` or `Cookie`.
    #[track_caller]
    pub fn keep_request(self, keep: Keep) -> Self {
        self.resumable()
            .with(move |options| options.keep = Some(keep.clone()))
    }

    /// A resumer that sends this layer's [kept requests](Self::keep_request) through `service`.
    ///
    /// Give it the routes that keep requests, with this layer and under the same prefixes as in the
    /// application, but **without their authentication**: a kept request has no credentials.
    ///
    /// # Panics
    ///
    /// If neither the layer nor any of its routes keeps requests.
    #[track_caller]
    pub fn resumer<S, B>(&self, service: S) -> Resumer
    where
        S: Service<Request<Full<Bytes>>, Response = Response<B>, Future: Send>,
        S: Clone + Send + Sync + 'static,
        B: Body + Send + 'static,
    {
        Resumer::new(self.table.all_options(), service)
    }

    /// How long after its first claim a [resumable](Self::resumable) request may go forward. The
    /// default is `ttl`, but 24 hours at most. Keep it within the time for which the steps' providers
    /// remember a key. A later attempt is [overdue](crate::StepError::is_overdue).
    ///
    /// # Panics
    ///
    /// If `resume_within` is zero.
    #[track_caller]
    pub fn resume_within(self, resume_within: Duration) -> Self {
        let resume_within = positive("IdempotencyLayer::resume_within", resume_within);
        self.with_settings(move |settings| settings.resume_within = Some(resume_within))
    }

    /// How long a suspended or abandoned record stays, so that its key is not new. The default is 30
    /// days, or `ttl` or `resume_within` if that is longer. Under `Rerun` it is always `ttl`.
    ///
    /// # Panics
    ///
    /// If `keep` is zero.
    #[track_caller]
    pub fn keep_unfinished(self, keep: Duration) -> Self {
        let keep = positive("IdempotencyLayer::keep_unfinished", keep);
        self.with_settings(move |settings| settings.keep_unfinished = Some(keep))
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
    ///         .release_if(|response| response.status.is_server_error());
    ///     Router::new().route("/orders", post(order).layer(exactly_once))
    /// }
    /// ```
    ///
    /// # Panics
    ///
    /// If the layer's store is not a [`PostgresStore`](crate::PostgresStore), or a wrapper that
    /// returns the [`Store::abilities`](crate::Store::abilities) of one, or if the layer is [resumable](Self::resumable).
    #[cfg(feature = "postgres")]
    #[track_caller]
    pub fn transaction(self, isolation: crate::Isolation) -> Self {
        assert!(
            self.table.base.engine.has_transactions(),
            "`IdempotencyLayer::transaction` needs a layer made with a `PostgresStore`, since the \
             response is stored in the handler's own transaction; a wrapper around one must \
             return its `Store::abilities`"
        );
        self.with_settings(move |settings| settings.transaction = Some(isolation))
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
        self.with_settings(move |settings| settings.store_timeout = store_timeout)
    }

    /// Whether to run the handler, with no record, when the store is down, slow or full. **Retries
    /// then run it again.** By default the request gets 503.
    pub fn run_unprotected_when_store_is_down(self, run: bool) -> Self {
        self.with_settings(move |settings| settings.run_unprotected = run)
    }
}
