//! One key, one question: the duplicates in this process share the claim that is under way, so
//! their cost to the store does not grow with their number.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, timeout_at};

use super::{
    claimant::Claimant,
    keys::{Found, LastAnswer},
};
use crate::store::KeyState;

/// The least time between a claim that found its key busy, or failed, and the key's next one.
pub(super) const GAP: Duration = Duration::from_millis(40);

pub(super) enum Next<'a> {
    /// Another request has found out, or the owner runs in this process.
    Known(Found),
    Ask(Question<'a>),
}

/// The right to send the key's next claim. The other requests for the key wait until it is dropped.
pub(super) struct Question<'a> {
    claimant: &'a Claimant,
    answer: Option<LastAnswer>,
}

/// Only a claim numbered above `seen` may answer: an earlier one could have been sent before this
/// request arrived, and have found running what has since completed. `seen` moves on with each answer.
pub(super) async fn next<'a>(claimant: &'a Claimant, seen: &mut u64) -> Next<'a> {
    let key = &*claimant.key;
    loop {
        let (changed, not_before) = {
            let mut state = key.state.lock();
            if let Some(record) = state.running_here() {
                *seen = state.questions;
                return Next::Known(Ok(record));
            }
            // A request that would take an abandoned claim over has to ask for itself.
            let last = state.last.as_ref().filter(|last| {
                !(last.found.as_ref()).is_ok_and(|record| {
                    record.state() == KeyState::Abandoned
                        && record.fingerprint() == claimant.claim.fingerprint()
                        && claimant.claim.takes_over()
                        && !state.is_unsettled()
                })
            });
            if let Some(last) = last.filter(|last| last.number > *seen) {
                *seen = last.number;
                return Next::Known(last.found.clone());
            }
            let not_before = last.and_then(|last| last.next_question);
            let not_before = not_before.filter(|time| *time > Instant::now());
            if !state.is_asking && not_before.is_none() {
                state.is_asking = true;
                return Next::Ask(Question::new(claimant));
            }
            (key.changed.notified(), not_before)
        };
        match not_before {
            Some(time) => drop(timeout_at(time, changed).await),
            None => changed.await,
        }
    }
}

impl<'a> Question<'a> {
    /// For the request that has marked the key as being asked about.
    pub(super) fn new(claimant: &'a Claimant) -> Self {
        let answer = None;
        Self { claimant, answer }
    }

    /// Numbers the claim just before it is sent, so that it answers all who came while it queued.
    pub(super) fn number(&self) -> u64 {
        let mut state = self.claimant.key.state.lock();
        state.questions += 1;
        state.questions
    }

    /// Shares what the claim found.
    pub(super) fn answer(mut self, number: u64, found: &Found) {
        let Claimant { key, engine, .. } = self.claimant;
        let is_final = (found.as_ref()).is_ok_and(|record| record.response().is_some());
        self.answer = (!is_final || key.requests() > 1).then(|| LastAnswer {
            number,
            found: found.clone(),
            next_question: (!is_final).then(|| Instant::now() + GAP),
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

impl Drop for Question<'_> {
    fn drop(&mut self) {
        let mut state = self.claimant.key.state.lock();
        (state.is_asking, state.last) = (false, self.answer.take());
        drop(state);
        self.claimant.key.wake_others();
    }
}
