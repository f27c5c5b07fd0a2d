-- It also finds a key that has only entries: an earlier version deletes a row and leaves those.
SELECT asked.column1, format, expires_at, claimed_at, lease_ends_at, version, head,
    (SELECT max(position) FROM "idempotency_records_entries" WHERE storage_key = asked.column1) AS entries,
    attempt, fingerprint, owner, settled_owners, scoped_key, response
FROM (VALUES {keys}) AS asked LEFT JOIN "idempotency_records" ON storage_key = asked.column1
WHERE asked.column1 IS NOT NULL AND (format IS NOT NULL OR entries IS NOT NULL)
