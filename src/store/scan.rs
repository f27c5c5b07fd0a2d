//! Which rows to walk, and the pages that they come in.

use super::{Queue, Row, StorageKey, StoreError};

/// The rows that [`Store::scan`](super::Store::scan) must give. Giving every row is always right,
/// and only slower.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scan {
    /// Every row.
    All,
    /// Those with a lease, whether or not it has ended.
    Leased,
    /// Those in any queue.
    Queued,
    /// Those in this queue that are [due](super::Queued::delay).
    Due(Queue),
}

/// One page of a scan.
#[derive(Clone, Debug, Default)]
pub struct Rows {
    /// Each with its key.
    pub rows: Vec<(StorageKey, Row)>,
    /// Where the scan goes on, unless this page is the last.
    pub next: Option<Cursor>,
}

impl Rows {
    /// A page of a store that scans in the order of its keys. A full one goes on after its last
    /// key, which [`Cursor::to_key`] gives back.
    #[must_use]
    pub fn in_key_order(rows: Vec<(StorageKey, Row)>, limit: usize) -> Self {
        let last = rows.last().filter(|_| rows.len() >= limit);
        let next = last.map(|(key, _)| Cursor::new(key.to_string()));
        Self { rows, next }
    }
}

/// A position in a scan or a listing, meaningful only to the store that made it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cursor(String);

impl Cursor {
    /// A cursor from its text.
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    /// The cursor's text.
    #[must_use]
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The last key of a page from [`Rows::in_key_order`].
    ///
    /// # Errors
    ///
    /// If the cursor is of another kind.
    pub fn to_key(&self) -> Result<StorageKey, StoreError> {
        StorageKey::from_hex(&self.0)
            .ok_or_else(|| StoreError::unreadable("the cursor is not from this store"))
    }
}
