use std::mem;

use crate::{Postgres, wait_until};

/// A standby gives its `cluster_name` as its name, so these suit either role.
const SETTINGS: &[&str] = &[
    "cluster_name=pair",
    "synchronous_standby_names=pair",
    "wal_keep_size=64MB",
];

/// A PostgreSQL primary whose commits wait for its standby.
#[derive(Debug)]
pub struct PostgresPair {
    /// The server that takes writes.
    pub primary: Postgres,
    /// The read-only server.
    pub standby: Postgres,
}

impl PostgresPair {
    /// Starts both servers.
    pub fn start() -> Self {
        let mut pair = Self {
            primary: Postgres::start_with(SETTINGS),
            standby: Postgres::without_data(SETTINGS),
        };
        pair.attach_standby("sync");
        pair.primary.quicken_logins();
        pair
    }

    /// Starts a primary that does not wait for its standby.
    pub fn start_asynchronous() -> Self {
        let mut pair = Self {
            primary: Postgres::start(),
            standby: Postgres::without_data(&[]),
        };
        pair.attach_standby("async");
        pair
    }

    /// Promotes the standby, and brings the old primary back on its port as the new standby. Kill or
    /// pause the primary first.
    pub fn fail_over(&mut self) {
        mem::swap(&mut self.primary, &mut self.standby);
        assert_eq!(self.ask_primary("SELECT pg_promote()"), "t");
        self.attach_standby("sync");
    }

    fn attach_standby(&mut self, sync_state: &str) {
        self.standby.follow(&self.primary);
        wait_until("the standby follows", || {
            self.ask_primary("SELECT sync_state FROM pg_stat_replication") == sync_state
        });
    }

    fn ask_primary(&self, sql: &str) -> String {
        self.primary.psql(&self.primary.url(), sql)
    }
}
