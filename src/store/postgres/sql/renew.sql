-- Renews each lease for its holder, and returns its key. It skips a lease that is locked.
WITH given AS (
    SELECT * FROM unnest($1::bytea[], $2::bytea[], $3::smallint[])
        AS given (storage_key, owner, format)
    {as_one_row}
), held AS (
    SELECT given.storage_key FROM given, LATERAL (
        SELECT FROM "idempotency_records_leases" l
        WHERE l.holder = given.owner AND {live_lease} AND {open_record}
        FOR NO KEY UPDATE SKIP LOCKED
    ) AS lease
)
UPDATE "idempotency_records_leases"
SET (lease_ends_at, expires_at) = (
    SELECT clock_timestamp() + ($5::interval[])[n], clock_timestamp() + $5[n] + ($4::interval[])[n]
    FROM array_position($1, storage_key) AS n
)
WHERE storage_key = ANY (ARRAY (SELECT storage_key FROM held))
RETURNING storage_key
