//! The store's statements. `$1` is the storage key, or an array of them.

use sqlx::{AssertSqlSafe, Postgres, SqlSafeStr, SqlStr, postgres::PgArguments, query::Query};

use crate::store::{Row, StorageKey, sql::Table};

/// Run by the handler in its own transaction. The cast is plain SQL's way to raise an error, and
/// `FOR KEY SHARE` is the one lock that lets renewals through at every isolation level.
const FENCE: &str = include_str!("sql/fence.sql");

const INSERT: &str = include_str!("sql/insert.sql");

/// True, and has this transaction's commit wait for the disk and for a synchronous standby, whatever
/// the server, the role or the session has set. It is part of each statement that needs it, since a
/// pooler keeps no session's settings.
const SYNCHRONOUS: &str = "(SELECT current_setting('synchronous_commit') IN ('on', 'remote_apply') \
    OR set_config('synchronous_commit', 'on', true) <> '')";

/// True, and has the statement's commit wait until a synchronous standby has all that it has read.
/// Only a commit that has logged something waits, and a row lock is the least that is logged. A standby
/// refuses it.
const CONFIRMED: &str = r#"(SELECT count(*) >= 0 FROM (
    SELECT FROM "idempotency_records"
    WHERE storage_key = {key} AND current_setting('synchronous_standby_names') <> '' AND {synchronous}
    FOR KEY SHARE) AS locked)"#;

/// What [`Found`](super::found::Found) reads.
const COLUMNS: &str = include_str!("sql/columns.sql");

/// It leaves nothing out. The planner cannot evaluate it and estimates one row, so it keeps one plan
/// for batches of every size, and does not make a new one for each.
const AS_ONE_ROW: &str = "LIMIT (SELECT cardinality($1))";

/// `OFFSET 0` makes each a look-up by key. A plain join would read all of a table that was empty when
/// it was last analysed.
///
/// An open record of format 1 or 2 has its times in the table of leases. A row there that expired at
/// minus infinity is only a placeholder for a lock.
const WITH_THEIR_ROWS: &str = r#"
    LEFT JOIN LATERAL (
        SELECT * FROM "idempotency_records" WHERE storage_key = given.storage_key OFFSET 0
    ) r ON true
    LEFT JOIN LATERAL (
        SELECT * FROM "idempotency_records_leases"
        WHERE storage_key = given.storage_key AND isfinite(expires_at) AND r.expires_at IS NULL
            AND (r.format IS NOT NULL OR {with_markers})
        OFFSET 0
    ) l ON true"#;

/// A bare comparison would imply an expiry. A plan that was made for an empty table could then take
/// the index of those, and walk all of it for each key.
const IS_AS_EXPECTED: &str = "r.storage_key = given.storage_key AND r.format = 3 \
    AND r.version = given.expected AND coalesce(r.expires_at > clock_timestamp(), false)";

/// Part of both writes: the entries of each row that was `written`.
const APPENDED: &str = r#", appended AS (
    INSERT INTO "idempotency_records_entries" (storage_key, id, value)
    SELECT * FROM unnest($9::bytea[], $10::bigint[], $11::bytea[]) AS entry (storage_key, id, value)
    WHERE storage_key = ANY (ARRAY (SELECT storage_key FROM written))
)"#;

/// A row for each key, unless its head and entries are over `$2` bytes. It gives the entries only for
/// the keys in `$3`.
const READ: &str = r#"
    SELECT {columns}, entries.list
    FROM (SELECT * FROM unnest($1::bytea[]) AS storage_key {as_one_row}) AS given {with_their_rows},
        LATERAL (
            SELECT array_agg(value ORDER BY position) AS list, sum(octet_length(value)) AS bytes
            FROM "idempotency_records_entries"
            WHERE storage_key = given.storage_key AND r.format = 3
                AND given.storage_key = ANY ($3::bytea[])
        ) AS entries
    WHERE (octet_length(coalesce(r.response, r.head, '')) + coalesce(entries.bytes, 0) <= $2::integer)
        IS NOT FALSE AND {condition}"#;

/// `$3` is a queue.
const SCAN: &str = r#"
    SELECT {columns} FROM (
        SELECT storage_key FROM "idempotency_records" WHERE storage_key > $1 AND ({wanted})
        ORDER BY storage_key LIMIT $2
    ) AS given {with_their_rows}
    ORDER BY given.storage_key"#;

const IS_LEASED: &str = "lease_end IS NOT NULL OR format <> 3 AND response IS NULL OR format > 3";
const IS_QUEUED: &str = "queue IS NOT NULL";
const IS_DUE: &str = "queue = $3::bigint AND lease_end + queue_delay <= now()";

/// Waits for a write of the row, and not for a transaction that has passed the fence.
const LOCK: &str = r#"SELECT FROM "idempotency_records" WHERE storage_key = $1 FOR NO KEY UPDATE"#;

