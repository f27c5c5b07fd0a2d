use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use parking_lot::Mutex;

use super::{
    contents::Record,
    fingerprint::Fingerprint,
    found::{Found, Source},
    keyring::{Cipher, KeyId, Keyring, key_of},
    route::Route,
    step::StepEntry,
};
use crate::store::{Caller, FencedEntry, Holder, ScopedKey, StorageKey, StoreError};

/// Longer durations are cut to this, so that adding one to the clock cannot overflow.
pub(crate) const CENTURY: Duration = Duration::from_hours(100 * 365 * 24);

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

/// One attempt's request for a key. Clones share what it remembers of the key's row.
#[derive(Clone)]
pub(crate) struct Claim {
    request: Arc<Request>,
    owner: Holder,
    terms: Terms,
}

/// What a route asks of its keys.
#[derive(Clone, Copy, Default)]
pub(crate) struct Terms {
    /// How long a claim lasts without renewal.
    pub(crate) lease: Duration,
    /// How long a record lasts after its completion, or after its lease lapses.
    pub(crate) ttl: Duration,
    pub(crate) on_abandoned: OnAbandoned,
    pub(crate) kind: Kind,
}

/// What an attempt may add to its row beside its writes of the head.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Kind {
    #[default]
    Plain,
    /// Steps, some of them from within transactions.
    Resumable,
    /// Its response, from within the request transaction.
    Transaction,
}

struct Request {
    key: ScopedKey,
    storage_key: StorageKey,
    /// Keyed, on a route that encrypts.
    fingerprint: Fingerprint,
    unkeyed: Fingerprint,
    route: Option<Route>,
    keyring: Option<Keyring>,
    /// What the attempt last wrote, or else what its latest claim expected.
    remembered: Mutex<Found>,
    is_crowded_out: AtomicBool,
}

impl Claim {
    /// A claim with a new random owner.
    pub(crate) fn new(
        key: ScopedKey,
        unkeyed: Fingerprint,
        route: Option<Route>,
        keyring: Option<&Keyring>,
        terms: Terms,
    ) -> Self {
        let storage_key = key.storage_key();
        let (fingerprint, route) = match keyring {
            Some(keyring) => (
                keyring.fingerprint_for(&storage_key, &unkeyed),
                route.map(Route::without_target),
            ),
            None => (unkeyed, route),
        };
        Self {
            request: Arc::new(Request {
                key,
                storage_key,
                fingerprint,
                unkeyed,
                route,
                keyring: keyring.cloned(),
                remembered: Mutex::new(Found::absent(Source::Memory)),
                is_crowded_out: AtomicBool::new(false),
            }),
            owner: Holder(crate::random::token()),
            terms: Terms {
                lease: whole_millis(terms.lease),
                ttl: whole_millis(terms.ttl),
                ..terms
            },
        }
    }

    /// A claim that no store will see.
    pub(crate) fn for_test(caller: Caller<'_>, key: &str) -> Self {
        let (key, fingerprint) = (
            ScopedKey::new("", caller, key),
            Fingerprint::new(1, [0; 32]),
        );
        Self::new(key, fingerprint, None, None, Terms::default())
    }

    pub(crate) fn without_takeover(&self) -> Self {
        let mut claim = self.clone();
        claim.terms.on_abandoned = OnAbandoned::Refuse;
        claim
    }

    /// The claim under the key of `stored`, if that is this request's fingerprint under another key.
    pub(crate) fn under_key_of(&self, stored: &Fingerprint) -> Option<Self> {
        if stored == self.fingerprint() || self.fingerprint_like(stored).ok()? != *stored {
            return None;
        }
        let request = Arc::new(Request {
            key: self.key().clone(),
            fingerprint: *stored,
            route: self.request.route.clone(),
            keyring: self.request.keyring.clone(),
            remembered: Mutex::new(self.remembered()),
            is_crowded_out: AtomicBool::new(false),
            ..*self.request
        });
        Some(Self { request, ..*self })
    }

