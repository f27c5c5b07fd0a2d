//! Where a request went.

use std::num::NonZeroU16;

use bytes::Bytes;

/// In bytes. A path can be as long as its client likes.
const LONGEST: usize = 200;

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Route {
    pub(super) name: Name,
    /// 16 bits of a CRC-32 of the method and the very path. An encrypted or erased record has none,
    /// since a short secret in the path could be guessed from it.
    pub(super) target: Option<NonZeroU16>,
}

#[derive(Clone, PartialEq, Eq)]
pub(super) enum Name {
    /// Such as `POST /orders/{id}`.
    Text(Bytes),
    /// The CRC-32 of that, which is all that a record of format 1 or 2 has.
    Checksum(u32),
}

impl Route {
    /// `pattern` is the route that `path` matched, or else the path itself.
    pub(crate) fn new(method: &str, pattern: &str, path: &str) -> Self {
        let mut text = [method, " ", pattern].concat();
        if text.len() > LONGEST {
            text.truncate(text.floor_char_boundary(LONGEST - '…'.len_utf8()));
            text.push('…');
        }
        let mut target = crc32fast::Hasher::new();
        target.update(method.as_bytes());
        target.update(path.as_bytes());
        Self {
            name: Name::Text(text.into()),
            target: NonZeroU16::new(target.finalize() as u16),
        }
    }

    pub(crate) fn text(&self) -> Option<String> {
        match &self.name {
            Name::Text(text) => Some(String::from_utf8_lossy(text).into_owned()),
            Name::Checksum(_) => None,
        }
    }

    /// Whether the two requests had the same method and path, if the routes can tell. It errs once
    /// in 65,536 times.
    pub(crate) fn has_same_target(&self, other: &Self) -> Option<bool> {
        match self.target.zip(other.target) {
            Some((own, others)) => Some(own == others),
            None => (self.name.checksum() != other.name.checksum()).then_some(false),
        }
    }

    pub(super) fn without_target(self) -> Self {
        let target = None;
        Self { target, ..self }
    }
}

impl Name {
    fn checksum(&self) -> u32 {
        match self {
            Self::Text(text) => crc32fast::hash(text),
            Self::Checksum(checksum) => *checksum,
        }
    }
}
