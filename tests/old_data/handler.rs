//! The work behind every route and job. It notes what it sees, and ends as it is told to.

use std::{future, sync::Arc};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tower::BoxError;
use tower_idempotency::{Once, Step, Steps};

use crate::cases::{Ending, STEPS};

pub(crate) const MAX_RESPONSE: usize = 1000;

/// One start of the handler.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Start {
    pub(crate) attempt: u32,
    pub(crate) downstream_key: String,
    /// The name and the key of each step whose closure ran.
    pub(crate) steps: Vec<(String, String)>,
}

#[derive(Clone)]
pub(crate) struct Handler {
    ending: Ending,
    ends_in: Option<&'static str>,
    /// The URL of the store's database, if that is PostgreSQL.
    database: Option<String>,
    pub(crate) starts: Arc<Mutex<Vec<Start>>>,
    pub(crate) is_stuck: Arc<Notify>,
}

impl Handler {
    pub(crate) fn new(
        ending: Ending,
        ends_in: Option<&'static str>,
        database: Option<&str>,
    ) -> Self {
        Self {
            ending,
            ends_in,
            database: database.map(str::to_owned),
            starts: Arc::default(),
            is_stuck: Arc::default(),
        }
    }

    pub(crate) async fn run(
        &self,
        attempt: u32,
        downstream_key: String,
        steps: Option<&Steps>,
    ) -> Result<String, BoxError> {
        self.starts.lock().push(Start {
            attempt,
            downstream_key,
            steps: Vec::new(),
        });
        let Some(steps) = steps else {
            return self.end(format!("made in {attempt}")).await;
        };
        let mut results = Vec::new();
        for name in STEPS {
            results.push(self.step(steps, name).await?);
        }
        self.end(results.join(", ")).await
    }

    async fn step(&self, steps: &Steps, name: &str) -> Result<String, BoxError> {
        let work = |step: Step| async move { self.inside(name, &step).await };
        match (name, &self.database) {
            #[cfg(feature = "postgres")]
            ("reserve", Some(url)) => {
                let work = |step| self.in_transaction(name, step, url);
                steps.transaction(name, work).await
            }
            ("receipt" | "notify", _) => Ok(match steps.once(name, work).await? {
                Once::Done(result) => result,
                Once::Unknown => format!("{name} unknown"),
            }),
            _ => steps.run(name, work).await,
        }
    }

    #[cfg(feature = "postgres")]
    async fn in_transaction(
        &self,
        name: &str,
        step: Step,
        url: &str,
    ) -> Result<tower_idempotency::StepResult<String>, BoxError> {
        use sqlx::Connection;

        let result = step.result(self.inside(name, &step).await?)?;
        let mut connection = sqlx::PgConnection::connect(url).await?;
        let statement = sqlx::query(sqlx::AssertSqlSafe(result.sql())).bind(result.parameter());
        statement.execute(&mut connection).await?;
        Ok(result)
    }

    async fn inside(&self, name: &str, step: &Step) -> Result<String, BoxError> {
        let result = {
            let mut starts = self.starts.lock();
            let start = starts.last_mut().unwrap();
            start.steps.push((name.to_owned(), step.key().to_owned()));
            format!("{name} in {}", start.attempt)
        };
        if self.ends_in == Some(name) {
            return self.end(result).await;
        }
        Ok(result)
    }

    async fn end(&self, answer: String) -> Result<String, BoxError> {
        match self.ending {
            Ending::Answers => Ok(answer),
            Ending::AnswersTooMuch => Ok(answer.repeat(MAX_RESPONSE)),
            Ending::Fails => Err("failed".into()),
            Ending::Panics => panic!("as the case asks"),
            Ending::Dies | Ending::Hangs => {
                self.is_stuck.notify_one();
                future::pending().await
            }
        }
    }
}
