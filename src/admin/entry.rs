use std::time::SystemTime;

use crate::store::{
    Record, ScopedKey, StepEntry, StoreError,
    keyring::{Cipher, Keyring, key_of},
};

/// A record as an operator sees it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Entry {
    /// The client's key, with its namespace and scope.
    pub key: ScopedKey,
    /// What the key holds.
    pub record: Record,
    /// When the first attempt claimed the key.
    pub claimed_at: SystemTime,
    /// When the key becomes new again, unless its lease is renewed.
    pub expires_at: SystemTime,
    /// The request's method and route, such as `POST /orders/{id}`, if the store knows them.
    pub route: Option<String>,
    /// Present if the record is resumable. [`StoredStep`](crate::StoredStep) decodes them.
    pub steps: Option<Vec<StepEntry>>,
    keyring: Option<Keyring>,
}

impl Entry {
    /// An entry with no route and no steps.
    #[must_use]
    pub fn new(
        key: ScopedKey,
        record: Record,
        claimed_at: SystemTime,
        expires_at: SystemTime,
    ) -> Self {
        Self {
            key,
            record,
            claimed_at,
            expires_at,
            route: None,
            steps: None,
            keyring: None,
        }
    }

    /// What the handler got from [`Idempotency::downstream_key`](crate::Idempotency::downstream_key).
    #[must_use]
    pub fn downstream_key(&self) -> String {
        self.key.storage_key().downstream_key()
    }

    /// What the step of this name gets from [`Step::key`](crate::Step::key), whether or not it has run.
    ///
    /// # Errors
    ///
    /// If the record is erased, or is encrypted and the entry lacks its key.
    pub fn step_key(&self, name: &str) -> Result<String, StoreError> {
        let stored = self.record.fingerprint();
        let digest = match self.cipher()? {
            _ if self.record.is_erased() => return Err(StoreError::unreadable("it is erased")),
            Some(cipher) => cipher.reveal(stored),
            None => stored.short_digest(),
        };
        Ok(self.key.storage_key().step_key(&digest, name))
    }

    /// The key that the record is encrypted with, unless it is in clear.
    #[cfg(feature = "encryption")]
    #[must_use]
    pub fn key_id(&self) -> Option<crate::KeyId> {
        self.record.fingerprint().key_id()
    }

    /// Gives the entry the keys that decoding or resolving an encrypted record needs.
    #[cfg(feature = "encryption")]
    #[must_use]
    pub fn with_keyring(mut self, keyring: &Keyring) -> Self {
        self.keyring = Some(keyring.clone());
        self
    }

    /// Whether the record is encrypted with a key that the entry has not been given.
    #[cfg(feature = "encryption")]
    #[must_use]
    pub fn lacks_key(&self) -> bool {
        self.cipher().is_err()
    }

    pub(crate) fn cipher(&self) -> Result<Option<&dyn Cipher>, StoreError> {
        key_of(self.record.fingerprint(), self.keyring.as_ref())
    }
}
