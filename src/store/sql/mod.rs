//! What the PostgreSQL and SQLite stores share.

pub(super) mod columns;
mod listing;
mod purge;
mod table;

pub(super) use listing::{Scan, Scanned};
pub(super) use purge::{PURGE_BATCH, PURGE_INTERVAL, Purge, Purger};
pub(super) use table::{DEFAULT_TABLE, Table};
