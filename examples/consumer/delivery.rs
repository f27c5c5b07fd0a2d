//! Runs one delivery as a job, and then acknowledges it, dead-letters it or leaves it to come again.

use std::panic::AssertUnwindSafe;

use futures_util::FutureExt;
use redis::RedisResult;
use serde::{Serialize, de::DeserializeOwned};
use tower::BoxError;
use tower_idempotency::{
    ErrorCode,
    job::{Job, Jobs, Ran},
};

use crate::queue::{Message, Queue};

pub(crate) enum Verdict<T> {
    /// With the job's result, unless that was not stored.
    Acknowledge(Option<Ran<T>>),
    Redeliver(String),
    DeadLetter(String),
}

/// A stream redelivers for ever, so a job that fails at its `most_deliveries` is dead-lettered here.
pub(crate) async fn handle<T, F>(
    jobs: &Jobs,
    queue: &mut Queue,
    message: &Message,
    most_deliveries: usize,
    job: impl FnOnce(Job) -> F,
) -> RedisResult<Verdict<T>>
where
    T: Serialize + DeserializeOwned,
    F: Future<Output = Result<T, BoxError>>,
{
    let running = jobs.run(&message.event_id, &message.payload, job);
    // `run` passes a job's panic on, which would end the consumer.
    let verdict = match AssertUnwindSafe(running).catch_unwind().await {
        Err(_panic) => Verdict::DeadLetter(ErrorCode::HandlerFailed.to_string()),
        Ok(Ok(ran)) => Verdict::Acknowledge(Some(ran)),
        Ok(Err(error)) => match error.code() {
            None if queue.deliveries(message).await? < most_deliveries => {
                Verdict::Redeliver(error.to_string())
            }
            None => Verdict::DeadLetter(error.to_string()),
            Some(ErrorCode::ResponseNotStored | ErrorCode::ResponseErased) => {
                Verdict::Acknowledge(None)
            }
            Some(
                code @ (ErrorCode::RequestInProgress
                | ErrorCode::StoreUnavailable
                | ErrorCode::Overloaded),
            ) => Verdict::Redeliver(code.to_string()),
            Some(code) => Verdict::DeadLetter(code.to_string()),
        },
    };
    match &verdict {
        Verdict::Acknowledge(_) => queue.acknowledge(message).await?,
        Verdict::DeadLetter(reason) => queue.dead_letter(message, reason).await?,
        // It stays pending, and some consumer claims it after the visibility timeout.
        Verdict::Redeliver(_) => {}
    }
    Ok(verdict)
}
