SELECT storage_key, format, expires_at, claimed_at, lease_ends_at, version,
    iif(length(head) > ?4, substr(head, 1, ?4), head), -- `substr` alone makes an empty head NULL.
    (SELECT max(position) FROM "idempotency_records_entries" WHERE storage_key = record.storage_key),
    attempt, fingerprint, owner, settled_owners, scoped_key, response
FROM "idempotency_records" AS record {index}
-- The plus keeps the planner from sorting the whole index of expiries.
WHERE storage_key > ?1 AND length(storage_key) = 32 AND +expires_at > ?2 AND ({condition})
ORDER BY storage_key LIMIT ?3
