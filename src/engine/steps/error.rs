use std::fmt;

use crate::protocol::ErrorCode;

pub(super) const MOST_STEPS: usize = 100;
pub(super) const LONGEST_NAME: usize = 255;

/// Why a step did not run, or has no result. Pass it on with `?`.
///
/// With the `axum` feature it is a response: the layer's usual one for its [`code`](Self::code).
/// Its text names the step and never holds a result.
#[derive(Clone, Debug)]
pub struct StepError {
    step: Option<String>,
    cause: Cause,
}

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub(super) enum Cause {
    #[error("the store did not answer, or another attempt has taken the key")]
    Interrupted,
    #[error("its handler has ended already")]
    Ended,
    #[error("an earlier attempt started it with `once`, and nobody knows whether it took effect")]
    Unknown,
    #[error(
        "its closure returned `Ok`, but the statement from `StepResult::sql` did not commit in the store's database"
    )]
    NotCommitted,
    #[error("a name must be 1 to {LONGEST_NAME} bytes long")]
    InvalidName,
    #[error("its name was used twice in one attempt")]
    NameReused,
    #[error("a record may have {MOST_STEPS} steps at most")]
    TooMany,
    #[error("the results of the steps together are over `max_response_body`")]
    TooLarge,
    #[error("its result does not survive being written as JSON and read back")]
    Unencodable,
    #[error("its recorded result does not decode as the type that is asked for now")]
    Undecodable,
    #[error(
        "`Steps::transaction` needs a `PostgresStore`, or a wrapper that returns the `Store::abilities` of one"
    )]
    NoTransactions,
    #[error("`Step::result` is only for `Steps::transaction`")]
    NotInTransaction,
    #[error(
        "steps need `Jobs::resumable`, or `IdempotencyLayer::resumable` on a route and a method that the layer covers"
    )]
    NotResumable,
}

impl StepError {
    /// The error's code: `store_unavailable` if a retry will resume, `outcome_unknown` from
    /// [`Once::known`](crate::Once::known), `handler_failed` if the key has failed for good, and
    /// `misconfigured` for a mistake in the handler.
    #[must_use]
    pub fn code(&self) -> ErrorCode {
        match self.cause {
            Cause::Interrupted | Cause::Ended => ErrorCode::StoreUnavailable,
            Cause::Unknown => ErrorCode::OutcomeUnknown,
            Cause::NotCommitted => ErrorCode::HandlerFailed,
            _ => ErrorCode::Misconfigured,
        }
    }

    /// Logs a mistake here, since the handler may not.
    pub(super) fn new(step: Option<&str>, cause: Cause) -> Self {
        let step = step.map(|name| name[..name.floor_char_boundary(LONGEST_NAME)].to_owned());
        let error = Self { step, cause };
        if let ErrorCode::Misconfigured | ErrorCode::HandlerFailed = error.code() {
            tracing::error!("{error}");
        }
        error
    }

    #[cfg(feature = "axum")]
    pub(crate) fn not_resumable() -> Self {
        Self::new(None, Cause::NotResumable)
    }
}

impl fmt::Display for StepError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.step {
            Some(name) => write!(f, "step {name:?} failed: {}", self.cause),
            None => write!(f, "a step failed: {}", self.cause),
        }
    }
}

impl std::error::Error for StepError {}
