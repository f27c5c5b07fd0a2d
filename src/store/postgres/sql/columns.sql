    given.storage_key, greatest(r.format, l.format), r.version, r.held_by, {head},
    CASE WHEN r.format = 3 AND {is_counted} THEN
        (SELECT count(*) FROM "idempotency_records_entries" WHERE storage_key = given.storage_key)
    END,
    -- By clock_timestamp(), a slow statement could call a lease lapsed that was renewed meanwhile.
    (SELECT (date_part('epoch', statement_timestamp()) * 1e6)::bigint),
    (date_part('epoch', r.claimed_at) * 1e6)::bigint,
    (date_part('epoch', CASE WHEN r.format = 3 THEN r.lease_end ELSE l.lease_ends_at END) * 1e6)::bigint,
    (date_part('epoch', coalesce(r.expires_at, l.expires_at)) * 1e6)::bigint,
    -- The rest is for rows of formats 1 and 2.
    r.attempt::bigint, r.fingerprint, r.owner, l.settled_owners, r.scoped_key, {response},
    CASE WHEN r.format = 2 THEN ARRAY (
        SELECT unnest(ARRAY[name, value]) FROM (
            SELECT name, {step} AS value FROM "idempotency_records_steps"
            WHERE storage_key = given.storage_key ORDER BY recorded_at, name
        ) AS steps
    ) END
