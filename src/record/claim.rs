use std::{fmt, sync::Arc, time::Duration};

use super::{
    Caller, Fingerprint, ScopedKey, StorageKey, StoreError,
    keyring::{Cipher, Keyring, key_of},
    route::{Route, RouteTag},
};

/// What a retry does when the key's claim is abandoned: its process died, or could not reach the
/// store for a whole lock timeout.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnAbandoned {
    /// Answer `outcome_unknown` until the owner completes after all, an operator forgets the key,
    /// or the TTL ends.
    #[default]
    Refuse,
    /// Run the handler again. The first attempt may have done its work or may still be running, so
    /// choose this only for work that is safe to repeat.
    Rerun,
}

/// A random token that names one attempt to the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Owner([u8; 16]);

impl Owner {
    /// A token from its stored form.
    #[must_use]
    pub const fn from_bytes(bytes: [u8; 16]) -> Self {
        Self(bytes)
    }

    /// The token's stored form.
    #[must_use]
    pub const fn as_bytes(&self) -> &[u8; 16] {
        &self.0
    }

    /// A new token: all random, or for a route 64 random bits and its tag.
    pub(super) fn new(tag: Option<RouteTag>) -> Self {
        let mut bytes: [u8; 16] = rand::random();
        if let Some(RouteTag(tag)) = tag {
            bytes[8..].copy_from_slice(&tag);
        }
        Self(bytes)
    }

    pub(crate) fn route_tag(&self) -> Option<RouteTag> {
        RouteTag::read(*self.0.last_chunk()?)
    }

    /// A token that no attempt has, with the same tag.
    pub(super) fn retired(mut self) -> Self {
        self.0[..8].fill(0);
        self
    }

    /// The token with no digest of its request's path.
    pub(super) fn without_target(mut self) -> Self {
        if let Some(RouteTag(tag)) = self.route_tag().map(RouteTag::without_target) {
            self.0[8..].copy_from_slice(&tag);
        }
        self
    }

    /// Reads tokens that are stored one after another.
    pub(crate) fn list(bytes: &[u8]) -> Option<Vec<Self>> {
        let (tokens, rest) = bytes.as_chunks();
        (rest.is_empty()).then(|| tokens.iter().copied().map(Self).collect())
    }
}

/// One attempt's request for a key: the argument of every [`Store`](super::Store) operation.
///
/// Its durations are whole milliseconds and at most 100 years, so a store need not check them.
#[derive(Clone, Debug)]
pub struct Claim {
    request: Arc<Request>,
    owner: Owner,
    lease_ms: u64,
    ttl_ms: u64,
    on_abandoned: OnAbandoned,
    is_resumable: bool,
}

#[derive(Clone, Debug)]
struct Request {
    key: ScopedKey,
    storage_key: StorageKey,
    fingerprint: Fingerprint,
    route: Option<Route>,
    secrets: Option<Box<Secrets>>,
}

/// What a claim on a route with a keyring knows, and no store may see.
#[derive(Clone)]
struct Secrets {
    keyring: Keyring,
    unkeyed: Fingerprint,
}

impl fmt::Debug for Secrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Secrets").finish_non_exhaustive()
    }
}

impl Claim {
    /// A claim with a new random owner, which does not take over abandoned records.
    #[must_use]
    pub fn new(key: ScopedKey, fingerprint: Fingerprint, lease: Duration, ttl: Duration) -> Self {
        Self::on_route(key, fingerprint, None, lease, ttl)
    }

    /// A claim that no store will see.
    pub(crate) fn for_test(caller: Caller<'_>, key: &str) -> Self {
        let (key, fingerprint) = (
            ScopedKey::new("", caller, key),
            Fingerprint::new(1, [0; 32]),
        );
        Self::new(key, fingerprint, Duration::ZERO, Duration::ZERO)
    }

    pub(crate) fn on_route(
        key: ScopedKey,
        fingerprint: Fingerprint,
        route: Option<Route>,
        lease: Duration,
        ttl: Duration,
    ) -> Self {
        Self {
            owner: Owner::new(route.as_ref().map(|route| route.tag)),
            request: Arc::new(Request {
                storage_key: key.storage_key(),
                key,
                fingerprint,
                route,
                secrets: None,
            }),
            lease_ms: whole_millis(lease),
            ttl_ms: whole_millis(ttl),
            on_abandoned: OnAbandoned::Refuse,
            is_resumable: false,
        }
    }

