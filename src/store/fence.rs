//! How a handler's own transaction adds an entry to its row.

use std::{fmt, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;

use super::{Holder, StorageKey, StoreError};

/// A statement that appends an entry from within a transaction on the store's database, so that the
/// entry commits together with the handler's writes. It leaves the row's version as it is.
///
/// Once a transaction has passed the statement, two kinds of write must wait for it to end: one that
/// changes the row's [holder](super::Write::holder), and one that states
/// [how many entries it saw](super::Write::entries_seen), which are counted after that wait. No other
/// write may wait for it or make it fail, at any isolation level.
#[async_trait]
pub trait Fence: fmt::Debug + Send + Sync {
    /// One statement with one text parameter. It raises an error unless the row has the entry's
    /// holder, and has no entry with its id.
    fn sql(&self) -> &str;

    /// The statement's parameter.
    fn parameter(&self, entry: &FencedEntry) -> String;

    /// The entry with this id, if its transaction has committed. A replica must not answer this.
    async fn committed(&self, key: &StorageKey, id: EntryId) -> Result<Option<Bytes>, StoreError>;
}

/// Tells the entries that a [`Fence`] adds to one row apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EntryId(pub u64);

/// An entry that a transaction is to add.
#[derive(Clone)]
pub struct FencedEntry {
    /// The row.
    pub key: StorageKey,
    /// Who must hold the row.
    pub holder: Holder,
    /// What [`Fence::committed`] finds it by.
    pub id: EntryId,
    /// The entry.
    pub bytes: Bytes,
    /// How long the transaction may be idle afterwards, so that a frozen process loses its lock.
    /// It is a day at most.
    pub max_idle: Duration,
}

impl fmt::Debug for FencedEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("FencedEntry")
            .field("key", &self.key)
            .field("holder", &self.holder)
            .field("id", &self.id)
            .finish_non_exhaustive()
    }
}
