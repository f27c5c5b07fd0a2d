use std::fmt;

use crate::{engine::StepError, protocol::ErrorCode};

/// A job's own error, or why it did not run or has no result.
///
/// | [`code`](Self::code) | Did the job run? | The message |
/// |---|---|---|
/// | none | It failed, and its key is free | Redeliver |
/// | `request_in_progress` | It is running elsewhere | Redeliver |
/// | `store_unavailable`, `overloaded` | Not to its end | Redeliver |
/// | `response_not_stored` | Yes, and only its result is missing | Acknowledge |
/// | `response_erased` | It started, and an operator has erased its record | Acknowledge |
/// | `handler_failed`, `outcome_unknown` | Perhaps in part | Dead-letter |
/// | `misconfigured` | In part, and its steps cannot go on until the code is mended | Dead-letter |
/// | `key_reused`, `key_invalid` | No | Dead-letter |
///
/// It prints as the job's own error does. Match on it to reach that error's sources.
#[derive(Debug)]
#[non_exhaustive]
pub enum JobError<E> {
    /// What the job, or the service under a [`JobLayer`](super::JobLayer), returned.
    Job(E),
    /// The answer in place of the job's.
    #[non_exhaustive]
    Refused {
        /// Which refusal this is.
        code: ErrorCode,
        /// What happened. The wording may change.
        detail: &'static str,
        /// The step's error that overruled the job's own result, if one did.
        step: Option<StepError>,
    },
}

impl<E> JobError<E> {
    /// The refusal's code, or `None` for the job's own error.
    #[must_use]
    pub fn code(&self) -> Option<ErrorCode> {
        match self {
            Self::Job(_) => None,
            Self::Refused { code, .. } => Some(*code),
        }
    }

    pub(super) fn refused(code: ErrorCode) -> Self {
        let detail = match code {
            ErrorCode::RequestInProgress => "the job for this key is still running",
            ErrorCode::KeyReused => "this key belongs to a message with another payload",
            ErrorCode::KeyInvalid => "a job's key must be 1 to 1,024 bytes long",
            ErrorCode::Overloaded => "there are too many jobs, or they are being drained",
            ErrorCode::HandlerFailed => {
                "the job for this key failed part-way, and may have had effects"
            }
            ErrorCode::OutcomeUnknown => {
                "the job for this key started, and nobody knows whether it took effect"
            }
            ErrorCode::ResponseNotStored => {
                "the job has run, but its result was too large or would not read back the same"
            }
            ErrorCode::ResponseErased => "the job for this key started, and its result was erased",
            _ => "the store is down, slow or full, or its record cannot be read",
        };
        let step = None;
        Self::Refused { code, detail, step }
    }

    pub(super) fn from_step(error: StepError) -> Self {
        Self::Refused {
            code: error.code(),
            detail: "the job's steps could not go on",
            step: Some(error),
        }
    }

    pub(super) fn undecodable() -> Self {
        Self::Refused {
            code: ErrorCode::ResponseNotStored,
            detail: "the job has run, but its result does not decode as the type that is asked for now",
            step: None,
        }
    }
}

impl<E: fmt::Display> fmt::Display for JobError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Job(error) => error.fmt(f),
            Self::Refused { code, detail, step } => match step {
                Some(error) => write!(f, "{code}: {error}"),
                None => write!(f, "{code}: {detail}"),
            },
        }
    }
}

/// `E` need not be an `Error`, because a boxed error is not one.
impl<E: fmt::Debug + fmt::Display> std::error::Error for JobError<E> {}
