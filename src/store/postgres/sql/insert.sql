-- Makes each row whose key has none, and returns it as `is_new`. Of the others it returns the rows.
-- It leaves out a row whose head is over $12 bytes, and a key that another writer has just won.
-- $12 is NULL for a write that is sent alone.
WITH given AS (
    SELECT * FROM unnest($1::bytea[], $2::bigint[], $3::bytea[], $4::bigint[], $5::interval[],
            $6::interval[], $7::bigint[], $8::interval[])
        AS given (storage_key, version, head, holder, lease, life, queue, queue_delay)
    -- An insert cannot skip a key that another transaction is inserting, so a batch gives up soon.
    WHERE $12::integer IS NULL OR (SELECT set_config('lock_timeout', '50ms', true)) <> ''
    {as_one_row}
), found AS (
    SELECT {columns}, coalesce(r.storage_key, l.storage_key) IS NULL AS is_new
    FROM given {with_their_rows}
    WHERE (octet_length(coalesce(r.response, r.head)) <= $12) IS NOT FALSE
), written AS (
    INSERT INTO "idempotency_records" (storage_key, format, version, head, held_by, claimed_at,
        lease_end, expires_at, queue, queue_delay)
    SELECT storage_key, 3, version, head, holder, clock_timestamp(),
        clock_timestamp() + lease, clock_timestamp() + life, queue, queue_delay
    FROM given WHERE storage_key = ANY (ARRAY (SELECT storage_key FROM found WHERE is_new))
    -- The same order in every instance, so that two batches cannot deadlock.
    ORDER BY storage_key
    ON CONFLICT DO NOTHING
    RETURNING storage_key, {synchronous}
){appended}
SELECT * FROM found WHERE NOT is_new OR storage_key = ANY (ARRAY (SELECT storage_key FROM written))
