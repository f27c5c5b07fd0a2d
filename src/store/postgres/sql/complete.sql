-- Completes each key for its holder, and returns it. It skips a key whose rows are locked.
WITH given AS (
    SELECT * FROM unnest($1::bytea[], $2::bytea[], $3::smallint[])
        AS given (storage_key, owner, format)
    {as_one_row}
), held AS (
    SELECT given.storage_key FROM given, LATERAL (
        SELECT l.storage_key FROM "idempotency_records_leases" l
        WHERE l.holder = given.owner AND {live_lease}
        FOR UPDATE SKIP LOCKED
    ) AS lease, LATERAL (
        SELECT FROM "idempotency_records" r
        WHERE r.storage_key = lease.storage_key AND r.owner = given.owner
            AND r.format = given.format AND r.response IS NULL
        FOR NO KEY UPDATE SKIP LOCKED
    ) AS record
), completed AS (
    UPDATE "idempotency_records"
    SET expires_at = clock_timestamp() + ($4::interval[])[array_position($1, storage_key)],
        response = ($5::bytea[])[array_position($1, storage_key)], previous_owner = NULL
    WHERE storage_key = ANY (ARRAY (SELECT storage_key FROM held))
    RETURNING storage_key
)
DELETE FROM "idempotency_records_leases"
WHERE storage_key = ANY (ARRAY (SELECT storage_key FROM completed))
RETURNING storage_key
