//! The statements on the table of steps.

use std::time::Duration;

use sqlx::{PgConnection, Row as _, SqlStr, postgres::PgRow};

use super::statements::{Statement, as_owner, at_key};
use crate::store::{
    Claim, StepEntry, StorageKey,
    machine::{Row, Step},
    sql::Table,
};

pub(super) const SCHEMA: &str = include_str!("sql/schema-v2.sql");

/// Run by the handler in its own transaction. Its lock on the record makes a takeover wait for the
/// commit, and the cast is plain SQL's way to raise an error.
const COMMIT: &str = include_str!("sql/commit-step.sql");

const READ_ALL: &str = r#"
    SELECT name, value FROM "idempotency_records_steps" WHERE storage_key = $1 ORDER BY recorded_at"#;

/// The idle `DELETE` makes a standby refuse it. One that lags would deny a step that has committed.
const READ_ONE: &str = r#"
    WITH on_the_primary AS (DELETE FROM "idempotency_records_steps" WHERE false)
    SELECT value FROM "idempotency_records_steps" WHERE storage_key = $1 AND name = $2"#;

/// It locks the lease and not the record, and so never waits for another step's transaction.
const RECORD: &str = r#"
    INSERT INTO "idempotency_records_steps" (storage_key, name, value, recorded_at, purge_after)
    SELECT $1, $3, $4, clock_timestamp(), clock_timestamp() + $5 FROM "idempotency_records_leases"
    WHERE storage_key = $1 AND holder = $2 AND format = 2 AND expires_at > clock_timestamp()
        AND EXISTS (SELECT FROM "idempotency_records" WHERE storage_key = $1 AND format = 2)
    FOR SHARE
    ON CONFLICT DO NOTHING
    RETURNING 1"#;

const DELETE: &str = r#"DELETE FROM "idempotency_records_steps" WHERE storage_key = $1"#;

/// Steps do not go with their record, since a version that knows nothing of them may purge that.
const PURGE: &str = r#"
    WITH purged AS (
        DELETE FROM "idempotency_records_steps" WHERE ctid = ANY (ARRAY (
            SELECT ctid FROM "idempotency_records_steps" s
            WHERE purge_after <= now()
                AND NOT EXISTS (SELECT FROM "idempotency_records" WHERE storage_key = s.storage_key)
            ORDER BY purge_after LIMIT $1 FOR UPDATE SKIP LOCKED))
        RETURNING 1
    )
    SELECT count(*) FROM purged"#;

pub(super) struct StepsTable {
    /// Whether it exists, and the store's role may write it.
    pub(super) is_usable: bool,
    pub(super) commit: String,
    pub(super) read_one: SqlStr,
    pub(super) delete: SqlStr,
    pub(super) purge: SqlStr,
    read_all: SqlStr,
    record: SqlStr,
}

impl StepsTable {
    pub(super) fn new(table: &Table, is_usable: bool) -> Self {
        Self {
            is_usable,
            commit: table.rename(COMMIT),
            read_one: table.statement(READ_ONE),
            delete: table.statement(DELETE),
            purge: table.statement(PURGE),
            read_all: table.statement(READ_ALL),
            record: table.statement(RECORD),
        }
    }

    pub(super) fn read_all(&self, key: &StorageKey) -> Statement<'static> {
        at_key(&self.read_all, key)
    }

    /// The rows of a record's steps, or none if it is not resumable.
    pub(super) async fn of(
        &self,
        row: Option<&Row<'_>>,
        key: &StorageKey,
        connection: &mut PgConnection,
    ) -> sqlx::Result<Vec<PgRow>> {
        match row.and_then(|row| row.steps.as_ref()) {
            Some(_) => self.read_all(key).fetch_all(connection).await,
            None => Ok(Vec::new()),
        }
    }

    /// It adds no row unless the claim holds the key and the step is new.
    pub(super) fn record(&self, claim: &Claim, step: &StepEntry) -> Statement<'static> {
        as_owner(&self.record, claim)
            .bind(&step.name[..])
            .bind(&step.value[..])
            .bind(claim.ttl())
    }
}

/// Puts the rows of its steps into a resumable record.
pub(super) fn fill<'a>(row: &mut Row<'a>, found: &'a [PgRow]) -> sqlx::Result<()> {
    for step in found {
        let (name, value) = (step.try_get("name")?, step.try_get("value")?);
        row.steps.get_or_insert_default().push(Step { name, value });
    }
    Ok(())
}

/// The one parameter of [`COMMIT`].
pub(super) fn parameter(claim: &Claim, step: &StepEntry) -> String {
    let owner = claim.owner();
    let fields = [
        &claim.storage_key().as_bytes()[..],
        owner.as_bytes(),
        &step.name,
        &step.value,
    ];
    // A frozen process loses its lock about when it loses its lease. The setting has 32 bits.
    let max_idle = (claim.lease()).clamp(Duration::from_secs(1), Duration::from_hours(24));
    let (minutes, max_idle) = (claim.ttl().as_secs() / 60, max_idle.as_millis());
    format!(
        "{} {minutes}min {max_idle}",
        fields.map(hex::encode).join(" ")
    )
}
