use std::fmt;

use crate::store::StoreError;

/// A version byte with this bit set is keyed, and its digest starts with the key's id.
pub(super) const KEYED: u8 = 0x80;

/// What identifies a request: a version byte and a SHA-256 digest.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Fingerprint([u8; 33]);

/// A request's fingerprint in each version, so that it can be compared with a record of any age.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fingerprints {
    pub(crate) first: Fingerprint,
    /// What a new record gets.
    pub(crate) current: Fingerprint,
}

impl Fingerprints {
    pub(crate) fn new(first: [u8; 32], current: [u8; 32]) -> Self {
        Self {
            first: Fingerprint::new(1, first),
            current: Fingerprint::new(2, current),
        }
    }

    /// For what every version reads alike.
    pub(crate) fn of(digest: [u8; 32]) -> Self {
        Self::new(digest, digest)
    }

    /// For a job, which has had only one version.
    pub(crate) fn of_payload(digest: [u8; 32]) -> Self {
        let first = Fingerprint::new(1, digest);
        Self {
            first,
            current: first,
        }
    }

    pub(super) fn in_version_of(&self, stored: &Fingerprint) -> Result<Fingerprint, StoreError> {
        ([self.current, self.first].into_iter())
            .find(|own| own.version() == stored.version())
            .ok_or_else(|| StoreError::unreadable("its fingerprint is from another version"))
    }
}

impl Fingerprint {
    /// That of an erased record, which has none.
    pub(super) const NONE: Self = Self([0; 33]);

    /// The fingerprint with this digest, made by this version of the algorithm.
    #[must_use]
    pub fn new(version: u8, digest: [u8; 32]) -> Self {
        let mut bytes = [version; 33];
        bytes[1..].copy_from_slice(&digest);
        Self(bytes)
    }

    /// Reads what [`as_bytes`](Self::as_bytes) gave.
    ///
    /// # Errors
    ///
    /// If the bytes are damaged.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, StoreError> {
        bytes
            .try_into()
            .map(Self)
            .map_err(|_| StoreError::unreadable("the record's fingerprint is damaged"))
    }

    /// The stored form.
    #[must_use]
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub(super) fn version(&self) -> u8 {
        self.0[0] & !KEYED
    }

    pub(super) fn is_keyed(&self) -> bool {
        self.0[0] & KEYED != 0
    }

    pub(crate) fn digest(&self) -> &[u8] {
        &self.0[1..]
    }

    /// The part of a request's digest that its steps' keys are made from.
    pub(crate) fn short_digest(&self) -> [u8; 16] {
        std::array::from_fn(|index| self.digest()[index])
    }
}

impl fmt::Debug for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Fingerprint({})", hex::encode(self.0))
    }
}
