//! The statements on records and leases. `$1` is the storage key, or an array of them.

use sqlx::{Postgres, SqlStr, postgres::PgArguments, query::Query};

use crate::store::{
    Claim, SETTLED_OWNERS_KEPT, StorageKey,
    sql::{
        Table,
        columns::{ORDINARY, RESUMABLE},
    },
};

pub(super) const SCHEMA: &str = include_str!("sql/schema-v1.sql");

const COLUMNS: &str = include_str!("sql/columns.sql");

/// It leaves nothing out. The planner cannot evaluate it and estimates one row, so it keeps one plan
/// for batches of every size, and does not make a new one for each.
const AS_ONE_ROW: &str = "LIMIT (SELECT cardinality($1))";

/// `OFFSET 0` makes each a look-up by key. A plain join would read all of a table that was empty when
/// it was last analysed, as that of the leases often is.
///
/// A completed record has no use for its lease. One that expired at minus infinity is the placeholder
/// of [`LOCK_LEASE`].
const WITH_THEIR_ROWS: &str = r#"
    LEFT JOIN LATERAL (
        SELECT * FROM "idempotency_records" WHERE storage_key = given.storage_key OFFSET 0
    ) r ON true
    LEFT JOIN LATERAL (
        SELECT * FROM "idempotency_records_leases"
        WHERE storage_key = given.storage_key AND isfinite(expires_at) AND r.expires_at IS NULL
        OFFSET 0
    ) l ON true"#;

const LIVE_LEASE: &str = "l.storage_key = given.storage_key AND l.format = given.format \
    AND l.expires_at > clock_timestamp()";

const OPEN_RECORD: &str = r#"EXISTS (
    SELECT FROM "idempotency_records" r
    WHERE r.storage_key = given.storage_key AND r.format = given.format AND r.response IS NULL
    OFFSET 0)"#;

/// A row for each key, unless its response is over `$2` bytes.
const READ: &str = r#"
    SELECT {columns}, given.storage_key
    FROM (SELECT * FROM unnest($1::bytea[]) AS storage_key {as_one_row}) AS given {with_their_rows}
    WHERE (octet_length(r.response) <= $2::integer) IS NOT FALSE"#;

const SCAN: &str = r#"
    SELECT {columns}, r.storage_key FROM "idempotency_records" r
    LEFT JOIN "idempotency_records_leases" l ON l.storage_key = r.storage_key AND l.storage_key > $1
    WHERE r.storage_key > $1 AND ($2 OR r.response IS NULL OR r.format <> 1)
    ORDER BY r.storage_key LIMIT $3"#;

/// Part of a resumable claim. The steps of the key's last record may not have been purged yet.
const STALE_STEPS: &str = r#", stale AS (
    DELETE FROM "idempotency_records_steps"
    WHERE storage_key = ANY (ARRAY (SELECT storage_key FROM record WHERE format = 2))
)"#;

/// Settles an owner that does not hold the key. This guards only against a claim still on its way,
/// which would not survive a crash of the server either, so the commit need not wait for the disk.
const SETTLE: &str = r#"
    UPDATE "idempotency_records_leases" l
    SET settled_owners = substr(settled_owners || $2, length(settled_owners) + 17 - {settled_bytes})
    FROM (SELECT $1::bytea, $3::smallint) AS given (storage_key, format)
    WHERE l.holder IS DISTINCT FROM $2 AND position($2 IN l.settled_owners) = 0
        AND {live_lease} AND {open_record}
    RETURNING set_config('synchronous_commit', 'off', true)"#;

/// Locks the lease's row, even if there is none yet.
const LOCK_LEASE: &str = r#"
    INSERT INTO "idempotency_records_leases" (storage_key, format, settled_owners, expires_at)
    VALUES ($1, 1, '', '-infinity')
    ON CONFLICT (storage_key) DO UPDATE SET format = 1 WHERE false"#;

const WRITE_LEASE: &str = r#"
    UPDATE "idempotency_records_leases"
    SET format = $2, holder = $3, settled_owners = $4,
        lease_ends_at = timestamptz 'epoch' + $5 * interval '1 microsecond',
        expires_at = timestamptz 'epoch' + $6 * interval '1 microsecond'
    WHERE storage_key = $1"#;

