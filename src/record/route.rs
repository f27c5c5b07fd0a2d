//! A record's method and route.
//!
//! Version 1 of a record has no room for them, and the first release must still read it. So half of
//! the owner's token is a tag for the route, and `route_names` stores each route's text once.

use sha2::{Digest, Sha256};

use super::key::StorageKey;

/// In bytes. A path can be as long as its client likes.
const LONGEST: usize = 200;

/// Tells a tag from the random bytes of a token that has none.
const MARK: [u8; 2] = *b"rt";

const NO_TARGET: [u8; 2] = [0, 0];

/// Where a request went.
#[derive(Clone, Debug)]
pub(crate) struct Route {
    /// Such as `POST /orders/{id}`.
    pub(super) text: String,
    pub(super) tag: RouteTag,
}

/// The mark, a CRC-32 of the route's text, and 16 bits of a CRC-32 of the method and the very path.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RouteTag(pub(super) [u8; 8]);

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
        let [.., high, low] = target.finalize().to_be_bytes();
        let [a, b, c, d] = crc32fast::hash(text.as_bytes()).to_be_bytes();
        let tag = RouteTag([MARK[0], MARK[1], a, b, c, d, high, low]);
        Self { text, tag }
    }
}

impl RouteTag {
    pub(super) fn read(bytes: [u8; 8]) -> Option<Self> {
        bytes.starts_with(&MARK).then_some(Self(bytes))
    }

    /// Whether the two requests had the same method and path, if the tags can tell. It errs once in
    /// 65,536 times.
    pub(crate) fn has_same_target(self, other: Self) -> Option<bool> {
        let (own, others) = (&self.0[6..], &other.0[6..]);
        if own == NO_TARGET || others == NO_TARGET {
            return (self.0[..6] != other.0[..6]).then_some(false);
        }
        Some(own == others)
    }

    /// The tag without its digest of the path, from which a short secret in that could be guessed.
    pub(super) fn without_target(mut self) -> Self {
        self.0[6..].copy_from_slice(&NO_TARGET);
        self
    }

    /// Where the route's text is stored. No scoped key starts with a letter, so no record is there.
    pub(super) fn storage_key(self) -> StorageKey {
        StorageKey::from_bytes(Sha256::digest(&self.0[..6]).into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tag_and_its_storage_key_never_change() {
        let tag = Route::new("POST", "/orders/{id}", "/orders/7").tag;
        assert_eq!(hex::encode(tag.0), "7274922d62c16c0f");
        assert_eq!(
            tag.storage_key().to_string(),
            "f17371f50668c11272ba2ba8a3b5af6665cd49f72453b188e1767e22078d3618"
        );
    }
}