/// Waits for those too. A writer of format 1 or 2 locks the lease first, and so does this.
const LOCK_OUT_THE_HOLDER: &str = r#"
    WITH lease AS (SELECT FROM "idempotency_records_leases" WHERE storage_key = $1 FOR UPDATE)
    SELECT FROM "idempotency_records"
    WHERE storage_key = $1 AND (SELECT count(*) FROM lease) >= 0 FOR UPDATE"#;

/// What a key of format 1 or 2 has in other tables.
const WITHOUT_OLD_ROWS: &str = r#"
    WITH lease AS (DELETE FROM "idempotency_records_leases" WHERE storage_key = $1),
        steps AS (DELETE FROM "idempotency_records_steps" WHERE storage_key = $1)"#;

const REMOVE: &str =
    r#"{without_old_rows} DELETE FROM "idempotency_records" WHERE storage_key = $1"#;

/// Makes a row of another format one of format 3, at the version `$2`, for the write that follows. An
/// old binary may have written it over an expired row, and left that one's entries.
const ADOPT: &str = r#"
    {without_old_rows}, stale AS (DELETE FROM "idempotency_records_entries" WHERE storage_key = $1)
    UPDATE "idempotency_records"
    SET format = 3, version = $2, held_by = NULL,
        lease_end = timestamptz 'epoch' + $3 * interval '1 microsecond',
        expires_at = timestamptz 'epoch' + $4 * interval '1 microsecond',
        attempt = NULL, fingerprint = NULL, owner = NULL, previous_owner = NULL, scoped_key = NULL,
        response = NULL
    WHERE storage_key = $1"#;

/// A standby that lags would deny an entry that has committed, so it must refuse this.
const COMMITTED: &str = r#"
    SELECT value FROM "idempotency_records_entries"
    WHERE storage_key = $1 AND id = $2 AND {confirmed}"#;

/// What a request transaction asks of its connection: its server process, its role as a literal, and
/// whether it could store a response.
const DESCRIBE: &str = "
    SELECT pg_backend_pid(), quote_literal(current_setting('role')),
        current_setting('transaction_read_only') = 'off'
            AND has_table_privilege(to_regclass({records}), 'UPDATE') IS NOT FALSE
            AND has_table_privilege(to_regclass({entries}), 'INSERT') IS NOT FALSE";

/// The first setting is local to the request transaction, so it is gone if the handler ended that.
pub(super) const IS_OPEN_AND_ROLE: &str = "
    SELECT current_setting('tower_idempotency.open', true) IS NOT DISTINCT FROM 'on',
        current_setting('role')";

/// For the fence and scans, on a connection of anyone's. A plan that was made for an empty table would
/// read all of it in a burst.
pub(super) const USE_INDEXES: &str = "SET LOCAL enable_seqscan = off; SET LOCAL jit = off";

/// In milliseconds, and zero for a server process that is running a statement.
pub(super) const IDLE_TIME: &str = "
    SELECT CASE WHEN state LIKE 'idle%'
        THEN (date_part('epoch', clock_timestamp() - state_change) * 1e3)::bigint ELSE 0 END
    FROM pg_stat_activity WHERE pid = $1";

/// The fence, and then back to the handler's role, `$2`, as which deferred triggers must run.
const STAGE: &str =
    "WITH fenced AS ({fence} RETURNING 1) SELECT set_config('role', $2, true) FROM fenced";

/// A row takes its entries with it. Other instances' batches are skipped.
///
/// An open record of format 1 or 2 goes with its lease, and the steps of format 2 after their record.
const PURGE: &str = r#"
    WITH expired AS (
        DELETE FROM "idempotency_records" WHERE storage_key = ANY (ARRAY (
            SELECT storage_key FROM "idempotency_records" WHERE expires_at <= now()
            ORDER BY expires_at LIMIT $1 FOR UPDATE SKIP LOCKED))
        RETURNING 1
    ), leases AS (
        DELETE FROM "idempotency_records_leases" WHERE storage_key = ANY (ARRAY (
            SELECT storage_key FROM "idempotency_records_leases" WHERE expires_at <= now()
            ORDER BY expires_at LIMIT $1 FOR UPDATE SKIP LOCKED))
        RETURNING storage_key
    ), abandoned AS (
        DELETE FROM "idempotency_records"
        WHERE storage_key = ANY (ARRAY (SELECT storage_key FROM leases)) AND expires_at IS NULL
    ), steps AS (
        DELETE FROM "idempotency_records_steps" WHERE ctid = ANY (ARRAY (
            SELECT ctid FROM "idempotency_records_steps" s
            WHERE purge_after <= now()
                AND NOT EXISTS (SELECT FROM "idempotency_records" WHERE storage_key = s.storage_key)
            ORDER BY purge_after LIMIT $1 FOR UPDATE SKIP LOCKED))
        RETURNING 1
    )
    SELECT greatest((SELECT count(*) FROM expired), (SELECT count(*) FROM leases),
        (SELECT count(*) FROM steps))"#;

