//! A transaction step with sqlx, which needs no statement from its closure.

use futures_util::FutureExt;
use serde::{Serialize, de::DeserializeOwned};
use sqlx::{
    AssertSqlSafe, Connection, Database, Encode, Executor, IntoArguments, Pool, Type,
    pool::PoolConnection,
};
use tokio::time::timeout;

use super::{
    error::{Cause, StepError},
    handle::Steps,
    step::Step,
};

/// A deadlock ends MySQL's transaction, and each later statement would then commit on its own. Without
/// `autocommit` none does, and the savepoint's absence shows that the transaction has ended.
const BEGIN_ON_MYSQL: &str = "SET @autocommit_before_step = @@autocommit; SET autocommit = 0; \
    BEGIN; SAVEPOINT step_began";

/// Turning `autocommit` on would commit what is open.
const END_ON_MYSQL: &str = "ROLLBACK; SET autocommit = @autocommit_before_step";

/// MySQL's SQLSTATE for a savepoint that does not exist.
const NO_SUCH_SAVEPOINT: &str = "42000";

impl Steps {
    /// A [`transaction`](Self::transaction) step that begins a transaction on `pool`, hands it to
    /// `work`, and commits it with the result. After an `Err` it rolls back.
    ///
    /// The pool must lead to the store's PostgreSQL or MySQL database. Do not send `COMMIT` or
    /// `ROLLBACK` yourself, and after a deadlock return its error.
    ///
    /// ```no_run
    /// async fn order(steps: &tower_idempotency::Steps, pool: &sqlx::PgPool) -> Result<i64, tower::BoxError> {
    ///     steps.transaction_on("order", pool, async |tx| {
    ///         Ok(sqlx::query_scalar("INSERT INTO orders DEFAULT VALUES RETURNING id").fetch_one(tx).await?)
    ///     }).await
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// The closure's own, the database's, or a [`StepError`].
    pub async fn transaction_on<DB, T, E>(
        &self,
        name: &str,
        pool: &Pool<DB>,
        work: impl AsyncFnOnce(&mut DB::Connection) -> Result<T, E>,
    ) -> Result<T, E>
    where
        DB: Database<Arguments: IntoArguments<DB>>,
        for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
        for<'q> &'q str: Encode<'q, DB> + Type<DB>,
        T: Serialize + DeserializeOwned,
        E: From<StepError> + From<sqlx::Error>,
    {
        let is_mysql = DB::NAME == "MySQL";
        let on_a_connection = |step: Step| async move {
            let mut lent = Lent {
                connection: pool.acquire().await?,
                is_altered: is_mysql,
            };
            // Boxed, or the compiler cannot prove that a handler's future is `Send`.
            let begin = match is_mysql {
                true => lent.connection.begin_with(BEGIN_ON_MYSQL).boxed(),
                false => lent.connection.begin().boxed(),
            };
            let commit = async {
                let mut transaction = begin.await?;
                let value = work(&mut transaction).await?;
                if is_mysql {
                    let released = transaction.execute("RELEASE SAVEPOINT step_began").await;
                    released.map_err(|error| not_released::<E>(&step, error))?;
                }
                let result = step.result(value)?;
                let record = sqlx::query(AssertSqlSafe(result.sql())).bind(result.parameter());
                record.execute(&mut *transaction).await?;
                transaction.commit().await?;
                Ok(result)
            };
            let committed = commit.await;
            if is_mysql {
                let patience = step.0.journal.engine.settings.store_timeout;
                // In a task, since a query that the closure gave up on may have yet to end.
                tokio::spawn(async move {
                    let ended = timeout(patience, lent.connection.execute(END_ON_MYSQL)).await;
                    lent.is_altered = !matches!(ended, Ok(Ok(_)));
                    drop(lent);
                });
            }
            committed
        };
        self.transaction(name, on_a_connection).await
    }
}

fn not_released<E: From<StepError> + From<sqlx::Error>>(step: &Step, error: sqlx::Error) -> E {
    match error.as_database_error().and_then(|it| it.code()) {
        Some(code) if code == NO_SUCH_SAVEPOINT => {
            ((step.0.journal).fail(Some(&step.0.name), Cause::TransactionEnded)).into()
        }
        _ => error.into(),
    }
}

/// A connection of the application's. It goes back to its pool only with the settings that it came with.
struct Lent<DB: Database> {
    connection: PoolConnection<DB>,
    is_altered: bool,
}

impl<DB: Database> Drop for Lent<DB> {
    fn drop(&mut self) {
        if self.is_altered {
            self.connection.close_on_drop();
        }
    }
}
