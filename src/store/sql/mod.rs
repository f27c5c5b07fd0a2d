//! What the PostgreSQL and SQLite stores share.

mod purge;
mod table;
mod url;

pub(super) use purge::{PURGE_INTERVAL, Purge, Purger};
pub(super) use table::{DEFAULT_TABLE, Table};
pub(super) use url::{OR_ACCEPT_LOSS, take_accept_loss};
