INSERT INTO "idempotency_records" (storage_key, format, expires_at, claimed_at, lease_ends_at,
    version, queue, due_at, head, settled_owners)
VALUES (?1, 3, ?2, ?3, ?4, ?5, ?6, ?7, ?8, x'')
ON CONFLICT (storage_key) DO UPDATE
SET format = 3, expires_at = ?2, claimed_at = ?3, lease_ends_at = ?4, version = ?5, queue = ?6,
    due_at = ?7, head = ?8, settled_owners = x'', attempt = NULL, fingerprint = NULL, owner = NULL,
    previous_owner = NULL, scoped_key = NULL, response = NULL
