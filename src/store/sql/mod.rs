//! What the PostgreSQL and SQLite stores share.

mod purge;
mod table;

pub(super) use purge::{PURGE_BATCH, PURGE_INTERVAL, Purge, Purger};
pub(super) use table::{DEFAULT_TABLE, Table};
