//! The fence in a handler's own transaction. `tests/drivers` races it through each driver.

use std::time::Duration;

use futures_util::future::join_all;
use sqlx::{AssertSqlSafe, PgPool, PgTransaction};
use tokio::sync::Barrier;
use tower::BoxError;
use tower_idempotency::{
    PostgresStore, Step,
    job::{Job, Jobs},
    store::{
        async_trait,
        testkit::{self, FenceTransaction},
    },
};

use crate::{commit_step, execute, sql::HOUR, store, until_all_are_renewed};

const LEVELS: [&str; 3] = ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"];

/// A transaction that has taken its snapshot.
async fn begin(pool: PgPool, level: &str) -> sqlx::Result<PgTransaction<'static>> {
    let begin = format!("BEGIN ISOLATION LEVEL {level}; SELECT 1");
    pool.begin_with(AssertSqlSafe(begin)).await
}

struct Open(PgTransaction<'static>);

#[async_trait]
impl FenceTransaction for Open {
    async fn execute(&mut self, sql: &str, parameter: &str) -> Result<(), BoxError> {
        let statement = sqlx::query(AssertSqlSafe(sql)).bind(parameter);
        Ok(statement.execute(&mut *self.0).await.map(drop)?)
    }

    async fn commit(self: Box<Self>) -> Result<(), BoxError> {
        Ok(self.0.commit().await?)
    }

    async fn roll_back(self: Box<Self>) -> Result<(), BoxError> {
        Ok(self.0.rollback().await?)
    }
}

pub(crate) async fn assert_the_fence_conforms(store: &PostgresStore) {
    for level in LEVELS {
        let pool = store.pool().clone();
        let begin = move || {
            let begun = begin(pool.clone(), level);
            async { Ok(Open(begun.await?)) }
        };
        testkit::check_fence(store.clone(), begin)
            .await
            .expect(level);
    }
}

#[tokio::test]
async fn renewals_and_steps_pass_while_a_steps_transaction_is_open() {
    let at_level = async |level| {
        let store = store().await;
        let (pool, jobs) = (store.pool(), Jobs::new(store.clone(), "").resumable());
        let jobs = jobs
            .lock_timeout(Duration::from_secs(10))
            .store_timeout(HOUR);
        let ran = jobs.run("key", [], async |job: Job| {
            let steps = job.steps();
            let others_pass = async |name| {
                until_all_are_renewed(pool).await;
                // In a task of its own, since no step may be inside another.
                let steps = steps.clone();
                let other = async move { steps.run(name, async |_| Ok::<_, BoxError>(())).await };
                tokio::spawn(other).await?
            };
            let work = async |step: Step| {
                let mut transaction = begin(pool.clone(), level).await?;
                others_pass("before the fence").await?;
                let result = step.result(7)?;
                let record = sqlx::query(AssertSqlSafe(result.sql())).bind(result.parameter());
                record.execute(&mut *transaction).await?;
                others_pass("after the fence").await?;
                transaction.commit().await?;
                Ok::<_, BoxError>(result)
            };
            steps.transaction("order", work).await
        });
        assert_eq!(ran.await.expect(level).into_value(), 7);
    };
    join_all(LEVELS.map(at_level)).await;
}

#[tokio::test]
async fn serializable_steps_of_different_keys_do_not_conflict() {
    let store = store().await;
    let jobs = Jobs::new(store.clone(), "").resumable().store_timeout(HOUR);
    let all_have_begun = Barrier::new(8);
    let run = async |key: String| {
        let ran = jobs.run(key, [], async |job: Job| {
            let work = async |step| {
                let transaction = begin(store.pool().clone(), "SERIALIZABLE").await?;
                all_have_begun.wait().await;
                commit_step(transaction, &step, "done".into()).await
            };
            job.steps().transaction("order", work).await
        });
        assert_eq!(ran.await.unwrap().into_value(), "done");
    };
    // In the second round the planner knows that the tables are small, and reads them whole.
    for round in ["first", "second"] {
        join_all((0..8).map(|n| run(format!("{round}{n}")))).await;
        execute(store.pool(), "ANALYZE").await;
    }
}
