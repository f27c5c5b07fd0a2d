-- tower-idempotency: SQLite schema, version 3. It follows version 1: version 2 changed nothing.
-- A row of format 3 uses these columns, with claimed_at, lease_ends_at and expires_at.

ALTER TABLE "idempotency_records" ADD COLUMN version INTEGER;
ALTER TABLE "idempotency_records" ADD COLUMN queue INTEGER;
ALTER TABLE "idempotency_records" ADD COLUMN due_at INTEGER;
ALTER TABLE "idempotency_records" ADD COLUMN head BLOB;

CREATE INDEX "idempotency_records_queued" ON "idempotency_records" (storage_key, queue, due_at)
    WHERE queue IS NOT NULL;

CREATE TABLE "idempotency_records_entries" (
    storage_key BLOB NOT NULL,
    position    INTEGER NOT NULL,        -- from 1
    entry       BLOB NOT NULL,
    PRIMARY KEY (storage_key, position)
) STRICT;
