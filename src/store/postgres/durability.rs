//! What the server's settings let it lose.

use std::{mem, time::Duration};

use parking_lot::Mutex;
use sqlx::{FromRow, postgres::PgRow};
use tokio::time::Instant;

use crate::store::sql::OR_ACCEPT_LOSS;

/// `pg_cancel_backend` ends a commit's wait for a standby with success, and a notice that sqlx does not
/// pass on. So a commit that took this long is not taken at its word.
const LONG_WAIT: Duration = Duration::from_secs(1);

/// What `sql/durability.sql` finds.
#[derive(Clone, Copy)]
pub(super) struct Durability {
    pub(super) risk: Option<Risk>,
    waits_for_standby: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub(super) enum Risk {
    #[error("`fsync` is off, so a power failure loses records: turn it on, {OR_ACCEPT_LOSS}")]
    NoFsync,
    #[error(
        "one of the store's tables is unlogged, so a crash empties it: use ALTER TABLE … SET \
         LOGGED, {OR_ACCEPT_LOSS}"
    )]
    Unlogged,
    #[error(
        "it has a standby that commits do not wait for, so a failover to that loses records: set \
         `synchronous_standby_names`, {OR_ACCEPT_LOSS}"
    )]
    AsynchronousStandby,
}

impl Durability {
    pub(super) fn decode(row: &PgRow) -> sqlx::Result<Self> {
        let (lacks_fsync, is_unlogged, has_standby, waits_for_standby): (_, _, bool, bool) =
            FromRow::from_row(row)?;
        let risks = [
            (lacks_fsync, Risk::NoFsync),
            (is_unlogged, Risk::Unlogged),
            (has_standby && !waits_for_standby, Risk::AsynchronousStandby),
        ];
        Ok(Self {
            risk: (risks.into_iter()).find_map(|(is_so, risk)| bool::then_some(is_so, risk)),
            waits_for_standby,
        })
    }
}

/// The server as it was last seen. Settings can be reloaded, and a failover brings another server's.
pub(super) struct Watch {
    seen: Mutex<Durability>,
    accepts_loss: bool,
}

impl Watch {
    pub(super) fn new(seen: Durability, accepts_loss: bool) -> Self {
        let seen = Mutex::new(seen);
        Self { seen, accepts_loss }
    }

    pub(super) fn update(&self, now: Durability) {
        let before = mem::replace(&mut *self.seen.lock(), now);
        if let Some(risk) = now
            .risk
            .filter(|_| now.risk != before.risk && !self.accepts_loss)
        {
            tracing::error!(%risk, "PostgreSQL has become unsafe for records");
        }
    }

    /// A standby is asynchronous for as long as it takes to add one, and that must not be an outage.
    pub(super) fn stops_new_keys(&self) -> Option<Risk> {
        let risk = self.seen.lock().risk;
        risk.filter(|risk| *risk != Risk::AsynchronousStandby && !self.accepts_loss)
    }

    /// A commit can then be seen before it is safe, if its wait is cut short.
    pub(super) fn waits_for_standby(&self) -> bool {
        self.seen.lock().waits_for_standby
    }

    /// Whether a commit that was sent then, and has just succeeded, may be missing from the standby.
    pub(super) fn doubts(&self, sent: Instant) -> bool {
        self.waits_for_standby() && sent.elapsed() >= LONG_WAIT
    }
}
