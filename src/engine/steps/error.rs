use std::{fmt, sync::Arc};

use super::entry::Name;
use crate::protocol::ErrorCode;

pub(super) const MOST_STEPS: usize = 100;
pub(super) const LONGEST_NAME: usize = 255;

/// Why a step did not run, or has no result. Pass it on with `?`.
///
/// Unless it [is overdue](Self::is_overdue), no further step starts in its attempt.
///
/// With the `axum` feature it is a response: the layer's usual one for its [`code`](Self::code).
/// Its text names the step and never holds a result.
#[derive(Clone, Debug)]
pub struct StepError(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    step: Option<Name>,
    cause: Cause,
}

#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum Cause {
    #[error("the store did not answer, or another attempt has taken the key")]
    Interrupted,
    #[error("its handler has ended already")]
    Ended,
    #[error("the request has finished without its result, and is only being rendered again")]
    Finished,
    #[error("its closure gave no answer")]
    NoAnswer,
    #[error("no step starts after a failure in the same attempt, and {0}")]
    After(StepError),
    #[error("an earlier attempt started it, and nobody knows whether it took effect")]
    Unknown,
    #[error(
        "the first claim was over `resume_within` ago, or an operator gave up, so the work goes no further"
    )]
    Overdue,
    #[error("it started over `resume_within` ago and has no result, so the key is held")]
    UndoIsStale,
    #[error(
        "its closure returned `Ok`, but the statement from `StepResult::sql` did not commit in the store's database"
    )]
    NotCommitted,
    #[error("its result was not found, so the key is held unless another attempt has taken it")]
    MaybeNotCommitted,
    #[cfg(any(feature = "postgres", feature = "mysql"))]
    #[error(
        "its closure returned `Ok` after a deadlock, DDL or `COMMIT` had ended its transaction, so some of its writes may have committed"
    )]
    TransactionEnded,
    #[error(
        "an earlier attempt had {0} before it, and this one has not; a deploy must declare a step \
         that it adds in front, renames or drops, and must not reorder steps"
    )]
    Strayed(Name),
    #[error("it was added in front of {0}, and an overdue attempt cannot run it")]
    AddedTooLate(Name),
    #[error(
        "an earlier attempt began it, and this one answered without asking for it; what decides \
         the path must come from the request or from a step"
    )]
    NotAsked,
    #[error("it is inside {0}, and steps do not nest")]
    Inside(Name),
    #[error("undo steps run only in an attempt that is overdue")]
    NotOverdue,
    #[error("a name must be 1 to {LONGEST_NAME} bytes long")]
    InvalidName,
    #[error("its name was used twice in one attempt")]
    NameReused,
    #[error("a record may have {MOST_STEPS} steps at most")]
    TooMany,
    #[error("the results of the steps together are over `max_response_body`")]
    TooLarge,
    #[error("the names and tries of the steps have filled their part of the store's row")]
    RowIsFull,
    #[error("its result would not be the same if it were written as JSON and read back")]
    Unencodable,
    #[error("it has run, but its result was over `max_response_body` or did not survive JSON")]
    Unkept,
    #[error("its recorded result does not decode as the type that is asked for now")]
    Undecodable,
    #[error(
        "`Steps::transaction` needs a `PostgresStore` or a `MySqlStore`, or a wrapper that returns the `Store::abilities` of one"
    )]
    NoTransactions,
    #[error("`Step::result` is only for `Steps::transaction`")]
    NotInTransaction,
    #[error(
        "steps need `Jobs::resumable`, or `IdempotencyLayer::resumable` on a route and a method that the layer covers"
    )]
    NotResumable,
}

/// What becomes of the key after an error. The gravest is last, and only the first lets the
/// handler's own answer stand.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(in crate::engine) enum Fate {
    FollowsTheHandler,
    IsSuspended,
    IsHeld,
    /// A transaction may have committed without its step, so no attempt may follow.
    Fails,
}

impl StepError {
    /// The error's code: `store_unavailable` if a retry will resume, `outcome_unknown` from
    /// [`Once::known`](crate::Once::known) or if it is overdue, `handler_failed` if the key has
    /// failed for good, and `misconfigured` for a mistake in the handler.
    #[must_use]
    pub fn code(&self) -> ErrorCode {
        use Cause::*;
        match self.cause() {
            Interrupted | Ended | NoAnswer | After(_) | MaybeNotCommitted => {
                ErrorCode::StoreUnavailable
            }
            Unknown | Overdue | UndoIsStale => ErrorCode::OutcomeUnknown,
            _ if self.fate() == Fate::Fails => ErrorCode::HandlerFailed,
            Finished => ErrorCode::ResponseNotStored,
            _ => ErrorCode::Misconfigured,
        }
    }

    /// Whether the step was refused because the attempt came after
    /// [`resume_within`](crate::IdempotencyLayer::resume_within). An earlier attempt may have begun it.
    ///
    /// Return the error, which answers `outcome_unknown`, or [undo](crate::Steps::undo) the work.
    #[must_use]
    pub fn is_overdue(&self) -> bool {
        matches!(self.cause(), Cause::Overdue)
    }

    /// Whether it takes the place of its attempt's verdict so far. A certain failure outranks a suspected one.
    pub(super) fn outranks(&self, verdict: Option<&Self>) -> bool {
        let rank = |it: &Self| (it.fate(), !matches!(it.cause(), Cause::MaybeNotCommitted));
        rank(self) > verdict.map_or((Fate::FollowsTheHandler, true), rank)
    }

    /// Logs what an operator must know here, since the handler may not.
    pub(super) fn new(step: Option<&Name>, cause: Cause) -> Self {
        let cut =
            |name: &Name| name.with_text(&name.text[..name.text.floor_char_boundary(LONGEST_NAME)]);
        let step = step.map(cut);
        let error = Self(Arc::new(Inner { step, cause }));
        match (error.cause(), error.code()) {
            (Cause::After(_) | Cause::Overdue | Cause::MaybeNotCommitted, _) => {
                tracing::warn!("{error}")
            }
            (Cause::UndoIsStale, _) | (_, ErrorCode::Misconfigured | ErrorCode::HandlerFailed) => {
                tracing::error!("{error}");
            }
            _ => {}
        }
        error
    }

    #[cfg(feature = "axum")]
    pub(crate) fn not_resumable() -> Self {
        Self::new(None, Cause::NotResumable)
    }

    pub(super) fn cause(&self) -> &Cause {
        &self.0.cause
    }

    pub(in crate::engine) fn fate(&self) -> Fate {
        use Cause::*;
        match self.cause() {
            NotCommitted | MaybeNotCommitted => Fate::Fails,
            #[cfg(any(feature = "postgres", feature = "mysql"))]
            TransactionEnded => Fate::Fails,
            UndoIsStale => Fate::IsHeld,
            // Whatever the handler goes on to say would leave out a step that has run, or should.
            Interrupted | After(_) | Strayed(_) | AddedTooLate(_) | NotAsked | TooLarge
            | Unencodable | Unkept | Undecodable => Fate::IsSuspended,
            _ => Fate::FollowsTheHandler,
        }
    }
}

impl fmt::Display for StepError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0.step {
            Some(name) => write!(f, "{name} failed: {}", self.cause()),
            None => write!(f, "a step failed: {}", self.cause()),
        }
    }
}

impl std::error::Error for StepError {}
