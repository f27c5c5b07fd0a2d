//! Renews the leases that this process holds.
//!
//! A request only lists its lease. A shared task renews whatever is listed when it wakes, so a fast
//! request costs no task, and renewal goes on whether or not anybody polls the request.

use std::{mem, sync::Arc};

use tokio::time::{Instant, sleep};

use super::{
    keys::{Key, Schedule},
    metrics::Call,
    state::Shared,
};
use crate::store::{Claim, Ownership};

/// Three renewals in a row can fail without the lease lapsing.
const RENEWALS_PER_LEASE: u32 = 5;

/// Call it after listing a lease, so that a task that is about to end either sees it or is replaced.
pub(super) fn ensure_renewer(shared: &Arc<Shared>, schedule: Schedule) {
    let mut renewers = shared.renewers.lock();
    if renewers.contains(&schedule) {
        return;
    }
    renewers.push(schedule);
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
        for lease in &mut key.state.lock().leases {
            let is_held = lease.renewal == Some(schedule) && now < lease.until;
            any |= is_held;
            // Most work ends before its lease needs a renewal.
            let is_due = now >= lease.confirmed + schedule.lease / RENEWALS_PER_LEASE / 2;
            if is_held && is_due && !mem::replace(&mut lease.is_renewal_queued, true) {
                // A task each, so that a slow renewal delays neither the others nor the next round.
                tokio::spawn(renew(
                    shared.clone(),
                    key.clone(),
                    lease.claim.clone(),
                    schedule,
                ));
            }
        }
    }
    if !any {
        renewers.retain(|other| *other != schedule);
    }
    any
}

/// If the key is lost the work runs on, and its completion is refused.
async fn renew(shared: Arc<Shared>, key: Arc<Key>, claim: Claim, schedule: Schedule) {
    let turn = shared.queue.turn(Call::Renew).await;
    match key.state.lock().lease(claim.owner()) {
        Some(lease) if lease.renewal.is_some() => lease.is_renewal_queued = false,
        _ => return,
    }
    let (sent, renewal) = (Instant::now(), shared.store.renew(&claim));
    let renewed = turn
        .send(schedule.store_timeout, schedule.lease, renewal)
        .await;
    match (renewed, key.state.lock().lease(claim.owner())) {
        (Ok(Ownership::Held), Some(lease)) => lease.confirmed = lease.confirmed.max(sent),
        (Ok(_), Some(lease)) => lease.is_running = false,
        (Ok(_), None) => {}
        (Err(error), _) => {
            tracing::warn!(key = claim.key().key(), %error, "could not renew a lease")
        }
    }
}
