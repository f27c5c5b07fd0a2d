//! What a rule works with: a key of its own, and calls to the store that leave a transcript.

use std::{collections::VecDeque, fmt::Debug, sync::Arc, time::Duration};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::violations::Violation;
use crate::store::{
    Caller, Claim, ClaimOutcome, Fingerprint, OnAbandoned, Ownership, Record, ScopedKey, StepEntry,
    Store, StoreAdmin, StoreError, StoreErrorKind,
};

/// A lease that outlasts the checks.
pub(super) const LONG_LEASE: Duration = Duration::from_secs(20 * 60);
/// A TTL that outlasts the checks.
pub(super) const LONG_TTL: Duration = Duration::from_secs(30 * 60);
pub(super) const RESPONSE: Bytes = Bytes::from_static(b"the response");
pub(super) const OTHER_RESPONSE: Bytes = Bytes::from_static(b"another response");

/// How long one call may take, with its repeats.
const PATIENCE: Duration = Duration::from_secs(60);
/// A failure this slow is taken for a driver's timeout on a busy machine. A quicker one is a fault.
const SLOW_FAILURE: Duration = Duration::from_millis(400);
const CALLS_SHOWN: usize = 12;

/// The error says what was wrong.
pub(super) type Verdict<T = ()> = Result<T, String>;

pub(super) trait Administered: Store + StoreAdmin {}

impl<S: Store + StoreAdmin> Administered for S {}

pub(super) fn fingerprint() -> Fingerprint {
    Fingerprint::new(1, [0xaa; 32])
}

/// Differs from [`fingerprint`] only in its last bit.
pub(super) fn other_fingerprint() -> Fingerprint {
    let mut digest = [0xaa; 32];
    digest[31] ^= 1;
    Fingerprint::new(1, digest)
}

/// A step whose value shows its name.
pub(super) fn step(name: &str) -> StepEntry {
    let value = format!("the result of {name}");
    StepEntry::new(name.to_owned().into(), value.into())
}

/// Text that no other check uses, in this process or another.
pub(super) fn unique() -> String {
    format!("testkit-{:032x}", rand::random::<u128>())
}

pub(super) struct Kit<S: ?Sized = dyn Store> {
    pub(super) store: Arc<S>,
    pub(super) key: ScopedKey,
    calls: Arc<Mutex<VecDeque<String>>>,
}

impl<S: ?Sized> Clone for Kit<S> {
    fn clone(&self) -> Self {
        Self {
            store: self.store.clone(),
            key: self.key.clone(),
            calls: self.calls.clone(),
        }
    }
}

impl<S: Store + ?Sized> Kit<S> {
    pub(super) fn new(store: Arc<S>) -> Self {
        Self {
            store,
            key: ScopedKey::new(&unique(), Caller::User("user"), "key"),
            calls: Arc::default(),
        }
    }

    pub(super) fn at(&self, key: ScopedKey) -> Self {
        Self {
            key,
            ..self.clone()
        }
    }

    /// A kit for an unused key in the same namespace and scope.
    pub(super) fn at_new_key(&self) -> Self {
        let key = &self.key;
        self.at(ScopedKey::new(key.namespace(), key.caller(), &unique()))
    }

    /// A new owner whose lease stays live.
    pub(super) fn owner(&self) -> Claim {
        self.timed_owner(LONG_LEASE, LONG_TTL)
    }

    /// A new owner whose lease lapses at once.
    pub(super) fn lapsing_owner(&self) -> Claim {
        self.timed_owner(Duration::ZERO, LONG_TTL)
    }

    pub(super) fn timed_owner(&self, lease: Duration, ttl: Duration) -> Claim {
        Claim::new(self.key.clone(), fingerprint(), lease, ttl)
    }

    /// A new owner that asks to take over.
    pub(super) fn successor(&self) -> Claim {
        self.owner().with_on_abandoned(OnAbandoned::Rerun)
    }

    /// A new owner on a resumable route, whose lease stays live.
    pub(super) fn resumer(&self) -> Claim {
        self.timed_resumer(LONG_LEASE, LONG_TTL)
    }

    pub(super) fn lapsing_resumer(&self) -> Claim {
        self.timed_resumer(Duration::ZERO, LONG_TTL)
    }

