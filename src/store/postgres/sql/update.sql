-- Writes each row that is at its expected version, and returns its key. It skips one that is locked.
--
-- Only FOR UPDATE waits for a transaction that has passed the fence, and fails one that began earlier.
-- So a row that loses its holder is locked in that way, and no other. One that goes from holder to
-- holder is skipped, unless $16 says that the caller has that lock already.
WITH given AS (
    SELECT * FROM unnest($1::bytea[], $4::bigint[], $12::bigint[], $17::bigint[])
        AS given (storage_key, holder, expected, least_entries)
    WHERE least_entries = 0 OR least_entries <=
        (SELECT count(*) FROM "idempotency_records_entries" WHERE storage_key = given.storage_key)
    {as_one_row}
), locked AS (
    SELECT given.storage_key FROM given, LATERAL (
        SELECT FROM "idempotency_records" r
        WHERE given.holder IS NULL AND {is_as_expected}
        FOR UPDATE SKIP LOCKED
    ) AS row
    UNION ALL
    SELECT given.storage_key FROM given, LATERAL (
        SELECT FROM "idempotency_records" r
        WHERE given.holder IS NOT NULL AND {is_as_expected}
            AND ((r.held_by = given.holder) IS NOT FALSE OR $16::boolean)
        FOR NO KEY UPDATE SKIP LOCKED
    ) AS row
), written AS (
    UPDATE "idempotency_records" r
    SET (version, head, held_by, claimed_at, lease_end, expires_at, queue, queue_delay) = (
        SELECT ($2::bigint[])[n], ($3::bytea[])[n], $4[n],
            CASE WHEN ($13::boolean[])[n] THEN clock_timestamp() ELSE r.claimed_at END,
            CASE WHEN ($14::boolean[])[n] THEN r.lease_end
                ELSE clock_timestamp() + ($5::interval[])[n] END,
            coalesce(clock_timestamp() + ($6::interval[])[n], r.expires_at),
            ($7::bigint[])[n], ($8::interval[])[n]
        FROM array_position($1, r.storage_key) AS n
    )
    WHERE storage_key = ANY (ARRAY (SELECT storage_key FROM locked))
    RETURNING storage_key, {synchronous}
), cleared AS (
    DELETE FROM "idempotency_records_entries" WHERE storage_key = ANY (ARRAY (
        SELECT storage_key FROM written WHERE storage_key = ANY ($15::bytea[])))
){appended}
SELECT storage_key FROM written
