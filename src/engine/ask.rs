//! Asks once what a key holds.

use std::{mem, pin::pin};

use tokio::time::{Instant, timeout};

use super::{
    call::Call,
    claimant::Claimant,
    envelope::Envelopes,
    queue::Turn,
    sharing::{self, Next, SharedClaim},
    steps::{Recorded, open_all},
    work::{Work, unless_cancelled},
    writes::Write,
};
use crate::{
    protocol::ErrorCode,
    store::{
        Claim, ClaimOutcome, KeyState, OnAbandoned, Record, StepEntry, StoreError, StoreErrorKind,
    },
};

/// A claim waits for its turn for one of this many slices of `store_timeout`.
const WAIT_SLICES: u32 = 8;

/// What came of asking once.
pub(super) enum Asked {
    Acquired {
        attempt: u32,
        sent: Instant,
        steps: Option<Recorded>,
    },
    Held(Record),
    /// This request's own claim met a store that is down or full. Only this permits an
    /// unprotected run.
    StoreFailed,
    Refused(ErrorCode),
    Cancelled,
}

/// What a request's asking has come to so far.
pub(super) struct Progress {
    /// Only a claim of the key's with a higher number can answer the request.
    pub(super) seen: u64,
    pub(super) release: ReleaseNeeded,
    /// The request found the key unused, and so has the right to its claim number 1.
    has_first_claim: bool,
}

/// What a request must undo if its claims lead to no run.
#[derive(PartialEq)]
pub(super) enum ReleaseNeeded {
    No,
    /// Each was refused, but a copy that a driver resent could land once the key is free.
    IfIdle,
    /// One went unanswered, and may have landed.
    UntilItLands,
}

impl Progress {
    pub(super) fn new(claimant: &Claimant) -> Self {
        let sent_before_arrival = || claimant.slot.state.lock().claims;
        Self {
            seen: if claimant.is_first {
                0
            } else {
                sent_before_arrival()
            },
            release: ReleaseNeeded::No,
            has_first_claim: claimant.is_first,
        }
    }
}

/// Finds out what the key holds: from another request here if it can, and else by a claim.
pub(super) async fn ask(
    claimant: &Claimant,
    progress: &mut Progress,
    owes: &mut Option<Write>,
    work: &mut impl Work,
) -> Asked {
    let is_first = mem::take(&mut progress.has_first_claim);
    let shared = if is_first {
        SharedClaim::new(claimant)
    } else {
        let next = sharing::next(claimant, &mut progress.seen);
        match Box::pin(unless_cancelled(next, work)).await {
            Some(Next::Send(shared)) => shared,
            Some(Next::Known(found)) => return found.map_or_else(Asked::Refused, Asked::Held),
            None => return Asked::Cancelled,
        }
    };
    let (turn, number) = match claimant.engine.shared.queue.try_turn(Call::Claim) {
        Some(turn) if is_first => (Ok(turn), 1),
        Some(turn) => (Ok(turn), shared.take_number()),
        None => match Box::pin(unless_cancelled(queue_up(claimant), work)).await {
            Some(turn) => (turn, shared.take_number()),
            None => return Asked::Cancelled,
        },
    };
    progress.seen = number;
    let asked = match turn {
        Ok(turn) => {
            *owes = Some(Write::Release);
            let asked = send(claimant, turn, &mut progress.release).await;
            *owes = None;
            asked
        }
        Err(code) => {
            shared.refuse_unsent(number, code);
            return match code {
                ErrorCode::StoreUnavailable => Asked::StoreFailed,
                code => Asked::Refused(code),
            };
        }
    };
    match &asked {
        // Listed before the others wake, so that they find the owner here.
        Asked::Acquired { sent, .. } => claimant.hold_lease(*sent),
        Asked::Held(record) => shared.answer(number, Ok(record)),
        Asked::Refused(code) => shared.answer(number, Err(*code)),
        _ => shared.answer(number, Err(ErrorCode::StoreUnavailable)),
    }
    asked
}

/// A claim whose turn does not come is refused unsent, with nothing to undo.
async fn queue_up(claimant: &Claimant) -> Result<Turn<'_>, ErrorCode> {
    let (queue, settings) = (&claimant.engine.shared.queue, &claimant.engine.settings);
    let (answers, mut turn) = (queue.answers(), pin!(queue.turn(Call::Claim)));
    // Before a route runs unprotected, the store must have been silent for a whole timeout.
    let slices = if settings.runs_unprotected() {
        WAIT_SLICES
    } else {
        1
    };
    for _ in 0..slices {
        match timeout(settings.store_timeout / WAIT_SLICES, &mut turn).await {
            Ok(turn) => return Ok(turn),
            Err(_) if queue.answers() > answers => return Err(ErrorCode::Overloaded),
            Err(_) => {}
        }
    }
    tracing::warn!("the store answered nothing while a claim waited for its turn");
    Err(ErrorCode::StoreUnavailable)
}

async fn send(claimant: &Claimant, turn: Turn<'_>, release: &mut ReleaseNeeded) -> Asked {
    // After an outage a lease can have lapsed while its owner, here, is about to settle.
    let cautious =
        (claimant.claim.takes_over() && claimant.slot.state.lock().is_unsettled()).then(|| {
            claimant
                .claim
                .clone()
                .with_on_abandoned(OnAbandoned::Refuse)
        });
    let (claim, sent) = (cautious.as_ref().unwrap_or(&claimant.claim), Instant::now());
    let error = match claimant
        .send(turn, claimant.engine.shared.store.claim(claim))
        .await
    {
        Ok(ClaimOutcome::Acquired { attempt, steps }) => match open_steps(claim, steps) {
            Ok(steps) => {
                return Asked::Acquired {
                    attempt,
                    sent,
                    steps,
                };
            }
            Err(error) => {
                *release = ReleaseNeeded::UntilItLands;
                error
            }
        },
        Ok(ClaimOutcome::Held(record)) => {
            *release = ReleaseNeeded::IfIdle;
            if cautious.is_some() && record.state() == KeyState::Abandoned {
                let running = Record::running(*record.fingerprint(), record.attempt());
                return Asked::Held(running.with_route_tag(record.route_tag()));
            }
            return Asked::Held(record);
        }
        Ok(ClaimOutcome::Settled) => StoreError::unreadable("an owner settled before it claimed"),
        Err(error) => error,
    };
    match error.kind() {
        StoreErrorKind::Unreadable => return Asked::Refused(unreadable(&error)),
        StoreErrorKind::Unavailable => *release = ReleaseNeeded::UntilItLands,
        StoreErrorKind::Full | StoreErrorKind::Refused => {}
    }
    tracing::warn!(%error, "could not claim the key");
    Asked::StoreFailed
}

/// Work must not start as if it were new because a store or a wrapper left its steps out.
fn open_steps(
    claim: &Claim,
    steps: Option<Vec<StepEntry>>,
) -> Result<Option<Recorded>, StoreError> {
    match (claim.is_resumable(), steps) {
        (false, None) => Ok(None),
        (true, Some(steps)) => open_all(&Envelopes::of_claim(claim), &steps).map(Some),
        _ => Err(StoreError::unreadable(
            "the store must give steps for a resumable claim, and for no other",
        )),
    }
}

/// Logs a record that cannot be read, and gives the code to refuse its key with.
pub(crate) fn unreadable(error: &StoreError) -> ErrorCode {
    tracing::error!(%error, "refused a key whose record cannot be read");
    ErrorCode::StoreUnavailable
}
