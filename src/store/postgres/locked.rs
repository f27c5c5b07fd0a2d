//! Makes any write, in a transaction that waits for its row's lock.

use sqlx::{Connection, PgConnection, Row as _};

use super::{
    batched::{Batched, Insert, Read, Sharing, Update},
    fetch::BEGIN,
    found::{EXTRA_COLUMN, Found, Layout},
    statements::{Statements, at_key},
};
use crate::store::{StorageKey, Version, Write, Written, time::to_micros};

#[derive(Clone)]
pub(super) struct Locked {
    pub(super) key: StorageKey,
    pub(super) expected: Option<Version>,
    pub(super) write: Write,
    /// Whether it must wait for the transactions that have passed the fence.
    pub(super) is_exclusive: bool,
}

impl Locked {
    pub(super) async fn send(
        &self,
        sql: &Statements,
        connection: &mut PgConnection,
    ) -> sqlx::Result<Written> {
        loop {
            let mut transaction = connection.begin_with(BEGIN).await?;
            match self.try_in(sql, &mut transaction).await? {
                Some(Written::Yes) => return transaction.commit().await.map(|()| Written::Yes),
                Some(conflict) => return transaction.rollback().await.map(|()| conflict),
                None => transaction.rollback().await?,
            }
        }
    }

    /// `None` if the key has changed after all: there was no row to lock, or it has just expired.
    async fn try_in(
        &self,
        sql: &Statements,
        connection: &mut PgConnection,
    ) -> sqlx::Result<Option<Written>> {
        let (lock, sharing) = if self.is_exclusive {
            (&sql.lock_out_the_holder, Sharing::Exclusive)
        } else {
            (&sql.lock, Sharing::Alone)
        };
        let locked = at_key(lock, &self.key).execute(&mut *connection).await?;
        // A statement of its own, since the one that waited for the lock cannot see what committed.
        let read = Read::Head(self.key).alone(sql).fetch_one(&mut *connection);
        let found = Found::decode(&read.await?)?;
        let row = found.as_ref().map(|found| &found.row);
        let entries = row.map_or(0, |row| row.entries);
        if row.map(|row| row.version) != self.expected || !self.write.allows_entries(entries) {
            return Ok(Some(Written::Conflict(found.map(|found| found.row))));
        }
        let is_written = match found.filter(|found| found.layout != Layout::Marker) {
            None => {
                // Only a row that is locked may go: another could be a claim that has just landed.
                if locked.rows_affected() > 0 {
                    let remove = at_key(&sql.remove, &self.key);
                    remove.execute(&mut *connection).await?;
                }
                let insert =
                    Insert::statement(sql, &[&Insert(self.key, self.write.clone())], sharing);
                let inserted = insert.fetch_optional(connection).await?;
                inserted.map_or(Ok(false), |row| row.try_get(EXTRA_COLUMN))?
            }
            Some(_) if locked.rows_affected() == 0 => false,
            Some(Found { row, layout }) => {
                if let (Layout::Other, Some(times)) = (layout, row.times) {
                    let adopt = at_key(&sql.adopt, &self.key)
                        .bind(row.version.0.cast_signed())
                        .bind(times.lease_ends.map(to_micros))
                        .bind(to_micros(times.expires));
                    adopt.execute(&mut *connection).await?;
                }
                let update = Update(self.key, row.version, self.write.clone());
                let update = Update::statement(sql, &[&update], sharing);
                update.fetch_optional(connection).await?.is_some()
            }
        };
        Ok(is_written.then_some(Written::Yes))
    }
}