const DELETE_LEASE: &str = r#"DELETE FROM "idempotency_records_leases" WHERE storage_key = $1"#;

/// A request transaction completes a record without the lease's lock. So this statement and the
/// next do nothing unless the record's expiry is still `$2`, as it was read.
const WRITE_RECORD: &str = r#"
    INSERT INTO "idempotency_records" AS r (storage_key, format, attempt, fingerprint, owner,
        previous_owner, scoped_key, response, claimed_at, expires_at)
    VALUES ($1, $3, $4, $5, $6, $7, $8, $9,
        timestamptz 'epoch' + $10 * interval '1 microsecond',
        timestamptz 'epoch' + $11 * interval '1 microsecond')
    ON CONFLICT (storage_key) DO UPDATE
    SET format = $3, attempt = $4, fingerprint = $5, owner = $6, previous_owner = $7,
        scoped_key = $8, response = $9,
        claimed_at = excluded.claimed_at, expires_at = excluded.expires_at
    WHERE (date_part('epoch', r.expires_at) * 1e6)::bigint IS NOT DISTINCT FROM $2"#;

const DELETE_RECORD: &str = r#"
    DELETE FROM "idempotency_records"
    WHERE storage_key = $1 AND (date_part('epoch', expires_at) * 1e6)::bigint IS NOT DISTINCT FROM $2"#;

/// What a request transaction asks of its connection: its server process, its role as a literal, and
/// whether it could store a response.
const DESCRIBE: &str = "
    SELECT pg_backend_pid(), quote_literal(current_setting('role')),
        current_setting('transaction_read_only') = 'off'
            AND has_table_privilege(to_regclass({records}), 'UPDATE') IS NOT FALSE";

/// The first setting is local to the request transaction, so it is gone if the handler ended that.
pub(super) const IS_OPEN_AND_ROLE: &str = "
    SELECT current_setting('tower_idempotency.open', true) IS NOT DISTINCT FROM 'on',
        current_setting('role')";

/// In milliseconds, and zero for a server process that is running a statement.
pub(super) const IDLE_TIME: &str = "
    SELECT CASE WHEN state LIKE 'idle%'
        THEN (date_part('epoch', clock_timestamp() - state_change) * 1e3)::bigint ELSE 0 END
    FROM pg_stat_activity WHERE pid = $1";

/// The request transaction's fenced write. An `UPDATE` would read the index, and at SERIALIZABLE
/// make requests conflict merely because their keys share a page; `ON CONFLICT` does not.
///
/// It then goes back to the handler's role, `$7`, as which deferred triggers must run.
const STAGE: &str = r#"
    WITH written AS (
        INSERT INTO "idempotency_records" AS r (storage_key, format, owner, attempt, claimed_at,
            expires_at, response, fingerprint, scoped_key)
        VALUES ($1, 1, $2, 1, clock_timestamp(), clock_timestamp() + $3, $4, $5, $6)
        ON CONFLICT (storage_key) DO UPDATE
        SET response = excluded.response, expires_at = excluded.expires_at, previous_owner = NULL
        WHERE r.owner = $2 AND r.response IS NULL AND r.format = 1
        RETURNING 1
    )
    SELECT count(*) > 0 AS held, set_config('role', $7, true) FROM written"#;

/// Waits for whoever is writing the record's row, even if that is an insert. It is rolled back.
const LOCK_RECORD: &str = r#"
    INSERT INTO "idempotency_records"
        (storage_key, format, attempt, claimed_at, fingerprint, scoped_key)
    VALUES ($1, 1, 0, now(), '', '')
    ON CONFLICT (storage_key) DO UPDATE SET format = 1 WHERE false"#;

/// Waits for any step's transaction that has passed its check of the owner.
const LOCK_STEPS: &str = r#"SELECT FROM "idempotency_records" WHERE storage_key = $1 FOR UPDATE"#;

