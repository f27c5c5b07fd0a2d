use std::{
    fmt,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use http::Uri;

use super::body::BodyWatch;
use crate::{protocol::key::InvalidKey, record::Claim, store::Caller};

/// Tells an unchanged clone of a layer from one with other options, closures included.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct OptionsId(u64);

impl OptionsId {
    pub(super) fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}

/// The body of the request that a layer passed on. A copy of its extensions has none.
#[derive(Default)]
pub(super) struct Original(pub(super) Option<BodyWatch>);

impl Clone for Original {
    fn clone(&self) -> Self {
        Self(None)
    }
}

/// What a handler can know about its key.
///
/// The layer adds it to every keyed request as an extension. With the `axum` feature it is also an
/// extractor; take `Option<Idempotency>` on a route where the key is optional.
#[derive(Clone)]
pub struct Idempotency {
    pub(super) claim: Claim,
    pub(super) attempt: u32,
    pub(super) added_by: OptionsId,
    pub(super) original: Original,
    /// As the layer saw it.
    pub(super) uri: Uri,
    /// What each key source found in the head, if the layer has more than one.
    pub(super) head_keys: Vec<Result<String, InvalidKey>>,
}

impl Idempotency {
    /// The first attempt of a request with this key, for a unit test that calls a handler without the
    /// layer. For a router, add it with axum's `Extension` layer in place of this crate's.
    ///
    /// ```
    /// use tower_idempotency::Idempotency;
    ///
    /// let first = Idempotency::for_test("order-7");
    /// let rerun = Idempotency::for_test("order-7").with_attempt(2);
    /// assert_eq!(first.downstream_key(), rerun.downstream_key());
    /// ```
    #[must_use]
    pub fn for_test(key: &str) -> Self {
        Self {
            claim: Claim::for_test(Caller::Global, key),
            attempt: 1,
            added_by: OptionsId::unique(),
            original: Original::default(),
            uri: Uri::default(),
            head_keys: Vec::new(),
        }
    }

    /// The same with another [`attempt`](Self::attempt), for a test. The record does not change.
    #[must_use]
    pub fn with_attempt(self, attempt: u32) -> Self {
        Self { attempt, ..self }
    }

    /// The key as the client sent it, unquoted. Another user may send the same one.
    #[must_use]
    pub fn key(&self) -> &str {
        self.claim.key().key()
    }

    /// Which attempt this is, from 1. It is higher only after an abandoned claim was taken over
    /// under [`OnAbandoned::Rerun`](crate::OnAbandoned::Rerun), or a resumable route resumed.
    #[must_use]
    pub fn attempt(&self) -> u32 {
        self.attempt
    }

    /// The key to send on to a payment provider: the same for every attempt, and different for
    /// every namespace, scope, key and request.
    ///
    /// It is a UUID, a form that fits providers' length limits, and never changes for a record.
    /// A handler that calls one provider twice must add a suffix for each call.
    #[must_use]
    pub fn downstream_key(&self) -> String {
        self.claim.downstream_key()
    }
}

impl fmt::Debug for Idempotency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Idempotency")
            .field("key", &self.key())
            .field("attempt", &self.attempt)
            .finish()
    }
}
