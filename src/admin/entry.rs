use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use bytes::Bytes;

use crate::{
    record::{
        Found, Record, Seen, StepEntry,
        envelope::{Envelopes, RESPONSE},
        keyring::{Cipher, Keyring, key_of},
    },
    store::{ScopedKey, StoreError},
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
    /// The request's method and route, such as `POST /orders/{id}`. A job has none. Where no
    /// route is known it has the path, and only the method once it is encrypted or erased.
    pub route: Option<String>,
    /// Present if the record is resumable. [`StoredStep`](crate::StoredStep) decodes them.
    pub steps: Option<Vec<StepEntry>>,
    seen: Seen,
    read_at: SystemTime,
    pub(super) keyring: Option<Keyring>,
    pub(super) reason: Option<String>,
}

impl Entry {
    /// `None` for a key that is free.
    pub(super) fn new(found: Found) -> Result<Option<Self>, StoreError> {
        let (times, seen) = (found.began().zip(found.times), Seen::of(&found));
        let (Some(record), Some((claimed_at, times)), Some(seen)) = (found.record?, times, seen)
        else {
            return Ok(None);
        };
        Ok(Some(Self {
            key: ScopedKey::from_bytes(&record.key)?,
            claimed_at,
            expires_at: times.expires,
            route: record.route.as_ref().and_then(|route| route.text()),
            steps: (found.steps.filter(|_| record.is_resumable))
                .map(|entries| entries.into_iter().filter(|it| !it.is_request()).collect()),
            record: Arc::unwrap_or_clone(record),
            seen,
            read_at: times.now,
            keyring: None,
            reason: None,
        }))
    }

    /// The record as it was read, for [`Forget::IfUnchanged`](crate::store::Forget::IfUnchanged).
    #[must_use]
    pub fn seen(&self) -> Seen {
        self.seen
    }

    /// Gives the reason that [`resolve`](crate::resolve) is to keep among the record's
    /// [`interventions`](Record::interventions).
    #[must_use]
    pub fn with_reason(mut self, reason: &str) -> Self {
        self.reason = Some(reason.to_owned());
        self
    }

    /// The time from its first claim until it was read, by the store's clock.
    pub(crate) fn age(&self) -> Duration {
        (self.read_at.duration_since(self.claimed_at)).unwrap_or_default()
    }

    /// What the handler got from [`Idempotency::downstream_key`](crate::Idempotency::downstream_key).
    ///
    /// It comes from the request, so it is empty if the record is erased, or is encrypted and the entry
    /// lacks its key.
    #[must_use]
    pub fn downstream_key(&self) -> String {
        let digest = (!self.record.has_old_downstream_key).then(|| self.short_digest());
        (digest.transpose()).map_or_else(
            |_| String::new(),
            |digest| self.key.storage_key().downstream_key(digest.as_ref()),
        )
    }

    /// What the step of this name gets from [`Step::key`](crate::Step::key), whether or not it has run.
    /// For one that was renamed, give its first name.
    ///
    /// # Errors
    ///
    /// If the record is erased, or is encrypted and the entry lacks its key.
    pub fn step_key(&self, name: &str) -> Result<String, StoreError> {
        Ok(self.key.storage_key().step_key(&self.short_digest()?, name))
    }

    /// The key that the record is encrypted with, unless it is in clear.
    #[cfg(feature = "encryption")]
    #[must_use]
    pub fn key_id(&self) -> Option<crate::KeyId> {
        self.record.key_id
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

    pub(crate) fn envelopes(&self) -> Result<Envelopes<'_>, StoreError> {
        let key = self.key.storage_key();
        Ok(Envelopes::new(key, &self.record, self.cipher()?))
    }

    /// What is in the envelope of its response, if it has one.
    pub(crate) fn payload(&self) -> Result<Option<Bytes>, StoreError> {
        let open = |envelope| self.envelopes()?.open(RESPONSE, envelope);
        self.record.response().map(open).transpose()
    }

    /// That of the request, whatever the record's key.
    pub(crate) fn short_digest(&self) -> Result<[u8; 16], StoreError> {
        let stored = self.record.fingerprint();
        match self.cipher()? {
            _ if self.record.is_erased() => Err(StoreError::unreadable("it is erased")),
            Some(cipher) => Ok(cipher.reveal(stored)),
            None => Ok(stored.short_digest()),
        }
    }

    fn cipher(&self) -> Result<Option<&dyn Cipher>, StoreError> {
        key_of(self.record.key_id, self.keyring.as_ref())
    }
}
