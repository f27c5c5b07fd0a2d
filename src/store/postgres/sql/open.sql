format = {format} AND expires_at > clock_timestamp() AND EXISTS (
        SELECT FROM "idempotency_records" r
        WHERE r.storage_key = $1 AND r.format = {format} AND r.response IS NULL
    )
