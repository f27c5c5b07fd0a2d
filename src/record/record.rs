use std::fmt;

use bytes::Bytes;

use super::{StoreError, route::RouteTag};

/// No request has version 0, so a release that knows nothing of erasing refuses the key with 503.
pub(super) const ERASED: Fingerprint = Fingerprint([0; 33]);
pub(super) const ERASED_RESPONSE: &[u8] = b"erased";

/// What identifies a request: a version byte and a SHA-256 digest. Stores only keep and compare it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Fingerprint([u8; 33]);

impl Fingerprint {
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

/// How far a key's request has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum KeyState {
    /// Claimed, with a live lease.
    Running,
    /// Claimed, with a lapsed lease: the outcome is unknown.
    Abandoned,
    /// The response is stored.
    Completed,
}

/// What a key holds.
#[derive(Clone)]
pub struct Record {
    fingerprint: Fingerprint,
    attempt: u32,
    state: KeyState,
    response: Option<Bytes>,
    route_tag: Option<RouteTag>,
}

impl Record {
    /// A claim with a live lease.
    #[must_use]
    pub fn running(fingerprint: Fingerprint, attempt: u32) -> Self {
        Self {
            fingerprint,
            attempt,
            state: KeyState::Running,
            response: None,
            route_tag: None,
        }
    }

    /// A claim with a lapsed lease.
    #[must_use]
    pub fn abandoned(fingerprint: Fingerprint, attempt: u32) -> Self {
        Self {
            state: KeyState::Abandoned,
            ..Self::running(fingerprint, attempt)
        }
    }

    /// A stored response.
    #[must_use]
    pub fn completed(fingerprint: Fingerprint, attempt: u32, response: Bytes) -> Self {
        Self {
            fingerprint,
            attempt,
            state: KeyState::Completed,
            response: Some(response),
            route_tag: None,
        }
    }

    /// What [`StoreAdmin::erase`](super::StoreAdmin::erase) leaves: a completed record whose
    /// fingerprint and response are the same for every request.
    #[must_use]
    pub fn erased(attempt: u32) -> Self {
        Self::completed(ERASED, attempt, Bytes::from_static(ERASED_RESPONSE))
    }

    /// Whether the record has been [erased](Self::erased).
    #[must_use]
    pub fn is_erased(&self) -> bool {
        self.fingerprint == ERASED
    }

    /// The fingerprint of the request that the key belongs to.
    #[must_use]
    pub fn fingerprint(&self) -> &Fingerprint {
        &self.fingerprint
    }

    /// The latest attempt, from 1.
    #[must_use]
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// How far the request has come.
    #[must_use]
    pub fn state(&self) -> KeyState {
        self.state
    }

    /// The bytes that `complete` was given, once the record is completed.
    #[must_use]
    pub fn response(&self) -> Option<&Bytes> {
        self.response.as_ref()
    }

    pub(crate) fn with_route_tag(self, route_tag: Option<RouteTag>) -> Self {
        Self { route_tag, ..self }
    }

    pub(crate) fn route_tag(&self) -> Option<RouteTag> {
        self.route_tag
    }
}

/// The route's tag does not count, since no caller can see or set it.
impl PartialEq for Record {
    fn eq(&self, other: &Self) -> bool {
        (self.fingerprint, self.attempt, self.state, &self.response)
            == (
                other.fingerprint,
                other.attempt,
                other.state,
                &other.response,
            )
    }
}

impl Eq for Record {}

impl fmt::Debug for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Record")
            .field("fingerprint", &self.fingerprint)
            .field("attempt", &self.attempt)
            .field("state", &self.state)
            .field("response_length", &self.response().map(Bytes::len))
            .finish()
    }
}
