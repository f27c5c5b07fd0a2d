use std::{fmt, sync::Arc};

use serde::{Serialize, de::DeserializeOwned};

use super::{
    error::{Cause, StepError},
    journal::{Found, Journal, Stop},
    step::{Step, StepResult, decode, encode},
    stored,
};

/// Runs the parts of a handler so that, after a crash, the client's retry resumes where it left off.
///
/// A [resumable](crate::IdempotencyLayer::resumable) layer adds it to each request as an extension.
/// With the `axum` feature it is also an extractor. A job gets it from [`Job::steps`](crate::job::Job::steps).
///
/// A step whose result is in the record returns it and does not run. Code outside steps runs on
/// every attempt.
///
/// | Step | For | Promise |
/// |---|---|---|
/// | [`run`](Self::run) | A provider that takes a key; a time or an id that must not change | At least once, always under the same key |
/// | [`once`](Self::once) | A provider that takes no key | At most once |
/// | [`transaction`](Self::transaction) | Writes to the store's PostgreSQL database | Exactly once |
///
/// Steps match by name, so a deploy may add or reorder them, and they may run concurrently. Results
/// are stored as JSON, and even the first attempt gets its result as read back from that. A record
/// has 100 steps at most, and their results together are limited by `max_response_body`.
///
/// ```
/// use axum::{Router, routing::post};
/// use tower_idempotency::{IdempotencyLayer, MemoryStore, Once, Scope, StepError, Steps};
/// # async fn charge(key: &str) -> Result<String, StepError> { Ok(key.to_owned()) }
/// # async fn send_receipt(_: &str) -> Result<(), StepError> { Ok(()) }
///
/// async fn checkout(steps: Steps) -> Result<String, StepError> {
///     let id: String = steps.run("charge", async |step| charge(step.key()).await).await?;
///     Ok(match steps.once("receipt", async |_| send_receipt(&id).await).await? {
///         Once::Done(()) => format!("{id}, with a receipt"),
///         Once::Unknown => id,
///     })
/// }
///
/// let idempotent = IdempotencyLayer::new(MemoryStore::new(), Scope::global());
/// let app: Router = Router::new().route("/checkout", post(checkout).layer(idempotent.resumable()));
/// ```
#[derive(Clone)]
pub struct Steps(pub(in crate::engine) Option<Arc<Journal>>);

/// What came of a [`once`](Steps::once) step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "the step may not have taken effect"]
pub enum Once<T> {
    /// It ran to its end, in this attempt or an earlier one.
    Done(T),
    /// An earlier attempt started it, and then failed or crashed. It may have taken effect.
    Unknown,
}

impl<T> Once<T> {
    /// The result, for a handler that cannot go on without it.
    ///
    /// # Errors
    ///
    /// With the code `outcome_unknown`, if the outcome is unknown.
    pub fn known(self) -> Result<T, StepError> {
        match self {
            Self::Done(value) => Ok(value),
            Self::Unknown => Err(StepError::new(None, Cause::Unknown)),
        }
    }
}

impl Steps {
    /// Runs `work` unless its result is recorded, and records that in one write.
    ///
    /// After an `Err` or a crash inside it, the next attempt runs it again with the same
    /// [`Step::key`]. So it must be safe to repeat under that key, with the same parameters: take
    /// them only from the request and from earlier steps.
    ///
    /// # Errors
    ///
    /// The closure's own, or a [`StepError`].
    pub async fn run<T, E, F>(&self, name: &str, work: impl FnOnce(Step) -> F) -> Result<T, E>
    where
        T: Serialize + DeserializeOwned,
        E: From<StepError>,
        F: Future<Output = Result<T, E>>,
    {
        let failed = |cause| StepError::new(Some(name), cause);
        let journal = self.journal().map_err(failed)?;
        if let Some(value) = begin(journal, name).await.map_err(failed)? {
            return Ok(value);
        }
        let value = work(Step::new(journal, name)).await?;
        Ok(finish(journal, name, value).await.map_err(failed)?)
    }

