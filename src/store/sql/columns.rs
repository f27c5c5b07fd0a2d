//! A [`Row`] as the columns of a database hold it.

use sqlx::{Decode, Type};

use crate::store::{
    Fingerprint, Owner,
    machine::{Micros, Row, StoredRecord, Unreadable, steps},
};

/// The formats of a row. Whatever a later one changes, `storage_key`, `format` and `expires_at` keep
/// their meaning.
pub(crate) const ORDINARY: i16 = 1;
pub(crate) const RESUMABLE: i16 = 2;

/// Reads a result that starts with the columns `format`, `expires_at`, `attempt`, `claimed_at`,
/// `lease_ends_at`, `fingerprint`, `owner`, `previous_owner`, `settled_owners`, `scoped_key` and
/// `response`.
pub(crate) fn decode<'r, R: sqlx::Row>(columns: &'r R, now: Micros) -> Result<Row<'r>, Unreadable>
where
    usize: sqlx::ColumnIndex<R>,
    i16: Decode<'r, R::Database> + Type<R::Database>,
    i64: Decode<'r, R::Database> + Type<R::Database>,
    &'r [u8]: Decode<'r, R::Database> + Type<R::Database>,
{
    use Unreadable::{Damaged, Newer};
    let number = |index: usize| columns.try_get::<Option<i64>, _>(index).or(Err(Damaged));
    let bytes = |index: usize| columns.try_get::<Option<&[u8]>, _>(index).or(Err(Damaged));
    let owner = |index| {
        let token = bytes(index)?.map(<[u8; 16]>::try_from).transpose();
        Ok(token.or(Err(Damaged))?.map(Owner::from_bytes))
    };

    let (format, expires_at) = match (columns.try_get(0).or(Err(Damaged))?, number(1)?) {
        (None::<i16>, _) => return Ok(Row::default()),
        (_, Some(expires_at)) if expires_at <= now => return Ok(Row::default()),
        (Some(format @ (ORDINARY | RESUMABLE)), Some(expires_at)) => (format, expires_at),
        (Some(format), _) if format > RESUMABLE => return Err(Newer),
        _ => return Err(Damaged),
    };
    let mut row = Row {
        expires_at,
        settled: Owner::list(bytes(8)?.unwrap_or_default()).ok_or(Damaged)?,
        ..Row::default()
    };
    match (number(2)?, bytes(5)?, bytes(10)?) {
        (None, None, None) => {}
        (Some(attempt @ 1..), Some(fingerprint), response) => {
            row.lease_ends_at = number(4)?.or(response.map(|_| 0)).ok_or(Damaged)?;
            row.record = Some(StoredRecord {
                scoped_key: bytes(9)?.ok_or(Damaged)?,
                fingerprint: Fingerprint::from_bytes(fingerprint).or(Err(Damaged))?,
                attempt: attempt.try_into().or(Err(Damaged))?,
                claimed_at: number(3)?.ok_or(Damaged)?,
                owner: owner(6)?,
                previous_owner: owner(7)?,
                response,
            });
        }
        _ => return Err(Damaged),
    }
    if format == RESUMABLE {
        steps::unpack(&mut row).ok_or(Damaged)?;
    }
    Ok(row)
}

pub(crate) fn format(row: &Row<'_>) -> i16 {
    row.steps.as_ref().map_or(ORDINARY, |_| RESUMABLE)
}

/// The `lease_ends_at` column, which only an open record fills.
pub(crate) fn lease_ends_at(row: &Row<'_>) -> Option<Micros> {
    let open = row.record.filter(|record| record.response.is_none());
    open.map(|_| row.lease_ends_at)
}

/// An `owner`, `previous_owner` or `holder` column.
pub(crate) fn token(owner: Option<Owner>) -> Option<Vec<u8>> {
    owner.map(|owner| owner.as_bytes().to_vec())
}

pub(crate) fn settled_owners(row: &Row<'_>) -> Vec<u8> {
    row.settled
        .iter()
        .flat_map(Owner::as_bytes)
        .copied()
        .collect()
}
