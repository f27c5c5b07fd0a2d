use bytes::Bytes;

use crate::store::{Claim, ClaimOutcome, Forget, Ownership, Record, StorageKey};

#[derive(Clone)]
pub(crate) enum Operation {
    Claim(Claim),
    Renew(Claim),
    Complete(Claim, Bytes),
    Release(Claim),
    Forget(StorageKey, Forget),
}

pub(crate) enum Outcome {
    /// The claim has the key, as this attempt.
    Acquired(u32),
    /// Another operation took effect, now or when it first arrived.
    Applied,
    /// This record stands in the way.
    Found(Record),
    /// There is nothing to act on, or the owner is settled.
    Ignored,
}

impl Operation {
    pub(crate) fn key(&self) -> &StorageKey {
        match self {
            Self::Claim(claim)
            | Self::Renew(claim)
            | Self::Complete(claim, _)
            | Self::Release(claim) => claim.storage_key(),
            Self::Forget(key, _) => key,
        }
    }
}

impl Outcome {
    pub(crate) fn is_applied(&self) -> bool {
        matches!(self, Self::Applied)
    }
}

impl From<Outcome> for ClaimOutcome {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Acquired(attempt) => Self::acquired(attempt),
            Outcome::Found(record) => Self::held(record),
            Outcome::Applied | Outcome::Ignored => Self::settled(),
        }
    }
}

impl From<Outcome> for Ownership {
    fn from(outcome: Outcome) -> Self {
        match outcome {
            Outcome::Applied => Self::Held,
            _ => Self::Lost,
        }
    }
}

/// Implements `Store` for a type with `async fn apply(&self, Operation)`. Any further methods of
/// the implementation go in the braces.
macro_rules! store_by_apply {
    (impl$(<$generic:ident: $bound:path>)? for $store:ty { $($more:item)* }) => {
        const _: () = {
            use $crate::store::{self, Bytes, Claim, ClaimOutcome, Ownership, StoreError};
            use $crate::store::machine::Operation;

            #[store::async_trait]
            impl$(<$generic: $bound>)? store::Store for $store {
                async fn claim(&self, claim: &Claim) -> Result<ClaimOutcome, StoreError> {
                    Ok(self.apply(Operation::Claim(claim.clone())).await?.into())
                }

                async fn renew(&self, claim: &Claim) -> Result<Ownership, StoreError> {
                    Ok(self.apply(Operation::Renew(claim.clone())).await?.into())
                }

                async fn complete(&self, claim: &Claim, response: Bytes) -> Result<Ownership, StoreError> {
                    Ok(self.apply(Operation::Complete(claim.clone(), response)).await?.into())
                }

                async fn release(&self, claim: &Claim) -> Result<(), StoreError> {
                    self.apply(Operation::Release(claim.clone())).await.map(drop)
                }

                $($more)*
            }
        };
    };
}
pub(crate) use store_by_apply;