    /// The same claim with another lease.
    #[must_use]
    pub fn with_lease(mut self, lease: Duration) -> Self {
        self.lease_ms = whole_millis(lease);
        self
    }

    /// The same claim with another policy for abandoned records.
    #[must_use]
    pub fn with_on_abandoned(mut self, on_abandoned: OnAbandoned) -> Self {
        self.on_abandoned = on_abandoned;
        self
    }

    /// The same claim for a record with steps. Only a store that
    /// [keeps steps](super::Store::keeps_steps) is given one.
    #[must_use]
    pub fn resumable(mut self) -> Self {
        self.is_resumable = true;
        self
    }

    /// The key as an operator knows it. A store keeps it only to list it.
    #[must_use]
    pub fn key(&self) -> &ScopedKey {
        &self.request.key
    }

    /// Where the record is stored.
    #[must_use]
    pub fn storage_key(&self) -> &StorageKey {
        &self.request.storage_key
    }

    /// The fingerprint of the request. On a route that encrypts, it is keyed.
    #[must_use]
    pub fn fingerprint(&self) -> &Fingerprint {
        &self.request.fingerprint
    }

    /// The claim as a route with this keyring makes it.
    pub(crate) fn with_keyring(mut self, keyring: &Keyring) -> Self {
        let request = Arc::make_mut(&mut self.request);
        let (keyring, unkeyed) = (keyring.clone(), request.fingerprint);
        request.fingerprint = keyring.fingerprint_for(&request.storage_key, &unkeyed);
        request.secrets = Some(Box::new(Secrets { keyring, unkeyed }));
        self.owner = self.owner.without_target();
        self
    }

    /// The request's own fingerprint, whatever the key.
    pub(crate) fn unkeyed_fingerprint(&self) -> &Fingerprint {
        (self.request.secrets.as_ref()).map_or(self.fingerprint(), |secrets| &secrets.unkeyed)
    }

    /// The key of the record that has the fingerprint `stored`, unless that is in clear.
    pub(crate) fn cipher_for(
        &self,
        stored: &Fingerprint,
    ) -> Result<Option<&dyn Cipher>, StoreError> {
        key_of(stored, self.request.secrets.as_ref().map(|it| &it.keyring))
    }

    /// The request's fingerprint under the same key as `stored`, so that the two can be compared.
    pub(crate) fn fingerprint_like(&self, stored: &Fingerprint) -> Result<Fingerprint, StoreError> {
        if stored.key_id() == self.fingerprint().key_id() {
            return Ok(*self.fingerprint());
        }
        let unkeyed = self.unkeyed_fingerprint();
        let cipher = self.cipher_for(stored)?;
        Ok(cipher.map_or(*unkeyed, |cipher| cipher.hide(self.storage_key(), unkeyed)))
    }

    /// The claim under the key of `stored`, if that is this request's fingerprint under another key.
    pub(crate) fn under_key_of(&self, stored: &Fingerprint) -> Option<Self> {
        (stored != self.fingerprint() && self.fingerprint_like(stored).ok()? == *stored).then(
            || {
                let mut claim = self.clone();
                Arc::make_mut(&mut claim.request).fingerprint = *stored;
                claim
            },
        )
    }

    /// The token of this attempt.
    #[must_use]
    pub fn owner(&self) -> Owner {
        self.owner
    }

    /// How long the claim lasts without renewal.
    #[must_use]
    pub fn lease(&self) -> Duration {
        Duration::from_millis(self.lease_ms)
    }

    /// How long the record lasts after its completion, or after its lease lapses.
    #[must_use]
    pub fn ttl(&self) -> Duration {
        Duration::from_millis(self.ttl_ms)
    }

    /// Whether the claim may take over an abandoned record with the same fingerprint.
    #[must_use]
    pub fn takes_over(&self) -> bool {
        self.on_abandoned == OnAbandoned::Rerun
    }

    /// Whether the claim's record has steps.
    #[must_use]
    pub fn is_resumable(&self) -> bool {
        self.is_resumable
    }

    pub(super) fn route(&self) -> Option<&Route> {
        self.request.route.as_ref()
    }
}

fn whole_millis(duration: Duration) -> u64 {
    const CENTURY_MS: u64 = 100 * 365 * 24 * 60 * 60 * 1000;
    let fraction = duration.subsec_nanos().div_ceil(1_000_000);
    let millis = duration.as_secs().saturating_mul(1000);
    millis.saturating_add(fraction.into()).min(CENTURY_MS)
}
