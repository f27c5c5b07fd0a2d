//! The write with which a store is tested.

use std::{sync::LazyLock, time::Duration};

use super::{Caller, Claim, Fingerprint, ScopedKey};

pub(super) const TIMEOUT: Duration = Duration::from_secs(5);

/// A claim that is only ever released. That writes a marker, which no listing shows and which soon
/// expires. Each process has a key of its own, so that one which is frozen holds up no other.
pub(super) fn probe() -> Claim {
    static KEY: LazyLock<ScopedKey> = LazyLock::new(|| {
        let key = rand::random::<u128>().to_string();
        ScopedKey::new("tower-idempotency-health", Caller::Global, &key)
    });
    Claim::new(KEY.clone(), Fingerprint::new(1, [0; 32]), TIMEOUT, TIMEOUT)
}
