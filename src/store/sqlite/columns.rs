//! Reads the columns that `read.sql` and `scan.sql` select.

use std::time::SystemTime;

use bytes::Bytes;
use sqlx::{Row as _, sqlite::SqliteRow};

use crate::store::{
    Row, StorageKey, Times, Version,
    old_columns::OldColumns,
    time::{Micros, to_time},
};

const FORMAT: i64 = 3;

#[derive(Clone, Copy)]
enum Column {
    StorageKey,
    Format,
    ExpiresAt,
    ClaimedAt,
    LeaseEndsAt,
    Version,
    Head,
    Entries,
    Attempt,
    Fingerprint,
    Owner,
    SettledOwners,
    ScopedKey,
    Response,
}

/// What the tables hold for a key.
#[derive(Clone, Default)]
pub(super) struct Found {
    /// `None` if it is missing or has expired.
    pub(super) row: Option<Row>,
    /// Whether there are entries that belong to a record which has gone.
    pub(super) has_stale_entries: bool,
}

pub(super) struct Columns(pub(super) SqliteRow);

impl Columns {
    pub(super) fn key(&self) -> sqlx::Result<StorageKey> {
        let key: &[u8] = self.0.try_get(Column::StorageKey as usize)?;
        let key = key.try_into().map_err(sqlx::Error::decode)?;
        Ok(StorageKey::from_bytes(key))
    }

    pub(super) fn found(&self, now: SystemTime) -> sqlx::Result<Found> {
        let entries = self.number(Column::Entries)?.unwrap_or(0);
        let entries = usize::try_from(entries).unwrap_or(0);
        let row = self
            .row(entries, now)
            .unwrap_or_else(|_| Some(damaged(now)));
        Ok(Found {
            has_stale_entries: entries != row.as_ref().map_or(0, |row| row.entries),
            row,
        })
    }

    fn row(&self, entries: usize, now: SystemTime) -> sqlx::Result<Option<Row>> {
        let Some(format) = self.number(Column::Format)? else {
            return Ok(None);
        };
        let expires = to_time(self.number(Column::ExpiresAt)?.unwrap_or(Micros::MAX));
        if expires <= now {
            return Ok(None);
        }
        let times = Times {
            now,
            began: to_time(self.number(Column::ClaimedAt)?.unwrap_or(0)),
            lease_ends: self.number(Column::LeaseEndsAt)?.map(to_time),
            expires,
        };
        // An earlier version that overwrites an expired row leaves its version and head in place.
        if format == FORMAT
            && let Some(version) = self.number(Column::Version)?
            && let Some(head) = self.bytes(Column::Head)?
        {
            let version = Version(version.cast_unsigned());
            return Ok(Some(Row::new(version, head, entries, Some(times))));
        }
        let old = OldColumns {
            format,
            attempt: self.number(Column::Attempt)?,
            fingerprint: self.bytes(Column::Fingerprint)?,
            owner: self.bytes(Column::Owner)?,
            settled_owners: self.bytes(Column::SettledOwners)?,
            scoped_key: self.bytes(Column::ScopedKey)?,
            response: self.bytes(Column::Response)?,
            steps: Vec::new(),
        };
        Ok(Some(old.into_row(times)))
    }

    fn number(&self, column: Column) -> sqlx::Result<Option<i64>> {
        self.0.try_get(column as usize)
    }

    fn bytes(&self, column: Column) -> sqlx::Result<Option<Bytes>> {
        let bytes: Option<&[u8]> = self.0.try_get(column as usize)?;
        Ok(bytes.map(Bytes::copy_from_slice))
    }
}

/// Stands in for a row with a value of the wrong type, which a table that is not `STRICT` can hold.
fn damaged(now: SystemTime) -> Row {
    OldColumns::default().into_row(Times {
        now,
        began: SystemTime::UNIX_EPOCH,
        lease_ends: None,
        expires: to_time(Micros::MAX),
    })
}
