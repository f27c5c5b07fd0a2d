use std::{fmt, sync::Arc};

use async_trait::async_trait;
use bytes::Bytes;

use super::{Claim, Record, StepEntry, StoreError, Transactions, error::within, health};

/// How many settled owners a store must remember for each key; see [`Store`].
pub const SETTLED_OWNERS_KEPT: usize = 32;

pub(crate) const NEEDS_STEPS: &str = "`resumable` needs a store that keeps steps: on PostgreSQL, create \
    the `_steps` table from `PostgresStoreBuilder::schema` and let the role SELECT, INSERT, UPDATE and \
    DELETE in it; in a wrapper, forward `Store::keeps_steps`, `record_step` and `suspend`";

/// Keeps one record for each key, and decides atomically who may run the handler.
///
/// A record holds a fingerprint, an attempt count, an owner, and either a lease or the response,
/// as opaque bytes. The `testkit` feature checks an implementation against every rule here.
///
/// # Rules for every operation
///
/// - **Each is one atomic step**, across every process that shares the store.
/// - **Only the store's clock counts.** An expired record is the same as no record.
/// - **The lease and the record expire separately.** Setting the lease to [`Claim::lease`] from now
///   also keeps the record for [`Claim::ttl`] beyond that. In between, the record is
///   [abandoned](super::KeyState::Abandoned).
/// - **Each may arrive late or twice**, because replies get lost and drivers resend. So `complete`
///   and `release` *settle* their owner, whether or not it holds the key, and nothing that a settled
///   owner sends afterwards changes the record. Remember a key's last [`SETTLED_OWNERS_KEPT`]
///   settled owners, or more, for as long as its record lives, or for a TTL if it has none. A
///   completed record may drop them, since nothing changes it.
/// - **A record that cannot be read is left alone**, and reported with [`StoreError::unreadable`].
#[async_trait]
pub trait Store: Send + Sync + 'static {
    /// Acquires the key, or returns what it holds. The first row that applies decides:
    ///
    /// | The key has | Effect | Outcome |
    /// |---|---|---|
    /// | a response | none | `held` |
    /// | this owner among its settled ones | none | `settled` |
    /// | no record | a new record with a lease, attempt 1 | `acquired` |
    /// | this owner | the lease starts again | `acquired`, same attempt |
    /// | a lapsed lease and the same fingerprint, and [`Claim::takes_over`] | new owner, new lease | `acquired`, next attempt |
    /// | any other record | none | `held` |
    async fn claim(&self, claim: &Claim) -> Result<ClaimOutcome, StoreError>;

    /// Sets the lease to [`Claim::lease`] from now, even if it has lapsed, provided that this owner
    /// holds the key and is not settled. A lease of zero lapses at once.
    ///
    /// It never creates a record or touches a completed one: both are [`Ownership::Lost`].
    async fn renew(&self, claim: &Claim) -> Result<Ownership, StoreError>;

    /// Stores the response for [`Claim::ttl`] from now, provided that this owner is not settled and
    /// either holds the key or finds no record, as after a restart of the store.
    ///
    /// Repeating it changes nothing, the expiry included, and is [`Ownership::Held`] again.
    async fn complete(&self, claim: &Claim, response: Bytes) -> Result<Ownership, StoreError>;

    /// Undoes this owner's claim, if it holds the key and has not completed.
    ///
    /// Undoing attempt 1 leaves no record. Undoing a takeover restores the abandoned record, with
    /// its attempt count and owner; it may keep the takeover's later expiry, and the owner before
    /// that one may be forgotten.
    ///
    /// The claim may still be on its way, so the owner is settled even if the key has no record.
    async fn release(&self, claim: &Claim) -> Result<(), StoreError>;

    /// Checks within five seconds that the store takes a write, for a readiness probe.
    ///
    /// It releases a key that no request has, and so leaves no record. A store that is full passes,
    /// since it still replays. One that is read-only, or short of the replicas it waits for, does not.
    ///
    /// ```
    /// use axum::{extract::State, http::StatusCode};
    /// use tower_idempotency::{Store, store::AnyStore};
    ///
    /// async fn ready(State(store): State<AnyStore>) -> StatusCode {
    ///     match store.check_health().await {
    ///         Ok(()) => StatusCode::OK,
    ///         Err(_) => StatusCode::SERVICE_UNAVAILABLE,
    ///     }
    /// }
    /// ```
    async fn check_health(&self) -> Result<(), StoreError> {
        within(health::TIMEOUT, self.release(&health::probe())).await
    }

    /// The store's support for the request transaction, which only `PostgresStore` has.
    ///
    /// A wrapper returns its inner store's. Responses that commit in a transaction then bypass the
    /// wrapper's `complete`, so a wrapper that changes keys or bytes must not forward this.
    fn transactions(&self) -> Option<Transactions> {
        None
    }

    /// Whether the store follows the rules below, which [resumable](crate::IdempotencyLayer::resumable)
    /// routes need. A wrapper forwards this, `record_step` and `suspend`.
    ///
    /// - A record is resumable if the claim that made it [is](Claim::is_resumable). It stays so, and
    ///   keeps its steps, until it expires or is forgotten, also once it is completed.
    /// - A claim takes a record over only if both are resumable or neither is, and a resumable one
    ///   only within [`Claim::ttl`] of its first claim.
    /// - A resumable claim that gets the key is answered with [`ClaimOutcome::resumable`] and every
    ///   step that was recorded before.
    /// - `release` never deletes a record that has steps: for attempt 1 it then acts as `suspend`.
    fn keeps_steps(&self) -> bool {
        false
    }

    /// Adds `step` to a resumable record, provided that this owner holds the key and is not settled.
    /// The lease stays as it is, and may have lapsed.
    ///
    /// If the record has a step of that name already, nothing changes. It is then [`Ownership::Held`]
    /// only if the value is the same: another value is another attempt's, which this one has missed.
    async fn record_step(&self, _claim: &Claim, _step: StepEntry) -> Result<Ownership, StoreError> {
        Err(StoreError::unavailable(
            "the store does not implement `record_step`",
        ))
    }

    /// Settles this owner. If it holds the key, the lease lapses now, the record stays for
    /// [`Claim::ttl`] with its steps and its attempt count, and the answer is `None`.
    ///
    /// Otherwise the answer is the key's record, if it has one.
    async fn suspend(&self, _claim: &Claim) -> Result<Option<Record>, StoreError> {
        Err(StoreError::unavailable(
            "the store does not implement `suspend`",
        ))
    }
}

