use std::fmt;

use http::StatusCode;
use tower::BoxError;

use super::Key;
use crate::protocol::ErrorCode;

/// Why a call ended with no response, or with none that tells its outcome.
///
/// If [`attempts`](Self::attempts) is above zero, the server may have done the work. To find out,
/// send the same request again with [`key`](Self::key).
///
/// An error of the inner service or of a body is its `source`. It prints any other cause.
#[derive(Debug)]
pub struct Error {
    failure: Failure,
    key: Option<Key>,
    attempts: u32,
}

/// The kinds of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The key that the caller set is malformed. Nothing was sent.
    InvalidKey,
    /// The request body is over
    /// [`max_request_body`](super::IdempotentRetryLayer::max_request_body). Nothing was sent.
    RequestTooLarge,
    /// The request body failed, or has trailers, which cannot be sent again. Nothing was sent.
    RequestUnreadable,
    /// The inner service failed, or the response broke off.
    Transport,
    /// The last attempt, or the whole call, ran out of time.
    TimedOut,
    /// An attempt may have done the work, and the last one got a redirect or a refusal that says
    /// nothing about that, such as a proxy's 404 or a 401. [`Error::status`] has its status.
    OutcomeUnknown,
}

/// An error before it is known which call it ends.
#[derive(Debug)]
pub(super) struct Failure {
    pub(super) kind: ErrorKind,
    cause: Cause,
}

#[derive(Debug)]
enum Cause {
    Message(String),
    Source(BoxError),
    Refusal(StatusCode, Option<ErrorCode>),
}

impl Failure {
    pub(super) fn new(kind: ErrorKind, message: impl ToString) -> Self {
        let cause = Cause::Message(message.to_string());
        Self { kind, cause }
    }

    pub(super) fn caused_by(kind: ErrorKind, source: impl Into<BoxError>) -> Self {
        let cause = Cause::Source(source.into());
        Self { kind, cause }
    }

    pub(super) fn transport(source: impl Into<BoxError>) -> Self {
        Self::caused_by(ErrorKind::Transport, source)
    }

    pub(super) fn refusal(status: StatusCode, code: Option<ErrorCode>) -> Self {
        let (kind, cause) = (ErrorKind::OutcomeUnknown, Cause::Refusal(status, code));
        Self { kind, cause }
    }

    pub(super) fn into_error(self, key: Option<Key>, attempts: u32) -> Error {
        Error {
            failure: self,
            key,
            attempts,
        }
    }
}

impl Error {
    /// What kind of failure this is.
    #[must_use]
    pub fn kind(&self) -> ErrorKind {
        self.failure.kind
    }

    /// The status of the last attempt, if the kind is [`ErrorKind::OutcomeUnknown`].
    #[must_use]
    pub fn status(&self) -> Option<StatusCode> {
        match self.failure.cause {
            Cause::Refusal(status, _) => Some(status),
            Cause::Message(_) | Cause::Source(_) => None,
        }
    }

    /// The request's key, if it has a valid one.
    #[must_use]
    pub fn key(&self) -> Option<&Key> {
        self.key.as_ref()
    }

    /// How many attempts were started.
    #[must_use]
    pub fn attempts(&self) -> u32 {
        self.attempts
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("the request")?;
        if let Some(key) = &self.key {
            write!(f, " with key {key}")?;
        }
        match self.attempts {
            0 => f.write_str(" was not sent")?,
            _ if self.status().is_some() => f.write_str(" may have taken effect")?,
            1 => f.write_str(" got no answer in 1 attempt")?,
            attempts => write!(f, " got no answer in {attempts} attempts")?,
        }
        match &self.failure.cause {
            Cause::Message(message) => write!(f, ": {message}"),
            Cause::Source(_) => Ok(()),
            Cause::Refusal(status, code) => {
                write!(f, ", although its last attempt got {status}")?;
                code.map_or(Ok(()), |code| write!(f, " ({code})"))
            }
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match &self.failure.cause {
            Cause::Message(_) | Cause::Refusal(..) => None,
            Cause::Source(source) => Some(&**source),
        }
    }
}