    /// Runs `work` unless any attempt has started it. Its start and its result are a write each.
    ///
    /// After an `Err` or a crash inside it, later attempts get [`Once::Unknown`].
    ///
    /// # Errors
    ///
    /// The closure's own, or a [`StepError`].
    pub async fn once<T, E, F>(
        &self,
        name: &str,
        work: impl FnOnce(Step) -> F,
    ) -> Result<Once<T>, E>
    where
        T: Serialize + DeserializeOwned,
        E: From<StepError>,
        F: Future<Output = Result<T, E>>,
    {
        let failed = |cause| StepError::new(Some(name), cause);
        let journal = self.journal().map_err(failed)?;
        match begin(journal, name).await {
            Ok(None) => {}
            Ok(Some(value)) => return Ok(Once::Done(value)),
            Err(Cause::Unknown) => return Ok(Once::Unknown),
            Err(cause) => return Err(failed(cause).into()),
        }
        let start = stored::start(&journal.claim, name, journal.attempt);
        journal.record(start).await.map_err(failed)?;
        journal.confirm_lease().await.map_err(failed)?;
        let value = work(Step::new(journal, name)).await?;
        Ok(Once::Done(
            finish(journal, name, value).await.map_err(failed)?,
        ))
    }

    /// Runs `work`, a transaction on the store's PostgreSQL database by any driver, unless it has
    /// committed before. Its result commits together with its writes.
    ///
    /// The closure makes the result with [`Step::result`], executes that [statement](StepResult::sql)
    /// in its transaction, commits, and returns it. **If it returns `Ok` although the statement did
    /// not commit, the key fails for good**, because its writes may have committed alone.
    ///
    /// ```no_run
    /// # #[cfg(feature = "postgres")]
    /// async fn order(steps: &tower_idempotency::Steps, pool: &sqlx::PgPool) -> Result<i64, tower::BoxError> {
    ///     steps.transaction("order", async |step| {
    ///         let mut tx = pool.begin().await?;
    ///         let insert = sqlx::query_scalar("INSERT INTO orders DEFAULT VALUES RETURNING id");
    ///         let result = step.result::<i64>(insert.fetch_one(&mut *tx).await?)?;
    ///         let record = sqlx::query(sqlx::AssertSqlSafe(result.sql())).bind(result.parameter());
    ///         record.execute(&mut *tx).await?;
    ///         tx.commit().await?;
    ///         Ok(result)
    ///     }).await
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// The closure's own, or a [`StepError`]. On any other store it fails before the closure runs.
    pub async fn transaction<T, E, F>(
        &self,
        name: &str,
        work: impl FnOnce(Step) -> F,
    ) -> Result<T, E>
    where
        T: Serialize + DeserializeOwned,
        E: From<StepError>,
        F: Future<Output = Result<StepResult<T>, E>>,
    {
        let failed = |cause| StepError::new(Some(name), cause);
        let journal = self.journal().map_err(failed)?;
        journal.fence().map_err(failed)?;
        if let Some(value) = begin(journal, name).await.map_err(failed)? {
            return Ok(value);
        }
        let _result = work(Step::in_transaction(journal, name)).await?;
        let committed = journal.committed(name).await.map_err(failed)?;
        Ok(decode(&committed).map_err(failed)?)
    }

    fn journal(&self) -> Result<&Arc<Journal>, Cause> {
        self.0.as_ref().ok_or(Cause::NotResumable)
    }
}

/// The step's recorded result, or `None` if it may start now.
async fn begin<T: DeserializeOwned>(
    journal: &Arc<Journal>,
    name: &str,
) -> Result<Option<T>, Cause> {
    match journal.look_up(name)? {
        Found::Result(json) => decode(&json).map(Some),
        // Also if a deploy has changed its kind: what `once` did had no key and no transaction.
        Found::Start => Err(Cause::Unknown),
        Found::Nothing => journal.confirm_lease().await.map(|()| None),
    }
}

async fn finish<T: Serialize + DeserializeOwned>(
    journal: &Arc<Journal>,
    name: &str,
    value: T,
) -> Result<T, Cause> {
    let fitting = encode(&value)
        .and_then(|(json, value)| journal.make_room(json.len(), 0).map(|()| (json, value)));
    // The step has run and its result is lost, so whatever the handler goes on to say is wrong.
    let (json, value) = fitting.inspect_err(|_| _ = journal.stop(Stop::Interrupted))?;
    journal
        .record(stored::result(&journal.claim, name, json))
        .await?;
    Ok(value)
}

impl fmt::Debug for Steps {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Steps").finish_non_exhaustive()
    }
}
