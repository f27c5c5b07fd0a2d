//! The duplicates in this process share the claim that is under way, so their cost to the store does
//! not grow with their number.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, timeout_at};

use super::{
    claimant::Claimant,
    keys::{Found, LastAnswer},
};
use crate::{
    protocol::ErrorCode,
    record::{Claim, Fingerprint, KeyState, Record},
};

/// The least time between a claim that found its key busy, or failed, and the key's next one.
pub(super) const GAP: Duration = Duration::from_millis(40);

pub(super) enum Next<'a> {
    /// Another request has found out, or the owner runs in this process.
    Known(Found),
    Send(SharedClaim<'a>),
}

/// The right to send the key's next claim. The other requests for the key wait until it is dropped.
pub(super) struct SharedClaim<'a> {
    claimant: &'a Claimant,
    answer: Option<LastAnswer>,
}

/// Only a claim numbered above `seen` may answer: an earlier one could have been sent before this
/// request arrived, and have found running what has since completed. `seen` moves on with each answer.
pub(super) async fn next<'a>(claimant: &'a Claimant, seen: &mut u64) -> Next<'a> {
    let slot = &*claimant.slot;
    // Two claims take less than this, unless nobody polls the request that sent one.
    let give_up = Instant::now() + 3 * claimant.engine.settings.store_timeout;
    loop {
        let (changed, not_before) = {
            let mut state = slot.state.lock();
            if let Some(owner) = state.running_here() {
                *seen = state.claims;
                return Next::Known(Ok(Arc::new(owner.first_record())));
            }
            // A request that might take an abandoned claim over has to ask for itself, unless
            // one just like it has been refused.
            let last = state.last.as_ref().filter(|last| {
                !(last.found.as_ref()).is_ok_and(|record| {
                    record.state() == KeyState::Abandoned
                        && record.fingerprint() == claimant.claim.fingerprint()
                        && claimant.claim.takes_over()
                        && last.refused_takeover != Some(kind(&claimant.claim))
                })
            });
            if let Some(last) = last.filter(|last| last.number > *seen) {
                *seen = last.number;
                return Next::Known(last.found.clone());
            }
            let not_before = last.and_then(|last| last.next_claim);
            let not_before = not_before.filter(|time| *time > Instant::now());
            if !state.is_claim_under_way && not_before.is_none() {
                state.is_claim_under_way = true;
                return Next::Send(SharedClaim::new(claimant));
            }
            if Instant::now() >= give_up {
                return Next::Known(Err(ErrorCode::StoreUnavailable));
            }
            (slot.changed.notified(), not_before)
        };
        let _ = timeout_at(not_before.unwrap_or(give_up), changed).await;
    }
}

fn kind(claim: &Claim) -> (Fingerprint, bool) {
    (*claim.fingerprint(), claim.is_resumable())
}

impl<'a> SharedClaim<'a> {
    /// For the request that has set `is_claim_under_way`.
    pub(super) fn new(claimant: &'a Claimant) -> Self {
        let answer = None;
        Self { claimant, answer }
    }

    /// Numbers the claim just before it is sent, so that it answers all who came while it queued.
    pub(super) fn take_number(&self) -> u64 {
        let mut state = self.claimant.slot.state.lock();
        state.claims += 1;
        state.claims
    }

    /// Shares the refusal of a claim that was never sent. It cost the store nothing, so needs no gap.
    pub(super) fn refuse_unsent(mut self, number: u64, code: ErrorCode) {
        self.answer = Some(LastAnswer {
            number,
            found: Err(code),
            refused_takeover: None,
            next_claim: None,
        });
    }

    /// Shares what the claim found.
    pub(super) fn answer(mut self, number: u64, found: Result<&Arc<Record>, ErrorCode>) {
        let Claimant { slot, engine, .. } = self.claimant;
        let is_final = found.is_ok_and(|record| record.has_ended());
        self.answer = (!is_final || slot.users() > 1).then(|| LastAnswer {
            number,
            found: found.cloned(),
            refused_takeover: self
                .claimant
                .claim
                .takes_over()
                .then(|| kind(&self.claimant.claim)),
            next_claim: (!is_final).then(|| Instant::now() + GAP),
        });
        if !is_final {
            // The gap must hold for clients that each leave before the next one comes.
            let (shared, key) = (
                Arc::clone(&engine.shared),
                *self.claimant.claim.storage_key(),
            );
            shared.keys.enter(key);
            tokio::spawn(async move {
                sleep(GAP).await;
                shared.keys.leave(key);
            });
        }
    }
}

impl Drop for SharedClaim<'_> {
    fn drop(&mut self) {
        let mut state = self.claimant.slot.state.lock();
        (state.is_claim_under_way, state.last) = (false, self.answer.take());
        drop(state);
        self.claimant.slot.wake_others();
    }
}
