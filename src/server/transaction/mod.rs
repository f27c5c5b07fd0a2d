//! The PostgreSQL request transaction: the handler's handle, and which responses commit.

#[cfg(feature = "axum")]
mod axum;
mod commit;
mod handle;

#[cfg(feature = "axum")]
pub use self::axum::MissingTransaction;
pub(super) use commit::Commit;
pub(super) use handle::attach;
pub use handle::{CommitOnError, Transaction, TransactionConnection};
