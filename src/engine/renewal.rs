//! Renews the leases that this process holds.
//!
//! A request only lists its lease. A shared task renews whatever is listed when it wakes, so a fast
//! request costs no task, and renewal goes on whether or not anybody polls the request.

use std::{mem, sync::Arc};

use tokio::time::{Instant, sleep, timeout};

use super::{
    call::Call,
    keys::{KeySlot, Schedule},
    state::Shared,
};
use crate::record::{Action, Claim};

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
            let Some(shared) = shared.upgrade() else {
                return;
            };
            if !renew_due(&shared, schedule) {
                // A lease that is listed meanwhile is either seen here, or starts a new task.
                let mut renewers = shared.renewers.lock();
                if !renew_due(&shared, schedule) {
                    return renewers.retain(|other| *other != schedule);
                }
            }
        }
    });
}

/// Returns whether any lease is held, due or not.
fn renew_due(shared: &Arc<Shared>, schedule: Schedule) -> bool {
    let (now, mut any, mut due) = (Instant::now(), false, Vec::new());
    for slot in shared.keys.all() {
        for lease in &mut slot.state.lock().leases {
            let is_held = lease.renewal == Some(schedule) && now < lease.until;
            any |= is_held;
            // Most work ends before its lease needs a renewal. And each changes the row's version,
            // so a write that is slower than the pause between two would never land.
            let rest = if lease.claim.is_crowded_out() {
                schedule.lease / 2
            } else {
                schedule.lease / RENEWALS_PER_LEASE / 2
            };
            let is_due = now >= lease.confirmed + rest;
            if is_held && is_due && !mem::replace(&mut lease.is_renewal_queued, true) {
                let call = if lease.did_renewal_fail {
                    Call::RenewAgain
                } else {
                    Call::Renew
                };
                due.push((lease.confirmed, slot.clone(), lease.claim.clone(), call));
            }
        }
    }
    // The lease that would lapse first goes first.
    due.sort_by_key(|(confirmed, _, claim, _)| (*confirmed, *claim.storage_key()));
    for (_, slot, claim, call) in due {
        // A task each, so that a slow renewal delays neither the others nor the next round.
        tokio::spawn(renew(shared.clone(), slot, claim, call, schedule));
    }
    any
}

/// If the key is lost the work runs on, and its completion is refused.
async fn renew(
    shared: Arc<Shared>,
    slot: Arc<KeySlot>,
    claim: Claim,
    call: Call,
    schedule: Schedule,
) {
    // It may be queued behind calls that hang, and would rather be one call too many than too late.
    let turn = timeout(schedule.lease / 3, shared.queue.turn(call)).await;
    let turn = turn.unwrap_or_else(|_| shared.queue.force_turn(call));
    match slot.state.lock().lease(claim.owner()) {
        Some(lease) if lease.renewal.is_some() => lease.is_renewal_queued = false,
        _ => return,
    }
    let (sent, renewal) = (Instant::now(), shared.apply(&claim, &Action::Renew));
    let renewed = turn
        .send(schedule.store_timeout, schedule.lease, renewal)
        .await;
    if let Err(error) = &renewed {
        tracing::warn!(key = claim.key().key(), %error, "could not renew a lease");
    }
    if let Some(lease) = slot.state.lock().lease(claim.owner()) {
        lease.did_renewal_fail = renewed.is_err();
        match renewed {
            Ok(outcome) if outcome.is_applied() => lease.confirmed = lease.confirmed.max(sent),
            Ok(_) => lease.is_running = false,
            Err(_) => {}
        }
    }
}
