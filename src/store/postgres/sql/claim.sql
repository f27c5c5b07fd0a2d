-- Acquires each key that has no rows, and returns it as `is_new`. Of the others it returns the rows.
-- It leaves out a key whose response is over $8 bytes, and one that another claim has just won.
-- $8 is NULL for a claim that is sent alone.
WITH given AS (
    SELECT * FROM unnest($1::bytea[], $2::bytea[], $3::smallint[], $4::interval[], $5::interval[],
            $6::bytea[], $7::bytea[])
        AS given (storage_key, owner, format, ttl, lease, fingerprint, scoped_key)
    -- An insert cannot skip a key that another transaction is inserting, so a batch gives up soon.
    WHERE $8::integer IS NULL OR (SELECT set_config('lock_timeout', '50ms', true)) <> ''
    {as_one_row}
), found AS (
    SELECT {columns}, given.storage_key, r.storage_key IS NULL AND l.storage_key IS NULL AS is_new
    FROM given {with_their_rows}
    WHERE (octet_length(r.response) <= $8) IS NOT FALSE
), lease AS (
    INSERT INTO "idempotency_records_leases"
        (storage_key, format, holder, settled_owners, lease_ends_at, expires_at)
    SELECT storage_key, format, owner, '', clock_timestamp() + lease, clock_timestamp() + lease + ttl
    FROM given WHERE storage_key = ANY (ARRAY (SELECT storage_key FROM found WHERE is_new))
    -- The same order in every instance, so that two batches cannot deadlock.
    ORDER BY storage_key
    ON CONFLICT DO NOTHING
    RETURNING storage_key
), record AS (
    INSERT INTO "idempotency_records"
        (storage_key, format, owner, attempt, claimed_at, fingerprint, scoped_key)
    SELECT storage_key, format, owner, 1, clock_timestamp(), fingerprint, scoped_key
    FROM given WHERE storage_key = ANY (ARRAY (SELECT storage_key FROM lease))
    ON CONFLICT DO NOTHING
    RETURNING storage_key, format
){stale_steps}
SELECT * FROM found WHERE NOT is_new OR storage_key = ANY (ARRAY (SELECT storage_key FROM record))
