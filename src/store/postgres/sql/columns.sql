    greatest(r.format, l.format),
    (date_part('epoch', coalesce(r.expires_at, l.expires_at)) * 1e6)::bigint,
    r.attempt::bigint,
    (date_part('epoch', r.claimed_at) * 1e6)::bigint,
    CASE WHEN r.expires_at IS NULL THEN (date_part('epoch', l.lease_ends_at) * 1e6)::bigint END,
    r.fingerprint, r.owner, r.previous_owner, l.settled_owners, r.scoped_key, {response},
    -- By clock_timestamp(), a slow statement could call a lease lapsed that was renewed meanwhile.
    (SELECT (date_part('epoch', statement_timestamp()) * 1e6)::bigint) AS now,
    (date_part('epoch', r.expires_at) * 1e6)::bigint AS record_expires_at
