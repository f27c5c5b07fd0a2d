SELECT current_setting('fsync') = 'off',
    EXISTS (SELECT FROM pg_class WHERE relpersistence <> 'p'
        AND oid IN (to_regclass({records}), to_regclass({entries}))),
    -- Any role may read these columns. A logical subscriber has a database, and a backup is no standby.
    EXISTS (SELECT FROM pg_stat_replication sender JOIN pg_stat_activity USING (pid)
        WHERE datid IS NULL AND sender.application_name !~ 'backup|receive_?wal|wal-g'),
    current_setting('synchronous_standby_names') <> ''