/// The answer to [`Store::claim`].
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum ClaimOutcome {
    /// The key is this owner's.
    #[non_exhaustive]
    Acquired {
        /// Which run of the handler this is, from 1.
        attempt: u32,
        /// What earlier attempts recorded, if the record is resumable.
        steps: Option<Vec<StepEntry>>,
    },
    /// The key holds this record, which the claim did not change.
    Held(Record),
    /// This owner has completed or released already, so the claim changed nothing.
    Settled,
}

impl ClaimOutcome {
    /// The key is this owner's, for the given attempt.
    #[must_use]
    pub fn acquired(attempt: u32) -> Self {
        let steps = None;
        Self::Acquired { attempt, steps }
    }

    /// The same for a resumable record, which has these steps.
    #[must_use]
    pub fn resumable(attempt: u32, steps: Vec<StepEntry>) -> Self {
        let steps = Some(steps);
        Self::Acquired { attempt, steps }
    }

    /// The key holds `record`.
    #[must_use]
    pub fn held(record: Record) -> Self {
        Self::Held(record)
    }

    /// This owner has completed or released already.
    #[must_use]
    pub fn settled() -> Self {
        Self::Settled
    }
}

impl fmt::Debug for ClaimOutcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Acquired { attempt, steps } => {
                let mut acquired = f.debug_struct("Acquired");
                acquired.field("attempt", attempt);
                if let Some(steps) = steps {
                    acquired.field("steps", steps);
                }
                acquired.finish()
            }
            Self::Held(record) => f.debug_tuple("Held").field(record).finish(),
            Self::Settled => f.write_str("Settled"),
        }
    }
}

/// The answer to [`Store::renew`], [`Store::complete`] and [`Store::record_step`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ownership {
    /// The write took effect, now or when it first arrived.
    Held,
    /// The key, or the step, is not this owner's, so the record is unchanged.
    Lost,
}

macro_rules! forward_store {
    ($pointer:ident) => {
        #[async_trait]
        impl<S: Store + ?Sized> Store for $pointer<S> {
            async fn claim(&self, claim: &Claim) -> Result<ClaimOutcome, StoreError> {
                (**self).claim(claim).await
            }

            async fn renew(&self, claim: &Claim) -> Result<Ownership, StoreError> {
                (**self).renew(claim).await
            }

            async fn complete(
                &self,
                claim: &Claim,
                response: Bytes,
            ) -> Result<Ownership, StoreError> {
                (**self).complete(claim, response).await
            }

            async fn release(&self, claim: &Claim) -> Result<(), StoreError> {
                (**self).release(claim).await
            }

            async fn check_health(&self) -> Result<(), StoreError> {
                (**self).check_health().await
            }

            fn transactions(&self) -> Option<Transactions> {
                (**self).transactions()
            }

            fn keeps_steps(&self) -> bool {
                (**self).keeps_steps()
            }

            async fn record_step(
                &self,
                claim: &Claim,
                step: StepEntry,
            ) -> Result<Ownership, StoreError> {
                (**self).record_step(claim, step).await
            }

            async fn suspend(&self, claim: &Claim) -> Result<Option<Record>, StoreError> {
                (**self).suspend(claim).await
            }
        }
    };
}

forward_store!(Arc);
forward_store!(Box);