    pub(super) fn timed_resumer(&self, lease: Duration, ttl: Duration) -> Claim {
        let claim = self.timed_owner(lease, ttl).resumable();
        claim.with_on_abandoned(OnAbandoned::Rerun)
    }

    pub(super) fn owner_with(&self, fingerprint: Fingerprint) -> Claim {
        Claim::new(self.key.clone(), fingerprint, LONG_LEASE, LONG_TTL)
    }

    pub(super) async fn claim(&self, claim: &Claim) -> Verdict<ClaimOutcome> {
        let call = describe("claim", claim);
        self.call(call, || self.store.claim(claim)).await
    }

    pub(super) async fn renew(&self, claim: &Claim) -> Verdict<Ownership> {
        let call = describe("renew", claim);
        self.call(call, || self.store.renew(claim)).await
    }

    pub(super) async fn complete(&self, claim: &Claim, response: Bytes) -> Verdict<Ownership> {
        let call = describe("complete", claim);
        self.call(call, || self.store.complete(claim, response.clone()))
            .await
    }

    pub(super) async fn release(&self, claim: &Claim) -> Verdict {
        let call = describe("release", claim);
        self.call(call, || self.store.release(claim)).await
    }

    pub(super) async fn record_step(&self, claim: &Claim, step: &StepEntry) -> Verdict<Ownership> {
        let call = format!("{} of {step:?}", describe("record_step", claim));
        self.call(call, || self.store.record_step(claim, step.clone()))
            .await
    }

    pub(super) async fn suspend(&self, claim: &Claim) -> Verdict<Option<Record>> {
        let call = describe("suspend", claim);
        self.call(call, || self.store.suspend(claim)).await
    }

    /// Makes a call that must succeed.
    pub(super) async fn call<T: Debug, F: Future<Output = Result<T, StoreError>>>(
        &self,
        call: String,
        send: impl Fn() -> F,
    ) -> Verdict<T> {
        let answer = self.try_call(call, send).await?;
        answer.map_err(|error| format!("the call failed: {error}"))
    }

    /// Makes a call, again if it timed out, and adds it to the transcript.
    pub(super) async fn try_call<T: Debug, F: Future<Output = Result<T, StoreError>>>(
        &self,
        call: String,
        send: impl Fn() -> F,
    ) -> Verdict<Result<T, StoreError>> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let sent = Instant::now();
            let answer = timeout_at(deadline, send()).await;
            let answer = answer.map_err(|_| format!("{call} had no answer in {PATIENCE:?}"))?;
            self.note(match &answer {
                Ok(value) => format!("{call} -> {value:?}"),
                Err(error) => format!("{call} -> {error}"),
            });
            let unavailable = |error: &StoreError| error.kind() == StoreErrorKind::Unavailable;
            let timed_out =
                answer.as_ref().is_err_and(unavailable) && sent.elapsed() > SLOW_FAILURE;
            if !timed_out || Instant::now() >= deadline {
                return Ok(answer);
            }
        }
    }

    fn note(&self, line: String) {
        let mut calls = self.calls.lock();
        if calls.len() == CALLS_SHOWN {
            calls.pop_front();
        }
        calls.push_back(abridge(&line));
    }

    pub(super) fn violation(&self, rule: &'static str, fault: String) -> Violation {
        Violation {
            rule,
            fault: abridge(&fault),
            last_calls: self.calls.lock().drain(..).collect(),
        }
    }
}

fn describe(operation: &str, claim: &Claim) -> String {
    let key = hex::encode(&claim.storage_key().as_bytes()[..2]);
    let owner = hex::encode(&claim.owner().as_bytes()[..2]);
    let (lease, ttl) = (claim.lease(), claim.ttl());
    let takeover = if claim.takes_over() {
        ", takes over"
    } else {
        ""
    };
    let kind = if claim.is_resumable() {
        ", resumable"
    } else {
        ""
    };
    format!("{operation}(key {key}, owner {owner}, lease {lease:?}, ttl {ttl:?}{takeover}{kind})")
}

/// Names the two usual fingerprints, whose digits would fill the line, and cuts what is still long.
fn abridge(line: &str) -> String {
    line.replace(&format!("{:?}", fingerprint()), "A")
        .replace(&format!("{:?}", other_fingerprint()), "B")
        .chars()
        .take(500)
        .collect()
}
