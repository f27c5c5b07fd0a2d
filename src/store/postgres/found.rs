//! A key's row, as the columns of `sql/columns.sql` give it.

use bytes::Bytes;
use sqlx::{Row as _, postgres::PgRow};

use crate::store::{
    Holder, Row, Times, Version,
    old_columns::OldColumns,
    time::{Micros, to_time},
};

const FORMAT: i16 = 3;

/// The place of a column that a statement adds to those.
pub(super) const EXTRA_COLUMN: usize = 17;

pub(super) struct Found {
    pub(super) row: Row,
    pub(super) layout: Layout,
}

#[derive(PartialEq)]
pub(super) enum Layout {
    /// It has this holder.
    Current(Option<Holder>),
    /// Of another format, or damaged.
    Other,
    /// Only a row in the table of leases, which a released key of format 1 or 2 left.
    Marker,
}

impl Found {
    /// `None` for a key that has no row, or one that has expired.
    pub(super) fn decode(columns: &PgRow) -> sqlx::Result<Option<Self>> {
        let number = |index: usize| columns.try_get::<Option<i64>, _>(index);
        let bytes = |index: usize| {
            let bytes = columns.try_get::<Option<&[u8]>, _>(index)?;
            Ok::<_, sqlx::Error>(bytes.map(Bytes::copy_from_slice))
        };
        let (now, began) = (columns.try_get(6)?, number(7)?);
        let expiry = number(9)?;
        let expires = expiry.unwrap_or(Micros::MAX);
        let Some(format) = (columns.try_get::<Option<i16>, _>(1)?).filter(|_| expires > now) else {
            return Ok(None);
        };
        let times = Times {
            now: to_time(now),
            began: to_time(began.unwrap_or(now)),
            lease_ends: number(8)?.map(to_time),
            expires: to_time(expires),
        };
        if let (FORMAT, Some(version), Some(_)) = (format, number(2)?, expiry) {
            let (version, head) = (Version(version.cast_unsigned()), bytes(4)?);
            let count = number(5)?;
            let (entries, times) = (count.unwrap_or_default() as usize, count.and(Some(times)));
            return Ok(Some(Self {
                row: Row::new(version, head.unwrap_or_default(), entries, times),
                layout: Layout::Current(number(3)?.map(|it| Holder(it.cast_unsigned()))),
            }));
        }
        let old = OldColumns {
            format: format.into(),
            attempt: number(10)?,
            fingerprint: bytes(11)?,
            owner: bytes(12)?,
            settled_owners: bytes(13)?,
            scoped_key: bytes(14)?,
            response: bytes(15)?,
            steps: list(columns, 16)?,
        };
        let layout = match (began, old.settled_owners.as_deref()) {
            (Some(_), _) => Layout::Other,
            // The lease of an old binary's claim that lost its race.
            (None, None | Some([])) => return Ok(None),
            (None, Some(_)) => Layout::Marker,
        };
        let row = old.into_row(times);
        Ok(Some(Self { row, layout }))
    }
}

/// An array of byte strings. NULL is an empty one.
pub(super) fn list(columns: &PgRow, index: usize) -> sqlx::Result<Vec<Bytes>> {
    let items: Option<Vec<Vec<u8>>> = columns.try_get(index)?;
    Ok(items.into_iter().flatten().map(Bytes::from).collect())
}
