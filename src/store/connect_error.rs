use std::{error::Error, fmt};

use tower::BoxError;

/// Why a store could not be set up. It prints its cause, and so has no `source`. It never holds a password.
#[derive(thiserror::Error)]
#[error("cannot use {target}: {kind}: {cause}")]
pub struct ConnectError {
    kind: ConnectErrorKind,
    target: String,
    cause: BoxError,
}

/// The kinds of [`ConnectError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ConnectErrorKind {
    /// The URL or an option is malformed.
    InvalidOptions,
    /// The server or file cannot be reached, or the TLS handshake failed.
    Unreachable,
    /// The server refused the credentials.
    Authentication,
    /// The server answered but cannot hold records: its schema, version or permissions are wrong.
    Unusable,
}

impl ConnectError {
    /// An error for a store of your own.
    ///
    /// `target` says what was being opened, such as `Redis at 127.0.0.1:6379`. Build it from parsed
    /// parts, never from the URL's text: a password in a malformed URL cannot be found and removed.
    pub fn new(
        kind: ConnectErrorKind,
        target: impl Into<String>,
        cause: impl Into<BoxError>,
    ) -> Self {
        Self {
            kind,
            target: target.into(),
            cause: cause.into(),
        }
    }

    /// What kind of failure this is.
    #[must_use]
    pub fn kind(&self) -> ConnectErrorKind {
        self.kind
    }

    /// The cause, such as the driver's own error.
    #[must_use]
    pub fn get_ref(&self) -> &(dyn Error + Send + Sync + 'static) {
        &*self.cause
    }
}

// `?` in `main` prints this form, so it is the readable one.
impl fmt::Debug for ConnectError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ConnectError({self})")
    }
}

impl fmt::Display for ConnectErrorKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::InvalidOptions => "the URL or an option is invalid",
            Self::Unreachable => "it cannot be reached",
            Self::Authentication => "authentication failed",
            Self::Unusable => "it cannot hold records",
        })
    }
}
