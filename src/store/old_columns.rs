//! Hands on an SQL row of format 1 or 2, which has a column for each fact and no head.

use bytes::Bytes;
use prost::Message;

/// Such a row's columns, as they are. Encoded behind [`FIRST_BYTE`](Self::FIRST_BYTE) they stand in
/// for its head, and are never stored.
#[derive(Message)]
pub(crate) struct OldColumns {
    #[prost(int64, tag = "1")]
    pub(crate) format: i64,
    #[prost(int64, optional, tag = "2")]
    pub(crate) attempt: Option<i64>,
    #[prost(bytes = "bytes", optional, tag = "3")]
    pub(crate) fingerprint: Option<Bytes>,
    #[prost(bytes = "bytes", optional, tag = "4")]
    pub(crate) owner: Option<Bytes>,
    #[prost(bytes = "bytes", optional, tag = "5")]
    pub(crate) settled_owners: Option<Bytes>,
    #[prost(bytes = "bytes", optional, tag = "6")]
    pub(crate) scoped_key: Option<Bytes>,
    #[prost(bytes = "bytes", optional, tag = "7")]
    pub(crate) response: Option<Bytes>,
    /// From PostgreSQL's table of steps, oldest first: each one's name, and then its value.
    #[prost(bytes = "bytes", repeated, tag = "8")]
    pub(crate) steps: Vec<Bytes>,
}

impl OldColumns {
    /// No format of a head starts with it.
    pub(crate) const FIRST_BYTE: u8 = 0xff;

    /// The row has no entries. Its version covers its times, since an old renewal changes only those.
    ///
    /// A row of a later format, or a damaged one, goes this way too, so that it can be forgotten.
    #[cfg(any(feature = "postgres", feature = "sqlite"))]
    pub(super) fn into_row(self, times: super::Times) -> super::Row {
        use sha2::{Digest, Sha256};

        use super::{Row, Version, time::to_micros};

        let head = [&[Self::FIRST_BYTE], &self.encode_to_vec()[..]].concat();
        let hash = Sha256::new_with_prefix(&head)
            .chain_update(times.lease_ends.map_or(0, to_micros).to_be_bytes())
            .chain_update(to_micros(times.expires).to_be_bytes())
            .finalize();
        let version = Version(u64::from_be_bytes(std::array::from_fn(|at| hash[at])));
        Row::new(version, head.into(), 0, Some(times))
    }
}