    pub(crate) fn key(&self) -> &ScopedKey {
        &self.request.key
    }

    pub(crate) fn storage_key(&self) -> &StorageKey {
        &self.request.storage_key
    }

    /// On a route that encrypts, it is keyed.
    pub(crate) fn fingerprint(&self) -> &Fingerprint {
        &self.request.fingerprint
    }

    /// The request's own fingerprint, whatever the key.
    pub(crate) fn unkeyed_fingerprint(&self) -> &Fingerprint {
        &self.request.unkeyed
    }

    /// The request's fingerprint under the same key as `stored`, so that the two can be compared.
    pub(crate) fn fingerprint_like(&self, stored: &Fingerprint) -> Result<Fingerprint, StoreError> {
        if stored.key_id() == self.fingerprint().key_id() {
            return Ok(*self.fingerprint());
        }
        let unkeyed = self.unkeyed_fingerprint();
        let cipher = self.cipher(stored.key_id())?;
        Ok(cipher.map_or(*unkeyed, |cipher| cipher.hide(self.storage_key(), unkeyed)))
    }

    pub(crate) fn cipher(&self, id: Option<KeyId>) -> Result<Option<&dyn Cipher>, StoreError> {
        key_of(id, self.request.keyring.as_ref())
    }

    pub(crate) fn route(&self) -> Option<&Route> {
        self.request.route.as_ref()
    }

    pub(crate) fn owner(&self) -> Holder {
        self.owner
    }

    pub(crate) fn lease(&self) -> Duration {
        self.terms.lease
    }

    pub(crate) fn ttl(&self) -> Duration {
        self.terms.ttl
    }

    /// Whether it may take over an abandoned record with the same fingerprint.
    pub(crate) fn takes_over(&self) -> bool {
        self.terms.on_abandoned == OnAbandoned::Rerun
    }

    pub(crate) fn is_resumable(&self) -> bool {
        self.terms.kind == Kind::Resumable
    }

    pub(super) fn kind(&self) -> Kind {
        self.terms.kind
    }

    /// The record that it gives a new key.
    pub(crate) fn first_record(&self) -> Record {
        Record {
            route: self.request.route.clone(),
            is_resumable: self.is_resumable(),
            ttl: self.ttl(),
            ..Record::new(self.key().to_bytes(), *self.fingerprint(), self.owner)
        }
    }

    /// `entry` as the attempt's own transaction adds it.
    pub(crate) fn fenced(&self, entry: &StepEntry, max_idle: Duration) -> FencedEntry {
        FencedEntry {
            key: *self.storage_key(),
            holder: self.owner,
            id: StepEntry::id(&entry.name),
            bytes: entry.encode(),
            max_idle: max_idle.min(Duration::from_hours(24)),
        }
    }

    /// Whether a step or a last write has met a conflict, as a renewal causes, and has yet to land.
    pub(crate) fn is_crowded_out(&self) -> bool {
        self.request.is_crowded_out.load(Relaxed)
    }

    pub(super) fn set_crowded_out(&self, is_crowded_out: bool) {
        self.request.is_crowded_out.store(is_crowded_out, Relaxed);
    }

    pub(super) fn holds(&self, found: &Found) -> bool {
        matches!(&found.record, Ok(Some(record)) if record.holder() == Some(self.owner))
    }

    pub(super) fn remember(&self, mut found: Found) {
        found.source = Source::Memory;
        *self.request.remembered.lock() = found;
    }

    pub(super) fn remembered(&self) -> Found {
        self.request.remembered.lock().clone()
    }
}

fn whole_millis(duration: Duration) -> Duration {
    let duration = duration.min(CENTURY);
    let millis = duration.subsec_nanos().div_ceil(1_000_000);
    Duration::new(duration.as_secs(), millis * 1_000_000)
}
