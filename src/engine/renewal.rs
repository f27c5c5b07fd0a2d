//! Renews the leases that this process holds.
//!
//! A request only lists its lease. A shared task renews whatever is listed when it wakes, so a fast
//! request costs no task, and renewal goes on whether or not anybody polls the request.

use std::sync::Arc;

use tokio::time::{Instant, sleep};

use super::{
    keys::Schedule,
    metrics::{Operation, store_call},
    state::Shared,
};
use crate::store::Claim;

/// Three renewals in a row can fail without the lease lapsing.
const RENEWALS_PER_LEASE: u32 = 5;

/// Call it after listing a lease, so that a task that is about to end either sees it or is replaced.
pub(super) fn ensure_renewer(shared: &Arc<Shared>, schedule: Schedule) {
    if !shared.renewers.lock().insert(schedule) {
        return;
    }
    let shared = Arc::downgrade(shared);
    tokio::spawn(async move {
        loop {
            sleep(schedule.lease / RENEWALS_PER_LEASE).await;
            if !(shared.upgrade()).is_some_and(|shared| renew_all(&shared, schedule)) {
                return;
            }
        }
    });
}

/// Returns whether there were any leases.
fn renew_all(shared: &Arc<Shared>, schedule: Schedule) -> bool {
    let mut renewers = shared.renewers.lock();
    let (now, mut any) = (Instant::now(), false);
    for key in shared.keys.all() {
        for lease in key.leases.lock().iter() {
            if lease.renewal == Some(schedule) && now < lease.until {
                any = true;
                // A task each, so that a slow renewal delays neither the others nor the next round.
                tokio::spawn(renew(Arc::clone(shared), lease.claim.clone(), schedule));
            }
        }
    }
    if !any {
        renewers.remove(&schedule);
    }
    any
}

/// A lost lease needs no action here: the work runs on, and its completion is refused.
async fn renew(shared: Arc<Shared>, claim: Claim, schedule: Schedule) {
    let renewal = shared.store.renew(&claim);
    if let Err(error) = store_call(Operation::Renew, schedule.store_timeout, renewal).await {
        tracing::warn!(key = claim.key().key(), %error, "could not renew a lease");
    }
}
