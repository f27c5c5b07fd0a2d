use std::fmt;

use crate::store::StoreError;

/// What identifies a request: a version byte and a SHA-256 digest.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Fingerprint([u8; 33]);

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

    pub(crate) fn version(&self) -> u8 {
        self.0[0]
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
