use std::fmt;

use tower::BoxError;

use super::Key;

/// Why a call ended with no response.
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
            1 => f.write_str(" got no answer in 1 attempt")?,
            attempts => write!(f, " got no answer in {attempts} attempts")?,
        }
        match &self.failure.cause {
            Cause::Message(message) => write!(f, ": {message}"),
            Cause::Source(_) => Ok(()),
        }
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match &self.failure.cause {
            Cause::Message(_) => None,
            Cause::Source(source) => Some(&**source),
        }
    }
}
