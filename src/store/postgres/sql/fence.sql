INSERT INTO "idempotency_records_entries" (storage_key, id, value)
SELECT storage_key, id, value FROM (
    SELECT decode(field[1], 'hex') AS storage_key, CAST(field[2] AS bigint) AS holder,
        CAST(field[3] AS bigint) AS id, decode(field[4], 'hex') AS value, field[5] AS max_idle
    FROM string_to_array(CAST($1 AS text), ' ') AS field
) AS given
WHERE set_config('idle_in_transaction_session_timeout', max_idle, true) <> ''
    AND {synchronous}
    AND 1 = CAST(coalesce((
        SELECT text '1' FROM "idempotency_records" r
        WHERE r.storage_key = given.storage_key AND r.held_by = given.holder AND r.format = 3
        FOR KEY SHARE
    ), 'tower-idempotency: this attempt no longer holds its key') AS integer)
