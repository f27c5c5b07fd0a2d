//! The calls that can share a statement, and how each kind fills its statement's arrays.

use std::time::Duration;

use sqlx::SqlStr;

use super::statements::{Statement, Statements};
use crate::store::{Expiry, Lease, StorageKey, Version, Write};

pub(super) trait Batched: Clone + Send + Sync + 'static {
    fn key(&self) -> &StorageKey;

    /// About how much it adds to its statement.
    fn bytes(&self) -> usize;

    /// The statement for calls with distinct keys. It returns at most one row for each, which starts
    /// with its storage key.
    fn statement(sql: &Statements, calls: &[&Self], sharing: Sharing) -> Statement<'static>;
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sharing {
    /// Others may be waiting, so the statement waits for a row's lock briefly at most, and returns
    /// no larger row.
    Batch {
        largest_row: i32,
    },
    Alone,
    /// Alone, and in a transaction that has locked the row against its holder.
    Exclusive,
}

impl Sharing {
    fn largest_row(self) -> Option<i32> {
        match self {
            Self::Batch { largest_row } => Some(largest_row),
            Self::Alone | Self::Exclusive => None,
        }
    }
}

/// A write of a key that is expected to be absent.
#[derive(Clone)]
pub(super) struct Insert(pub(super) StorageKey, pub(super) Write);

/// A write of a row that is expected to be at this version.
#[derive(Clone)]
pub(super) struct Update(pub(super) StorageKey, pub(super) Version, pub(super) Write);

#[derive(Clone, Copy)]
pub(super) enum Read {
    Head(StorageKey),
    WithEntries(StorageKey),
}

fn array<'a, Call, T>(calls: &'a [Call], field: impl Fn(&'a Call) -> T) -> Vec<T> {
    calls.iter().map(field).collect()
}

/// Binds the eleven arrays that both writes start with.
fn with_writes(sql: &SqlStr, writes: &[(&StorageKey, &Write)]) -> Statement<'static> {
    let lease = |write: &Write| match write.lease {
        Lease::For(lease) => Some(lease),
        Lease::None | Lease::Keep => None,
    };
    let life = |write: &Write| match write.expiry {
        Expiry::In(life) => Some(life),
        Expiry::Keep => None::<Duration>,
    };
    let entries = Vec::from_iter(writes.iter().flat_map(|(key, write)| {
        // As random as the version, and so unlike any other entry's.
        let ids = (0..).map(|index| write.version.0.wrapping_add(index).cast_signed());
        ids.zip(&write.appends).map(move |(id, it)| (key, id, it))
    }));
    sqlx::query(sql.clone())
        .bind(array(writes, |(key, _)| *key.as_bytes()))
        .bind(array(writes, |(_, it)| it.version.0.cast_signed()))
        .bind(array(writes, |(_, it)| &it.head[..]))
        .bind(array(writes, |(_, it)| Some(it.holder?.0.cast_signed())))
        .bind(array(writes, |(_, it)| lease(it)))
        .bind(array(writes, |(_, it)| life(it)))
        .bind(array(writes, |(_, it)| {
            Some(it.queue?.queue.0.cast_signed())
        }))
        .bind(array(writes, |(_, it)| Some(it.queue?.delay)))
        .bind(array(&entries, |(key, ..)| *key.as_bytes()))
        .bind(array(&entries, |(_, id, _)| *id))
        .bind(array(&entries, |(.., entry)| &entry[..]))
}

impl Batched for Insert {
    fn key(&self) -> &StorageKey {
        &self.0
    }

    fn bytes(&self) -> usize {
        self.1.bytes()
    }

    fn statement(sql: &Statements, calls: &[&Self], sharing: Sharing) -> Statement<'static> {
        let sql = if calls.iter().all(|call| call.1.appends.is_empty()) {
            &sql.insert
        } else {
            &sql.insert_with_entries
        };
        with_writes(sql, &array(calls, |call| (&call.0, &call.1))).bind(sharing.largest_row())
    }
}

impl Batched for Update {
    fn key(&self) -> &StorageKey {
        &self.0
    }

    fn bytes(&self) -> usize {
        self.2.bytes()
    }

    fn statement(sql: &Statements, calls: &[&Self], sharing: Sharing) -> Statement<'static> {
        let cleared = calls.iter().filter(|call| call.2.clears);
        with_writes(&sql.update, &array(calls, |call| (&call.0, &call.2)))
            .bind(array(calls, |call| call.1.0.cast_signed()))
            .bind(array(calls, |call| call.2.purpose.begins()))
            .bind(array(calls, |call| call.2.lease == Lease::Keep))
            .bind(Vec::from_iter(cleared.map(|call| *call.0.as_bytes())))
            .bind(sharing == Sharing::Exclusive)
            .bind(array(calls, |call| call.2.least_entries as i64))
    }
}

impl Batched for Read {
    fn key(&self) -> &StorageKey {
        let (Self::Head(key) | Self::WithEntries(key)) = self;
        key
    }

    fn bytes(&self) -> usize {
        0
    }

    fn statement(sql: &Statements, calls: &[&Self], sharing: Sharing) -> Statement<'static> {
        Self::bind(&sql.read, calls, sharing)
    }
}

impl Read {
    fn bind(sql: &SqlStr, calls: &[&Self], sharing: Sharing) -> Statement<'static> {
        let with_entries = calls.iter().filter(|it| matches!(it, Self::WithEntries(_)));
        sqlx::query(sql.clone())
            .bind(array(calls, |call| *call.key().as_bytes()))
            .bind(sharing.largest_row())
            .bind(Vec::from_iter(with_entries.map(|it| *it.key().as_bytes())))
    }

    /// Like [`alone`](Self::alone), but answered only once a synchronous standby has what it read.
    pub(super) fn confirmed(&self, sql: &Statements) -> Statement<'static> {
        Self::bind(&sql.read_confirmed, &[self], Sharing::Alone)
    }

    /// The statement for this key alone, which leaves nothing out and so always returns a row.
    pub(super) fn alone(&self, sql: &Statements) -> Statement<'static> {
        Self::statement(sql, &[self], Sharing::Alone)
    }
}
