-- tower-idempotency: what version 3 adds to the PostgreSQL schema.

-- A row of format 3 has these columns, `claimed_at` and `expires_at`, and no lease's row. The earlier
-- tables and columns stay: a binary that missed them would take that for an outage, and not refuse.
ALTER TABLE "idempotency_records"
    ALTER attempt DROP NOT NULL,
    ALTER fingerprint DROP NOT NULL,
    ALTER scoped_key DROP NOT NULL,
    ADD version     bigint,
    ADD held_by     bigint,              -- whose transaction may add an entry
    ADD lease_end   timestamptz,
    ADD queue       bigint,
    ADD queue_delay interval,
    ADD head        bytea;
CREATE INDEX ON "idempotency_records" (storage_key) WHERE queue IS NOT NULL;

-- A row for each entry, so that a step writes only its own bytes and conflicts with no other.
CREATE TABLE "idempotency_records_entries" (
    position    bigint GENERATED ALWAYS AS IDENTITY,
    id          bigint NOT NULL,
    storage_key bytea NOT NULL REFERENCES "idempotency_records" ON DELETE CASCADE,
    value       bytea NOT NULL,
    PRIMARY KEY (storage_key, id)
) WITH (vacuum_truncate = false);        -- often empty, and truncating it would block claims
