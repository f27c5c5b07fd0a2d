//! Asks once what a key holds.

use std::{mem, pin::pin, sync::Arc};

use tokio::time::{Instant, timeout};

use super::{
    call::Call,
    claimant::Claimant,
    queue::Turn,
    sharing::{self, Next, SharedClaim},
    steps::Past,
    work::{Waiter, unless_cancelled},
    writes::LastWrite,
};
use crate::{
    protocol::ErrorCode,
    record::{Action, Claim, KeyState, Outcome, Record, RouteNames, read},
    store::{StoreError, StoreErrorKind},
};

/// A claim waits for its turn for one of this many slices of `store_timeout`.
const WAIT_SLICES: u32 = 8;

/// What came of asking once.
pub(super) enum Asked {
    Acquired {
        attempt: u32,
        sent: Instant,
        steps: Option<Box<Past>>,
    },
    Held(Arc<Record>),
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
    /// A claim led to no run although it has landed, or may have.
    pub(super) needs_release: bool,
    /// The request found the key unused, and so has the right to its claim number 1.
    has_first_claim: bool,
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
            needs_release: false,
            has_first_claim: claimant.is_first,
        }
    }
}

/// Finds out what the key holds: from another request here if it can, and else by a claim.
pub(super) async fn ask(
    claimant: &Claimant,
    progress: &mut Progress,
    owes: &mut Option<LastWrite>,
    waiter: &mut impl Waiter,
) -> Asked {
    let is_first = mem::take(&mut progress.has_first_claim);
    let shared = if is_first {
        SharedClaim::new(claimant)
    } else {
        let next = sharing::next(claimant, &mut progress.seen);
        match Box::pin(unless_cancelled(next, waiter)).await {
            Some(Next::Send(shared)) => shared,
            Some(Next::Known(found)) => return found.map_or_else(Asked::Refused, Asked::Held),
            None => return Asked::Cancelled,
        }
    };
    let (turn, number) = match claimant.engine.shared.queue.try_turn(Call::Claim) {
        Some(turn) if is_first => (Ok(turn), 1),
        Some(turn) => (Ok(turn), shared.take_number()),
        None => match Box::pin(unless_cancelled(queue_up(claimant), waiter)).await {
            Some(turn) => (turn, shared.take_number()),
            None => return Asked::Cancelled,
        },
    };
    progress.seen = number;
    // The key's record may have gone, and then neither a claim nor an unprotected run may start it.
    let started = (!is_first).then(|| claimant.slot.state.lock().started_here().cloned());
    let asked = match (turn, started.flatten()) {
        (Ok(turn), Some(owner)) => Box::pin(look(claimant, turn, &owner)).await,
        (Ok(turn), None) => {
            *owes = Some(LastWrite::Release);
            let asked = send(claimant, turn, &mut progress.needs_release).await;
            *owes = None;
            asked
        }
        (Err(code), started) => {
            shared.refuse_unsent(number, code);
            return match (code, started) {
                (ErrorCode::StoreUnavailable, None) => Asked::StoreFailed,
                (code, _) => Asked::Refused(code),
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

/// Reads a key that `owner`, in this process, has started. It counts as running until it has ended
/// or is held.
async fn look(claimant: &Claimant, turn: Turn<'_>, owner: &Claim) -> Asked {
    let (engine, routes) = (&claimant.engine, RouteNames::default());
    let (settings, store) = (&engine.settings, &*engine.shared.store);
    let call = pin!(read(store, owner.storage_key(), &routes));
    let found = (turn.send(settings.store_timeout, settings.lock_timeout, call)).await;
    match found.and_then(|found| Ok(found.record?)) {
        Ok(Some(record)) if record.has_ended() || record.is_held() => Asked::Held(record),
        Ok(Some(record)) => Asked::Held(Arc::new(record.as_running())),
        Ok(None) => Asked::Held(Arc::new(owner.first_record())),
        Err(error) if error.kind() == StoreErrorKind::Unreadable => {
            Asked::Refused(unreadable(&error))
        }
        Err(error) => {
            tracing::warn!(%error, "could not read the key");
            Asked::Refused(ErrorCode::StoreUnavailable)
        }
    }
}

async fn send(claimant: &Claimant, turn: Turn<'_>, needs_release: &mut bool) -> Asked {
    // After an outage a lease can have lapsed while its owner, here, is about to release it.
    let is_cautious = claimant.claim.takes_over() && claimant.slot.state.lock().is_unsettled();
    let cautious = is_cautious.then(|| claimant.claim.without_takeover());
    let (claim, sent) = (cautious.as_ref().unwrap_or(&claimant.claim), Instant::now());
    let error = match claimant.send_as(claim, turn, &Action::Claim).await {
        Ok(Outcome::Acquired(attempt, inherited)) => {
            let open = || Past::open(claim, &inherited).map(Box::new);
            match claim.is_resumable().then(open).transpose() {
                Ok(steps) => {
                    return Asked::Acquired {
                        attempt,
                        sent,
                        steps,
                    };
                }
                Err(error) => {
                    *needs_release = true;
                    error
                }
            }
        }
        Ok(Outcome::Refused(Some(record))) => {
            let is_settling =
                is_cautious && record.state() == KeyState::Abandoned && !record.is_held();
            return Asked::Held(if is_settling {
                Arc::new(record.as_running())
            } else {
                record
            });
        }
        Ok(Outcome::Refused(None) | Outcome::Applied | Outcome::Restored) => {
            StoreError::unreadable("a claim neither got its key nor found a record")
        }
        Err(error) => error,
    };
    match error.kind() {
        StoreErrorKind::Unreadable => return Asked::Refused(unreadable(&error)),
        StoreErrorKind::Unavailable => *needs_release = true,
        StoreErrorKind::Full | StoreErrorKind::Refused => {}
    }
    tracing::warn!(%error, "could not claim the key");
    Asked::StoreFailed
}

/// Logs a record that cannot be read, and gives the code to refuse its key with.
pub(crate) fn unreadable(error: &StoreError) -> ErrorCode {
    tracing::error!(%error, "refused a key whose record cannot be read");
    ErrorCode::StoreUnavailable
}
