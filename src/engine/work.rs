use std::{any::Any, pin::pin};

use futures_util::future::{Either, select};

use super::attempt::Attempt;

/// What the engine runs once. It keeps its own result, for its caller to take afterwards.
pub(crate) trait Work: Send {
    /// Resolves if nobody wants the answer any more. Only work that has not started is given up.
    fn cancelled(&mut self) -> impl Future<Output = ()> + Send;

    /// Called once at most. The future is dropped at `max_run_time`.
    fn run(&mut self, attempt: &Attempt) -> impl Future<Output = Ending> + Send;

    /// Makes `failure` the result, and says what becomes of the key.
    fn failed(&mut self, failure: Failure) -> Ending;
}

/// What becomes of the key when its work has ended.
pub(crate) enum Ending {
    /// Retries get these bytes. The work's transaction, if it has one, rolls back.
    Store(Vec<u8>),
    /// The same bytes and the work's transaction commit together, or neither does.
    Commit(Vec<u8>),
    /// Nothing happened, so a retry runs.
    Release,
    /// Nobody can say what happened, so the claim is abandoned.
    Unknown,
}

pub(crate) enum Failure {
    Panic(Box<dyn Any + Send>),
    /// The work's transaction did not commit through the work's own fault, which this names.
    CannotCommit(&'static str),
}

pub(super) async fn unless_cancelled<T>(
    wait: impl Future<Output = T>,
    work: &mut impl Work,
) -> Option<T> {
    match select(pin!(wait), pin!(work.cancelled())).await {
        Either::Left((output, _)) => Some(output),
        Either::Right(_) => None,
    }
}
