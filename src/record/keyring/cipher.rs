//! What one key can do. The algorithms are behind the feature `encryption`.

use std::{fmt, panic::RefUnwindSafe};

use crate::{record::fingerprint::Fingerprint, store::StorageKey};

/// The public name of an encryption key. It is derived from the key, and prints as 8 hexadecimal
/// digits.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct KeyId(pub(crate) [u8; 4]);

pub(crate) trait Cipher: Send + Sync + RefUnwindSafe {
    fn id(&self) -> KeyId;

    /// Appends `payload` to `out`, encrypted and bound to `context`.
    fn encrypt(&self, context: &[u8], payload: &[u8], out: &mut Vec<u8>);

    fn decrypt(&self, context: &[u8], encrypted: &[u8]) -> Option<Vec<u8>>;

    /// The keyed form of a request's fingerprint. It is always the same for one record.
    fn hide(&self, record: &StorageKey, request: &Fingerprint) -> Fingerprint;

    /// The [`short_digest`](Fingerprint::short_digest) of the request behind a keyed fingerprint.
    fn reveal(&self, keyed: &Fingerprint) -> [u8; 16];
}

impl Fingerprint {
    /// The key of the record that has this fingerprint, if that is encrypted.
    pub(crate) fn key_id(&self) -> Option<KeyId> {
        let id = self.digest().first_chunk()?;
        self.is_keyed().then_some(KeyId(*id))
    }
}

impl fmt::Display for KeyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.0))
    }
}

impl fmt::Debug for KeyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "KeyId({self})")
    }
}
