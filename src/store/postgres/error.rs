//! What PostgreSQL's errors mean to the store.

use crate::store::ConnectErrorKind;

fn has_code(error: &sqlx::Error, prefixes: &[&str]) -> bool {
    let code = error.as_database_error().and_then(|error| error.code());
    code.is_some_and(|code| prefixes.iter().any(|prefix| code.starts_with(prefix)))
}

/// The statement met a concurrent write at a stricter level than READ COMMITTED, and did nothing.
pub(super) fn is_serialization_failure(error: &sqlx::Error) -> bool {
    has_code(error, &["40001"])
}

/// An earlier statement in the transaction failed. A `COMMIT` would roll back and report no error.
pub(super) fn is_aborted(error: &sqlx::Error) -> bool {
    has_code(error, &["25P02"])
}

/// There is no transaction, or it has no such savepoint.
pub(super) fn is_missing_savepoint(error: &sqlx::Error) -> bool {
    has_code(error, &["25P01", "3B001"])
}

/// The connection broke, the server ended it, or it leads to a primary that has been demoted.
pub(super) fn is_disconnect(error: &sqlx::Error) -> bool {
    matches!(error, sqlx::Error::Io(_) | sqlx::Error::Protocol(_))
        || has_code(error, &["08", "57P", "25P03", "25006"])
}

pub(super) fn connect_error_kind(error: &sqlx::Error) -> ConnectErrorKind {
    match error {
        sqlx::Error::Configuration(_) => ConnectErrorKind::InvalidOptions,
        _ if has_code(error, &["28"]) => ConnectErrorKind::Authentication,
        _ if has_code(error, &["08", "53300", "57P"]) => ConnectErrorKind::Unreachable,
        sqlx::Error::Database(_) => ConnectErrorKind::Unusable,
        _ => ConnectErrorKind::Unreachable,
    }
}
