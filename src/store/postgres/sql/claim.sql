-- Acquires a key that has no rows. Otherwise it writes nothing and returns them.
WITH lease AS (
    INSERT INTO "idempotency_records_leases"
        (storage_key, format, holder, settled_owners, lease_ends_at, expires_at)
    SELECT $1, {format}, $2, '', clock_timestamp() + $3, clock_timestamp() + $3 + $4
    WHERE NOT EXISTS (SELECT FROM "idempotency_records" WHERE storage_key = $1)
    ON CONFLICT DO NOTHING
    RETURNING 1
), record AS (
    INSERT INTO "idempotency_records"
        (storage_key, format, owner, attempt, claimed_at, fingerprint, scoped_key)
    SELECT $1, {format}, $2, 1, clock_timestamp(), $5, $6 FROM lease
    ON CONFLICT DO NOTHING
    RETURNING 1
){stale_steps}
SELECT {columns}, EXISTS (SELECT FROM record) AS acquired
FROM (SELECT) AS one
LEFT JOIN "idempotency_records" r ON r.storage_key = $1
LEFT JOIN "idempotency_records_leases" l ON l.storage_key = $1
