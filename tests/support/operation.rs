//! Tells from a write what the layer is doing, for stores that count calls or make some fail.

use tower_idempotency::store::{Lease, Purpose, Write};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Operation {
    /// Of a new key, or a takeover.
    Claim,
    Renew,
    Step,
    /// An operator's `resolve` and `erase` look the same.
    Complete,
    /// It frees the key, undoes a takeover, or cancels a claim that went unanswered.
    Release,
    /// It ends the lease and leaves the key to nobody. So does undoing the takeover of such a key.
    Suspend,
}

impl Operation {
    pub(crate) fn of(write: &Write) -> Self {
        match (write.purpose, write.lease) {
            (Purpose::Start | Purpose::TakeOver, _) => Self::Claim,
            (Purpose::Renew, _) => Self::Renew,
            (Purpose::Free, _) => Self::Release,
            (_, Lease::None) => Self::Complete,
            (_, Lease::Keep) => Self::Step,
            _ if write.holder.is_none() => Self::Suspend,
            _ => Self::Release,
        }
    }
}
