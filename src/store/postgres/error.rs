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

/// The fence has refused, by a cast that fails.
pub(super) fn is_fenced_out(error: &sqlx::Error) -> bool {
    has_code(error, &["22P02"])
}

/// A lock was not had in time, or the wait for it was a deadlock.
pub(super) fn is_lock_failure(error: &sqlx::Error) -> bool {
    has_code(error, &["55P03", "40P01"])
}

pub(super) fn is_read_only(error: &sqlx::Error) -> bool {
    has_code(error, &["25006"])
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
        || has_code(error, &["08", "57P", "25P03"])
        || is_read_only(error)
}

/// The role lacks a right, as one does whose credentials have been revoked.
pub(super) fn is_denied(error: &sqlx::Error) -> bool {
    has_code(error, &["42501"])
}

/// The fault may be this connection's alone, so that a new one would work.
pub(super) fn is_stale(error: &sqlx::Error) -> bool {
    is_disconnect(error) || is_denied(error)
}

/// The server, the database or the role has as many connections as it may.
pub(super) fn is_at_limit(error: &sqlx::Error) -> bool {
    has_code(error, &["53300"])
}

/// PgBouncer gives all its errors one code.
fn pooler_says(error: &sqlx::Error, words: &str) -> bool {
    let message = error.as_database_error().map(|error| error.message());
    has_code(error, &["08P01"]) && message.is_some_and(|message| message.contains(words))
}

pub(super) fn refuses_parameter(error: &sqlx::Error, name: &str) -> bool {
    pooler_says(error, "unsupported startup parameter") && pooler_says(error, name)
}

/// What to change when a pooler's configuration is at odds with the store.
pub(super) fn pooler_cure(error: &sqlx::Error) -> Option<&'static str> {
    if refuses_parameter(error, "options") {
        Some("take `options` out of the URL and PGOPTIONS, and use ALTER ROLE … SET instead")
    } else if pooler_says(error, "statement pooling") {
        Some("set the pooler's pool_mode to transaction or session")
    } else {
        None
    }
}

pub(super) fn connect_error_kind(error: &sqlx::Error) -> ConnectErrorKind {
    match error {
        sqlx::Error::Configuration(_) => ConnectErrorKind::InvalidOptions,
        _ if has_code(error, &["28"]) => ConnectErrorKind::Authentication,
        _ if pooler_says(error, "authentication failed") => ConnectErrorKind::Authentication,
        _ if pooler_cure(error).is_some() => ConnectErrorKind::Unusable,
        _ if has_code(error, &["08", "53300", "57P"]) => ConnectErrorKind::Unreachable,
        sqlx::Error::Database(_) => ConnectErrorKind::Unusable,
        _ => ConnectErrorKind::Unreachable,
    }
}