pub(super) type Statement<'q> = Query<'q, Postgres, PgArguments>;

pub(super) fn at_key<'q>(sql: &SqlStr, key: &StorageKey) -> Statement<'q> {
    sqlx::query(sql.clone()).bind(key.as_bytes())
}

pub(super) struct Statements {
    pub(super) insert: SqlStr,
    pub(super) insert_with_entries: SqlStr,
    pub(super) update: SqlStr,
    pub(super) read: SqlStr,
    pub(super) read_confirmed: SqlStr,
    pub(super) scan_all: SqlStr,
    pub(super) scan_leased: SqlStr,
    pub(super) scan_queued: SqlStr,
    pub(super) scan_due: SqlStr,
    pub(super) lock: SqlStr,
    pub(super) lock_out_the_holder: SqlStr,
    pub(super) remove: SqlStr,
    pub(super) adopt: SqlStr,
    pub(super) fence: String,
    pub(super) committed: SqlStr,
    pub(super) describe: String,
    pub(super) durability: SqlStr,
    pub(super) stage: SqlStr,
    pub(super) purge: SqlStr,
}

impl Statements {
    pub(super) fn new(table: &Table) -> Self {
        let fill = |sql: &str, parts: &[(&str, &str)]| {
            let common = [
                ("{columns}", COLUMNS),
                ("{with_their_rows}", WITH_THEIR_ROWS),
                ("{as_one_row}", AS_ONE_ROW),
                ("{is_as_expected}", IS_AS_EXPECTED),
                ("{without_old_rows}", WITHOUT_OLD_ROWS),
                ("{fence}", FENCE),
                ("{confirmed}", CONFIRMED),
                ("{synchronous}", SYNCHRONOUS),
            ];
            let defaults = [
                ("{head}", "r.head"),
                ("{response}", "r.response"),
                ("{appended}", APPENDED),
                ("{is_counted}", "true"),
                ("{step}", "value"),
                ("{with_markers}", "false"),
                ("{condition}", "true"),
                ("{key}", "$1"),
            ];
            let parts = common.iter().chain(parts).chain(&defaults);
            table.statement(&parts.fold(sql.to_owned(), |sql, (name, it)| sql.replace(name, it)))
        };
        let statement = |sql| fill(sql, &[]);
        let preview = |column| format!("substr({column}, 1, {})", Row::PREVIEW);
        let [head, response, step] = ["r.head", "r.response", "value"].map(preview);
        let scan = |wanted| {
            let cut = [
                ("{head}", &*head),
                ("{response}", &response),
                ("{step}", &step),
            ];
            fill(&SCAN.replace("{wanted}", wanted), &cut)
        };
        // The schema's name is the server's, and may hold any character.
        let literal = |name| {
            let name = hex::encode(table.rename(name));
            format!("convert_from(decode('{name}', 'hex'), 'UTF8')")
        };
        let with_names = |sql: &str| {
            sql.replace("{records}", &literal(r#""idempotency_records""#))
                .replace("{entries}", &literal(r#""idempotency_records_entries""#))
        };
        Self {
            // This is all that a replay sends, so it leaves out what that does not need.
            insert: fill(
                INSERT,
                &[
                    ("{appended}", ""),
                    ("{is_counted}", "r.lease_end IS NOT NULL"),
                    // A key that an old format released. A write under its lock goes past that.
                    ("{with_markers}", "$12::integer IS NOT NULL"),
                ],
            ),
            insert_with_entries: statement(INSERT),
            update: statement(include_str!("sql/update.sql")),
            // An old route's name is a lease with no record.
            read: fill(READ, &[("{with_markers}", "true")]),
            read_confirmed: fill(
                &READ.replace("{condition}", CONFIRMED),
                &[("{with_markers}", "true"), ("{key}", "($1::bytea[])[1]")],
            ),
            scan_all: scan("true"),
            scan_leased: scan(IS_LEASED),
            scan_queued: scan(IS_QUEUED),
            scan_due: scan(IS_DUE),
            lock: statement(LOCK),
            lock_out_the_holder: statement(LOCK_OUT_THE_HOLDER),
            remove: statement(REMOVE),
            adopt: statement(ADOPT),
            fence: statement(FENCE).as_str().to_owned(),
            committed: statement(COMMITTED),
            describe: with_names(DESCRIBE),
            durability: AssertSqlSafe(with_names(include_str!("sql/durability.sql")))
                .into_sql_str(),
            stage: statement(STAGE),
            purge: statement(PURGE),
        }
    }
}
