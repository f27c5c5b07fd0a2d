use std::ops::Deref;

use bytes::{Buf, Bytes};
use http_body::Frame;

/// A body's data so far. Most bodies are one chunk, which is kept without a copy.
pub(super) enum Gathered {
    One(Bytes),
    Many(Vec<u8>),
}

impl Gathered {
    pub(super) fn new() -> Self {
        Self::One(Bytes::new())
    }

    pub(super) fn push(&mut self, chunk: Bytes, limit: usize) {
        let capacity = self.capacity_with(chunk.len(), limit);
        match self {
            Self::One(first) if first.is_empty() => *first = chunk,
            Self::One(_) if chunk.is_empty() => {}
            Self::One(first) => *self = Self::Many([&first[..], &chunk[..]].concat()),
            Self::Many(all) => {
                all.reserve_exact(capacity - all.len());
                all.extend_from_slice(&chunk);
            }
        }
    }

    /// What it takes with `more` bytes. It makes room for later chunks too, but not past `limit`.
    pub(super) fn capacity_with(&self, more: usize, limit: usize) -> usize {
        let needed = self.len() + more;
        match self {
            Self::One(_) => needed,
            Self::Many(all) if needed <= all.capacity() => all.capacity(),
            Self::Many(all) => (all.len() * 2).min(limit).max(needed),
        }
    }

    pub(super) fn capacity(&self) -> usize {
        match self {
            Self::One(bytes) => bytes.len(),
            Self::Many(all) => all.capacity(),
        }
    }

    pub(super) fn into_bytes(self) -> Bytes {
        match self {
            Self::One(bytes) => bytes,
            Self::Many(all) => all.into(),
        }
    }
}

impl Deref for Gathered {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::One(bytes) => bytes,
            Self::Many(all) => all,
        }
    }
}

/// Free when the data is `Bytes` already.
pub(super) fn into_bytes(frame: Frame<impl Buf>) -> Frame<Bytes> {
    frame.map_data(|mut data| data.copy_to_bytes(data.remaining()))
}

pub(in crate::server) fn content_length(headers: &http::HeaderMap) -> Option<u64> {
    headers
        .get(http::header::CONTENT_LENGTH)?
        .to_str()
        .ok()?
        .parse()
        .ok()
}
