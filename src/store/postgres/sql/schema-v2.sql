-- tower-idempotency: what version 2 adds to the PostgreSQL schema. Only resumable routes need it.

-- A row for each write of a step, so that concurrent steps never conflict at any isolation level.
CREATE TABLE "idempotency_records_steps" (
    recorded_at    timestamptz NOT NULL,
    purge_after    timestamptz NOT NULL, -- from then on it goes as soon as its record has gone
    storage_key    bytea NOT NULL,
    name           bytea NOT NULL,
    value          bytea NOT NULL,
    PRIMARY KEY (storage_key, name)
);
CREATE INDEX ON "idempotency_records_steps" (purge_after);
