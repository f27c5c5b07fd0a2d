use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use parking_lot::Mutex;

use super::{
    contents::Record,
    envelope::Envelopes,
    fingerprint::{Fingerprint, Fingerprints},
    found::{Found, Source},
    keyring::{Cipher, KeyId, Keyring, fingerprint_for, key_of},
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
    /// or `keep_unfinished` ends.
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
    /// How long a record lasts after its completion.
    pub(crate) ttl: Duration,
    /// How long it lasts after its lease lapses.
    pub(crate) keep_unfinished: Duration,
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

/// Who has sent a request.
#[derive(Clone, Default)]
pub(crate) enum Origin {
    #[default]
    Client,
    /// A client, to a route that keeps this form of it.
    Kept(Bytes),
    /// It only takes over. The flag is set if that attempt is overdue.
    Resumer(Arc<AtomicBool>),
}

struct Request {
    key: ScopedKey,
    storage_key: StorageKey,
    /// Keyed, on a route that encrypts.
    fingerprint: Fingerprint,
    /// The same, whatever the key.
    unkeyed: Fingerprint,
    in_each_version: Fingerprints,
    route: Option<Route>,
    keyring: Option<Keyring>,
    /// What the attempt last wrote, or else what its latest claim expected.
    remembered: Mutex<Found>,
    is_crowded_out: AtomicBool,
    origin: Origin,
    /// Whether a transaction may have added an entry that it does not remember.
    has_fenced: AtomicBool,
}

impl Claim {
    /// A claim with a new random owner.
    pub(crate) fn new(
        key: ScopedKey,
        fingerprints: Fingerprints,
        route: Option<Route>,
        origin: Origin,
        keyring: Option<&Keyring>,
        terms: Terms,
    ) -> Self {
        let storage_key = key.storage_key();
        Self {
            request: Arc::new(Request {
                key,
                storage_key,
                fingerprint: fingerprint_for(keyring, &storage_key, &fingerprints.current),
                unkeyed: fingerprints.current,
                in_each_version: fingerprints,
                route,
                keyring: keyring.cloned(),
                remembered: Mutex::new(Found::absent(Source::Memory)),
                is_crowded_out: AtomicBool::new(false),
                origin,
                has_fenced: AtomicBool::new(false),
            }),
            owner: Holder(crate::random::token()),
            terms: Terms {
                lease: whole_millis(terms.lease),
                ttl: whole_millis(terms.ttl),
                keep_unfinished: whole_millis(terms.keep_unfinished),
                ..terms
            },
        }
    }

    pub(crate) fn origin(&self) -> &Origin {
        &self.request.origin
    }

    pub(crate) fn is_unattended(&self) -> bool {
        matches!(self.origin(), Origin::Resumer(_))
    }

    /// Its request as an entry, if its route keeps that.
    pub(super) fn kept_request(&self) -> Option<StepEntry> {
        let Origin::Kept(request) = self.origin() else {
            return None;
        };
        let value = Envelopes::of_claim(self).wrap(StepEntry::REQUEST, request.to_vec());
        Some(StepEntry::new(StepEntry::REQUEST.into(), value))
    }

    /// Whether the record that it holds has a kept request.
    pub(crate) fn keeps_request(&self) -> bool {
        matches!(&self.request.remembered.lock().record, Ok(Some(record)) if record.keeps_request)
    }

    /// The memory that a kept request takes while the claim lives.
    pub(crate) fn kept_bytes(&self) -> usize {
        let remembered = self.request.remembered.lock();
        let entries = remembered
            .steps
            .iter()
            .flatten()
            .map(|entry| entry.value.len());
        entries.sum::<usize>()
            + if let Origin::Kept(request) = self.origin() {
                request.len()
            } else {
                0
            }
    }

    pub(super) fn has_fenced(&self) -> bool {
        self.request.has_fenced.load(Relaxed)
    }

    /// A claim that no store will see.
    pub(crate) fn for_test(caller: Caller<'_>, key: &str) -> Self {
        let (key, request) = (ScopedKey::new("", caller, key), Fingerprints::of([0; 32]));
        Self::new(key, request, None, Origin::Client, None, Terms::default())
    }

    pub(crate) fn without_takeover(&self) -> Self {
        let mut claim = self.clone();
        claim.terms.on_abandoned = OnAbandoned::Refuse;
        claim
    }

    /// The claim that can take over a record with `stored`, if that is this request's fingerprint in
    /// another version or under another key. A record in clear does not stay so, if the route encrypts.
    pub(crate) fn adapted_to(&self, stored: &Fingerprint) -> Option<Self> {
        if self.fingerprint_like(stored).ok()? != *stored {
            return None;
        }
        let unkeyed = self.request.in_each_version.in_version_of(stored).ok()?;
        let fingerprint = if stored.is_keyed() {
            *stored
        } else {
            fingerprint_for(self.request.keyring.as_ref(), self.storage_key(), stored)
        };
        if fingerprint == *self.fingerprint() {
            return None;
        }
        let request = Arc::new(Request {
            key: self.key().clone(),
            fingerprint,
            unkeyed,
            route: self.request.route.clone(),
            keyring: self.request.keyring.clone(),
            remembered: Mutex::new(self.remembered()),
            is_crowded_out: AtomicBool::new(false),
            origin: self.request.origin.clone(),
            has_fenced: AtomicBool::new(false),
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

    pub(crate) fn fingerprints(&self) -> &Fingerprints {
        &self.request.in_each_version
    }

    /// The request's fingerprint in the version and under the key of `stored`, so that the two can be
    /// compared.
    pub(crate) fn fingerprint_like(&self, stored: &Fingerprint) -> Result<Fingerprint, StoreError> {
        let own = self.fingerprint();
        if (stored.version(), stored.key_id()) == (own.version(), own.key_id()) {
            return Ok(*own);
        }
        let unkeyed = self.request.in_each_version.in_version_of(stored)?;
        let cipher = self.cipher(stored.key_id())?;
        Ok(cipher.map_or(unkeyed, |cipher| cipher.hide(self.storage_key(), &unkeyed)))
    }

    pub(crate) fn cipher(&self, id: Option<KeyId>) -> Result<Option<&dyn Cipher>, StoreError> {
        key_of(id, self.request.keyring.as_ref())
    }

    pub(crate) fn route(&self) -> Option<&Route> {
        self.request.route.as_ref()
    }

    pub(super) fn route_to_store(&self) -> Option<Route> {
        let route = self.request.route.clone()?;
        match self.request.keyring {
            Some(_) => route.without_path(),
            None => Some(route),
        }
    }

    /// Whether the request and the one that `record` belongs to name different hosts.
    pub(crate) fn is_for_another_host(&self, record: &Record) -> bool {
        let hosts = [self.route(), record.route.as_ref()].map(|route| route?.host);
        matches!(hosts, [Some(own), Some(first)] if own != first)
    }

    pub(crate) fn downstream_key(&self) -> String {
        let is_old = self.request.remembered.lock().has_old_downstream_key();
        let digest = (!is_old).then(|| self.unkeyed_fingerprint().short_digest());
        self.storage_key().downstream_key(digest.as_ref())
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

    pub(super) fn keep_unfinished(&self) -> Duration {
        self.terms.keep_unfinished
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
            route: self.route_to_store(),
            is_resumable: self.is_resumable(),
            ttl: self.ttl(),
            ..Record::new(self.key().to_bytes(), *self.fingerprint(), self.owner)
        }
    }

    /// `entry` as the attempt's own transaction adds it.
    pub(crate) fn fenced(&self, entry: &StepEntry, max_idle: Duration) -> FencedEntry {
        self.request.has_fenced.store(true, Relaxed);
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
