use std::{fmt, sync::Arc};

use serde::{Serialize, de::DeserializeOwned};

use super::{
    entry::{End, Name},
    error::{Cause, StepError},
    journal::Journal,
    order::Order,
    step::{Step, StepResult},
    ticket::{Next, Promise, Ticket},
};
use crate::engine::value;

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
/// The record is a journal that each attempt must follow: it asks for the same steps, and meets their
/// results in the same order. So take the path only from the request and from steps' results.
///
/// - A closure's `Err` means "no answer", and no further step starts in that attempt. Return a
///   decline as a result.
/// - Steps may run concurrently, but not one inside another. Put a timeout inside the closure.
/// - A deploy declares a step that it [adds](Self::added) in front, [renames](Self::renamed) or
///   [drops](Self::retired).
///
/// Results are stored as JSON, and come back equal or not at all. A record has 100 steps at most, and
/// their results together are limited by `max_response_body`.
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
pub struct Steps {
    pub(super) journal: Option<Arc<Journal>>,
    is_undo: bool,
}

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
    /// With the code `outcome_unknown`, if the outcome is unknown. In the task of an overdue attempt
    /// that error [is overdue](StepError::is_overdue).
    pub fn known(self) -> Result<T, StepError> {
        match self {
            Self::Done(value) => Ok(value),
            Self::Unknown => Err(match Journal::current() {
                Some(journal) if journal.is_overdue => journal.fail(None, Cause::Overdue),
                Some(journal) => journal.fail(None, Cause::Unknown),
                None => StepError::new(None, Cause::Unknown),
            }),
        }
    }
}

impl Steps {
    pub(in crate::engine) fn new(journal: Option<Arc<Journal>>) -> Self {
        let is_undo = false;
        Self { journal, is_undo }
    }

    /// Runs `work` unless its result is recorded. Its start and its result are a write each.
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
        let mut ticket = self.ask(name, Promise::AtLeastOnce)?;
        match perform(&mut ticket, Promise::AtLeastOnce, work).await? {
            Once::Done(value) => Ok(value),
            Once::Unknown => Err(ticket.fail(Cause::Unknown).into()),
        }
    }

    /// Runs `work` unless any attempt has started it. Its start and its result are a write each.
    ///
    /// After an `Err` or a crash inside it, later attempts get [`Once::Unknown`], unless the closure
    /// said that [nothing happened](Step::nothing_happened).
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
        let mut ticket = self.ask(name, Promise::AtMostOnce)?;
        perform(&mut ticket, Promise::AtMostOnce, work).await
    }

    /// Runs `work`, a transaction on the store's PostgreSQL database by any driver, unless it has
    /// committed before. Its result commits together with its writes.
    ///
    /// The closure makes the result with [`Step::result`], executes that [statement](StepResult::sql)
    /// in its transaction, commits, and returns it. **If it returns `Ok` although the statement did
    /// not commit, the key fails for good**, because its writes may have committed alone. With sqlx,
    /// `transaction_on` does all that for you.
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
        let mut ticket = self.ask(name, Promise::ExactlyOnce)?;
        let next = ticket.begin(Promise::ExactlyOnce).await;
        let result = match next.map_err(|cause| ticket.fail(cause))? {
            Next::Result(result) => Ok(result),
            Next::Unknown => Err(Cause::Unknown),
            Next::Run(running) => {
                let _result = ticket.call(&running, work).await?;
                ticket.end_transaction(&running).await
            }
        };
        let value = result.and_then(|result| decode(&result));
        Ok(value.map_err(|cause| ticket.fail(cause))?)
    }

    /// The steps that take back half-done work, for an attempt that [is overdue](StepError::is_overdue).
    /// In any other they are refused.
    ///
    /// They have names and keys of their own. Once one has begun, the key is overdue for good. One
    /// that has no result may repeat for `resume_within` after its own start, and then the key is held
    /// for an operator.
    #[must_use]
    pub fn undo(&self) -> Self {
        let (journal, is_undo) = (self.journal.clone(), true);
        Self { journal, is_undo }
    }

    /// Declares that the step `new` was called `old`. It takes over that step's start, result and
    /// provider key. Like the next two, call it before the first step.
    pub fn renamed(&self, old: &str, new: &str) {
        self.declare(|order| order.rename(self.name(old), self.name(new)));
    }

    /// Declares a step that a deploy has put in front of others, so that it runs for a record that is
    /// past it. It has no place in the journal's order, so it must not race with another step.
    ///
    /// An overdue attempt cannot run it. If that is still to replay a later step, it is `misconfigured`.
    pub fn added(&self, name: &str) {
        self.declare(|order| order.add(self.name(name)));
    }

    /// Declares a step that a deploy has dropped, so that a record which has it can still finish.
    pub fn retired(&self, name: &str) {
        self.declare(|order| order.retire(self.name(name)));
    }

    fn declare(&self, declare: impl FnOnce(&mut Order)) {
        if let Some(journal) = &self.journal {
            journal.change(|state| declare(&mut state.order));
        }
    }

    fn name(&self, text: &str) -> Name {
        let (text, is_undo) = (text.to_owned(), self.is_undo);
        Name { text, is_undo }
    }

    fn ask(&self, name: &str, promise: Promise) -> Result<Ticket, StepError> {
        match &self.journal {
            Some(journal) => Ticket::ask(journal, self.name(name), promise),
            None => Err(StepError::new(Some(&self.name(name)), Cause::NotResumable)),
        }
    }
}

/// A `run` or a `once` step.
async fn perform<T, E, F>(
    ticket: &mut Ticket,
    promise: Promise,
    work: impl FnOnce(Step) -> F,
) -> Result<Once<T>, E>
where
    T: Serialize + DeserializeOwned,
    E: From<StepError>,
    F: Future<Output = Result<T, E>>,
{
    let next = ticket.begin(promise).await;
    let running = match next.map_err(|cause| ticket.fail(cause))? {
        Next::Run(running) => running,
        Next::Unknown => return Ok(Once::Unknown),
        Next::Result(result) => {
            let value = decode(&result).map_err(|cause| ticket.fail(cause))?;
            return Ok(Once::Done(value));
        }
    };
    let kept = value::keep(&ticket.call(&running, work).await?, Vec::new());
    let (result, value) = (kept.ok_or(Cause::Unencodable))
        .and_then(|kept| ticket.make_room(kept.0.len()).map(|()| kept))
        .map_err(|cause| ticket.end_unkept(cause))?;
    let ended = ticket.end(End::Result(result.into())).await;
    ended.map_err(|cause| ticket.fail(cause))?;
    Ok(Once::Done(value))
}

fn decode<T: DeserializeOwned>(result: &[u8]) -> Result<T, Cause> {
    value::decode(result).ok_or(Cause::Undecodable)
}

impl fmt::Debug for Steps {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Steps").finish_non_exhaustive()
    }
}
