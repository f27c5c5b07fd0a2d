//! What the server's settings let it lose.

use sqlx::{FromRow, postgres::PgRow};

use crate::store::sql::OR_ACCEPT_LOSS;

/// What `sql/durability.sql` finds.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Durability {
    pub(super) risk: Option<Risk>,
    /// A commit can then be seen before it is safe, if its wait is cut short.
    pub(super) waits_for_standby: bool,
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

impl Risk {
    /// Whether a store that is running takes no new keys. A standby is asynchronous for as long as it
    /// takes to add one, and that must not be an outage.
    pub(super) fn stops_new_keys(self) -> bool {
        self != Self::AsynchronousStandby
    }
}
