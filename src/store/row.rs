//! What a store keeps for a key.

use std::{fmt, time::SystemTime};

use bytes::Bytes;

/// Tells one write of a key from every other. It is random, so it does not repeat when a key has
/// expired and is used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Version(pub u64);

impl Version {
    /// A version that no row has.
    #[must_use]
    pub fn random() -> Self {
        Self(crate::random::token())
    }
}

/// What a key holds: a head, which each write replaces, and entries, which writes append or clear.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Row {
    /// That of the latest write.
    pub version: Version,
    /// That of the latest write. A [scan](super::Store::scan) may cut it to
    /// [`PREVIEW`](Self::PREVIEW) bytes.
    pub head: Bytes,
    /// How many entries it has. Without its times it may be 0 instead.
    pub entries: usize,
    /// A conflict may leave them out to save work. That pays only for a row with no lease, such as a
    /// replay finds, since the layer reads any other again.
    pub times: Option<Times>,
}

/// A row's times, all by the store's clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Times {
    /// Take it before or with the row, or a slow read could call a lease lapsed that has been
    /// renewed since.
    pub now: SystemTime,
    /// When the row was made, or had its latest write that [begins](super::Purpose::begins).
    pub began: SystemTime,
    /// When its lease ends or has ended, if it has one.
    pub lease_ends: Option<SystemTime>,
    /// When the row becomes absent.
    pub expires: SystemTime,
}

impl Row {
    /// How much of a head is enough to tell, nearly always, whether a listing wants its record.
    pub const PREVIEW: usize = 1024;

    /// A row from its parts.
    #[must_use]
    pub fn new(version: Version, head: Bytes, entries: usize, times: Option<Times>) -> Self {
        Self {
            version,
            head,
            entries,
            times,
        }
    }
}

impl fmt::Debug for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Row")
            .field("version", &self.version)
            .field("head_length", &self.head.len())
            .field("entries", &self.entries)
            .field("times", &self.times)
            .finish()
    }
}
