//! The last look at a lease before a handler, a job or a step starts.
//!
//! A claim's answer can be old by the time that it is heard: the store was slow, the process froze,
//! or nobody polled the future. Another attempt may be running by then.

use std::{sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    backoff::retried, call::Call, keys::KeySlot, loss::note_renewal, state::Engine,
    workers::unparked,
};
use crate::{
    record::{Action, Claim, Outcome, Record},
    store::StoreError,
};

/// Why work must not start.
pub(super) enum Unconfirmed {
    /// The key is no longer the attempt's, and holds this.
    Lost(Option<Arc<Record>>),
    Failed(StoreError),
}

/// Whether work may start now, with no call to the store. So it is while renewals land.
pub(super) fn is_fresh(slot: &KeySlot, claim: &Claim) -> bool {
    is_younger_than(claim.lease() / 2, slot, claim)
}

/// Renews the lease. Start the work with no further wait.
pub(super) async fn confirm(
    engine: &Arc<Engine>,
    slot: &Arc<KeySlot>,
    claim: &Claim,
) -> Result<(), Unconfirmed> {
    loop {
        unparked(renew(Arc::clone(engine), Arc::clone(slot), claim.clone())).await?;
        // This future may have been parked since.
        if is_younger_than(claim.lease(), slot, claim) {
            return Ok(());
        }
    }
}

async fn renew(engine: Arc<Engine>, slot: Arc<KeySlot>, claim: Claim) -> Result<(), Unconfirmed> {
    let (sent, renewal) = (Instant::now(), || {
        engine.shared.apply(&claim, &Action::Renew)
    });
    let outcome = retried(&engine, &claim, Call::Renew, renewal).await;
    let outcome = outcome.map_err(Unconfirmed::Failed)?;
    note_renewal(&slot, &claim, sent, &outcome);
    match outcome {
        Outcome::Refused(found) => Err(Unconfirmed::Lost(found)),
        _ if is_younger_than(claim.lease(), &slot, &claim) => Ok(()),
        _ => Err(Unconfirmed::Failed(StoreError::unavailable(
            "the lease was lost, or its renewal took longer than `lock_timeout`",
        ))),
    }
}

fn is_younger_than(age: Duration, slot: &KeySlot, claim: &Claim) -> bool {
    (slot.state.lock().lease(claim.owner()))
        .is_some_and(|lease| lease.is_running && lease.confirmed.elapsed() < age)
}
