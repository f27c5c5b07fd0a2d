//! Renews the leases that this process holds.
//!
//! A request only lists its lease. A shared renewer renews whatever is listed when it wakes, so a fast
//! request costs no task, and renewal goes on whether or not anybody polls the request.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, timeout};

use super::{
    call::Call,
    keys::{KeySlot, Schedule},
    loss::note_renewal,
    state::Shared,
    workers::repeat,
};
use crate::record::{Action, Claim};

/// Three renewals in a row can fail without the lease lapsing.
const RENEWALS_PER_LEASE: u32 = 5;

/// Call it after listing a lease, so that a renewer that is about to end either sees it or is replaced.
pub(super) fn ensure_renewer(shared: &Arc<Shared>, schedule: Schedule) {
    let mut renewers = shared.renewers.lock();
    if renewers.contains(&schedule) {
        return;
    }
    renewers.push(schedule);
    let shared = Arc::downgrade(shared);
    let tick = move || {
        shared.upgrade().is_some_and(|shared| {
            renew_due(&shared, schedule) || {
                // A lease that is listed meanwhile is either seen here, or starts a new renewer.
                let mut renewers = shared.renewers.lock();
                let is_needed = renew_due(&shared, schedule);
                renewers.retain(|other| is_needed || *other != schedule);
                is_needed
            }
        })
    };
    // A stall must not make a store call time out either.
    let longest_stall = (schedule.store_timeout / 10).max(Duration::from_millis(10));
    repeat(schedule.lease / RENEWALS_PER_LEASE, longest_stall, tick);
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
            // A renewal may be queued behind calls that hang, and would rather be one call too many
            // than too late. One that has not gone even then is stuck on a blocked worker.
            let patience = match lease.renewal_queued {
                None => schedule.lease / 3,
                Some(since) if now > since + schedule.lease / 3 => Duration::ZERO,
                Some(_) => continue,
            };
            if is_held && is_due {
                lease.renewal_queued = Some(now);
                let call = if lease.did_renewal_fail {
                    Call::RenewAgain
                } else {
                    Call::Renew
                };
                let claim = lease.claim.clone();
                due.push((lease.confirmed, slot.clone(), claim, call, patience));
            }
        }
    }
    // The lease that would lapse first goes first.
    due.sort_by_key(|(confirmed, _, claim, ..)| (*confirmed, *claim.storage_key()));
    for (_, slot, claim, call, patience) in due {
        // A task each, so that a slow renewal delays neither the others nor the next round.
        tokio::spawn(renew(shared.clone(), slot, claim, call, patience, schedule));
    }
    any
}

/// If the key is lost the work runs on, and its completion is refused.
async fn renew(
    shared: Arc<Shared>,
    slot: Arc<KeySlot>,
    claim: Claim,
    call: Call,
    patience: Duration,
    schedule: Schedule,
) {
    let turn = timeout(patience, shared.queue.turn(call)).await;
    let turn = turn.unwrap_or_else(|_| shared.queue.force_turn(call));
    match slot.state.lock().lease(claim.owner()) {
        Some(lease) if lease.renewal.is_some() => lease.renewal_queued = None,
        _ => return,
    }
    let (sent, renewal) = (Instant::now(), shared.apply(&claim, &Action::Renew));
    let renewed = turn
        .send(schedule.store_timeout, schedule.lease, renewal)
        .await;
    match &renewed {
        Ok(outcome) => note_renewal(&slot, &claim, sent, outcome),
        Err(error) => tracing::warn!(key = claim.key().key(), %error, "could not renew a lease"),
    }
    if let Some(lease) = slot.state.lock().lease(claim.owner()) {
        lease.did_renewal_fail = renewed.is_err();
    }
}
