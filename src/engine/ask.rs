//! Asks once what a key holds.

use std::pin::pin;

use tokio::time::{Instant, timeout};

use super::{
    claimant::Claimant,
    keys::Found,
    metrics::Call,
    question::{self, Next, Question},
    queue::Turn,
    work::{Work, unless_cancelled},
};
use crate::{
    protocol::ErrorCode,
    store::{ClaimOutcome, OnAbandoned, StoreError, StoreErrorKind},
};

/// A claim waits for its turn for this part of `store_timeout`.
const QUEUE_SHARE: u32 = 8;

/// What came of asking once.
pub(super) enum Asked {
    Acquired {
        attempt: u32,
        sent: Instant,
    },
    Found(Found),
    /// The store is down or full.
    NoStore,
    Cancelled,
}

/// What a request's claims may still do to the key, if they led to no run.
#[derive(PartialEq)]
pub(super) enum Debt {
    None,
    /// Each was refused, but a copy that a driver resent could land once the key is free.
    LateCopy,
    /// One went unanswered.
    MayHaveLanded,
}

/// Finds out what the key holds: from another request here if it can, and else by a claim.
///
/// `seen` is zero for a key's first request, whose question is its own and numbered 1 already.
pub(super) async fn ask(
    claimant: &Claimant,
    seen: &mut u64,
    debt: &mut Debt,
    work: &mut impl Work,
) -> Asked {
    let question = if *seen == 0 {
        Question::new(claimant)
    } else {
        match Box::pin(unless_cancelled(question::next(claimant, seen), work)).await {
            Some(Next::Ask(question)) => question,
            Some(Next::Known(found)) => return Asked::Found(found),
            None => return Asked::Cancelled,
        }
    };
    let (turn, number) = match claimant.engine.shared.queue.try_turn(Call::Claim) {
        Some(turn) if *seen == 0 => (Ok(turn), 1),
        Some(turn) => (Ok(turn), question.number()),
        None => match Box::pin(unless_cancelled(queue_up(claimant), work)).await {
            Some(turn) => (turn, question.number()),
            None => return Asked::Cancelled,
        },
    };
    *seen = number;
    let asked = match turn {
        Ok(turn) => send(claimant, turn, debt).await,
        Err(ErrorCode::StoreUnavailable) => Asked::NoStore,
        Err(code) => Asked::Found(Err(code)),
    };
    match &asked {
        // Listed before the others wake, so that they find the owner here.
        Asked::Acquired { sent, .. } => claimant.hold_lease(*sent),
        Asked::Found(found) => question.answer(*seen, found),
        _ => question.answer(*seen, &Err(ErrorCode::StoreUnavailable)),
    }
    asked
}

/// A claim whose turn does not come is refused unsent, with nothing to undo.
async fn queue_up(claimant: &Claimant) -> Result<Turn<'_>, ErrorCode> {
    let (queue, settings) = (&claimant.engine.shared.queue, &claimant.engine.settings);
    let (answers, mut turn) = (queue.answers(), pin!(queue.turn(Call::Claim)));
    // Before a route runs unprotected, the store must have been silent for a whole timeout.
    let shares = if settings.run_unprotected {
        QUEUE_SHARE
    } else {
        1
    };
    for _ in 0..shares {
        match timeout(settings.store_timeout / QUEUE_SHARE, &mut turn).await {
            Ok(turn) => return Ok(turn),
            Err(_) if queue.answers() > answers => return Err(ErrorCode::Overloaded),
            Err(_) => {}
        }
    }
    tracing::warn!("the store answered nothing while a claim waited for its turn");
    Err(ErrorCode::StoreUnavailable)
}

async fn send(claimant: &Claimant, turn: Turn<'_>, debt: &mut Debt) -> Asked {
    // After an outage a lease can have lapsed while its owner, here, is about to settle.
    let cautious =
        (claimant.claim.takes_over() && claimant.key.state.lock().is_unsettled()).then(|| {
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
        Ok(ClaimOutcome::Acquired { attempt }) => return Asked::Acquired { attempt, sent },
        Ok(ClaimOutcome::Held(record)) => {
            *debt = Debt::LateCopy;
            return Asked::Found(Ok(record));
        }
        Ok(ClaimOutcome::Settled) => StoreError::unreadable("an owner settled before it claimed"),
        Err(error) => error,
    };
    match error.kind() {
        StoreErrorKind::Unreadable => return Asked::Found(Err(unreadable(&error))),
        StoreErrorKind::Unavailable => *debt = Debt::MayHaveLanded,
        StoreErrorKind::Full => {}
    }
    tracing::warn!(%error, "could not claim the key");
    Asked::NoStore
}

pub(super) fn unreadable(error: &StoreError) -> ErrorCode {
    tracing::error!(%error, "refused a key whose record cannot be read");
    ErrorCode::StoreUnavailable
}