/// A record that never completed goes with its lease. Other instances' batches are skipped.
const PURGE: &str = r#"
    WITH leases AS (
        DELETE FROM "idempotency_records_leases" WHERE storage_key = ANY (ARRAY (
            SELECT storage_key FROM "idempotency_records_leases" WHERE expires_at <= now()
            ORDER BY expires_at LIMIT $1 FOR UPDATE SKIP LOCKED))
        RETURNING storage_key
    ), abandoned AS (
        DELETE FROM "idempotency_records"
        WHERE storage_key = ANY (ARRAY (SELECT storage_key FROM leases)) AND expires_at IS NULL
    ), completed AS (
        DELETE FROM "idempotency_records" WHERE storage_key = ANY (ARRAY (
            SELECT storage_key FROM "idempotency_records" WHERE expires_at <= now()
            ORDER BY expires_at LIMIT $1 FOR UPDATE SKIP LOCKED))
        RETURNING 1
    )
    SELECT greatest((SELECT count(*) FROM leases), (SELECT count(*) FROM completed))"#;

pub(super) type Statement<'q> = Query<'q, Postgres, PgArguments>;

pub(super) fn at_key<'q>(sql: &SqlStr, key: &StorageKey) -> Statement<'q> {
    sqlx::query(sql.clone()).bind(key.as_bytes())
}

pub(super) fn as_owner<'q>(sql: &SqlStr, claim: &Claim) -> Statement<'q> {
    at_key(sql, claim.storage_key()).bind(claim.owner().as_bytes())
}

/// The format of the rows that `claim` writes.
pub(super) fn format_of(claim: &Claim) -> i16 {
    if claim.is_resumable() {
        RESUMABLE
    } else {
        ORDINARY
    }
}

pub(super) struct Statements {
    pub(super) claim: SqlStr,
    /// For a batch with a resumable claim. Other batches must work without the table of steps.
    pub(super) claim_resumable: SqlStr,
    pub(super) renew: SqlStr,
    pub(super) complete: SqlStr,
    pub(super) settle: SqlStr,
    pub(super) read: SqlStr,
    pub(super) scan: SqlStr,
    pub(super) lock_lease: SqlStr,
    pub(super) write_lease: SqlStr,
    pub(super) delete_lease: SqlStr,
    pub(super) write_record: SqlStr,
    pub(super) delete_record: SqlStr,
    pub(super) describe: String,
    pub(super) stage: SqlStr,
    pub(super) lock_record: SqlStr,
    pub(super) lock_steps: SqlStr,
    pub(super) purge: SqlStr,
}

impl Statements {
    /// `literal` is the name of the table of records, quoted as text.
    pub(super) fn new(table: &Table, literal: &str) -> Self {
        let statement = |sql: &str| {
            let sql = sql
                .replace("{columns}", COLUMNS)
                .replace("{response}", "r.response")
                .replace("{as_one_row}", AS_ONE_ROW)
                .replace("{with_their_rows}", WITH_THEIR_ROWS)
                .replace("{live_lease}", LIVE_LEASE)
                .replace("{open_record}", OPEN_RECORD)
                .replace("{settled_bytes}", &(16 * SETTLED_OWNERS_KEPT).to_string());
            table.statement(&sql)
        };
        let claim = |rest| statement(&include_str!("sql/claim.sql").replace("{stale_steps}", rest));
        let emptied = "CASE WHEN r.response IS NOT NULL THEN bytea '' END";
        Self {
            claim: claim(""),
            claim_resumable: claim(STALE_STEPS),
            renew: statement(include_str!("sql/renew.sql")),
            complete: statement(include_str!("sql/complete.sql")),
            settle: statement(SETTLE),
            read: statement(READ),
            scan: statement(&SCAN.replace("{columns}", &COLUMNS.replace("{response}", emptied))),
            lock_lease: statement(LOCK_LEASE),
            write_lease: statement(WRITE_LEASE),
            delete_lease: statement(DELETE_LEASE),
            write_record: statement(WRITE_RECORD),
            delete_record: statement(DELETE_RECORD),
            describe: DESCRIBE.replace("{records}", literal),
            stage: statement(STAGE),
            lock_record: statement(LOCK_RECORD),
            lock_steps: statement(LOCK_STEPS),
            purge: statement(PURGE),
        }
    }
}
