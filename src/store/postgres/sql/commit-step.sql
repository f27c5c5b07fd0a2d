WITH given AS (
    SELECT decode(field[1], 'hex') AS storage_key, decode(field[2], 'hex') AS owner,
        decode(field[3], 'hex') AS name, decode(field[4], 'hex') AS value,
        CAST(field[5] AS interval) AS ttl, field[6] AS max_idle
    FROM string_to_array(CAST($1 AS text), ' ') AS field
)
INSERT INTO "idempotency_records_steps" (storage_key, name, value, recorded_at, purge_after)
SELECT storage_key, name, value, clock_timestamp(), clock_timestamp() + ttl FROM given
WHERE set_config('idle_in_transaction_session_timeout', max_idle, true) <> ''
    AND 1 = CAST(coalesce((
        SELECT text '1' FROM "idempotency_records" r
        WHERE r.storage_key = given.storage_key AND r.owner = given.owner AND r.expires_at IS NULL
        FOR SHARE
    ), 'tower-idempotency: this attempt no longer holds its key') AS integer)
