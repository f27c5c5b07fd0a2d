//! Claims a key, waiting while it is busy, and decides what a record means for a request.

use std::{pin::pin, time::Duration};

use futures_util::future::{Either, select};
use tokio::time::{Instant, timeout_at};

use super::{
    attempt::{Answer, Attempt},
    claimant::Claimant,
    envelope,
    metrics::{self, Operation},
    state::Engine,
    work::Work,
    writes::release_in_background,
};
use crate::{
    protocol::ErrorCode,
    store::{
        Claim, ClaimOutcome, Fingerprint, KeyState, Record, ScopedKey, StoreError, StoreErrorKind,
    },
};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(250);

pub(super) enum Claimed {
    Run(Attempt),
    Answer(Answer),
}

pub(super) async fn claim(
    engine: &Engine,
    key: ScopedKey,
    fingerprint: Fingerprint,
    work: &mut impl Work,
) -> Claimed {
    let (settings, activity) = (&engine.settings, &engine.shared.activity);
    // A route that would run without the store must still ask it, since it may be back.
    if activity.has_too_many_writes() && !settings.run_unprotected {
        tracing::warn!("too many writes are waiting for the store to send it another claim");
        return Claimed::Answer(Answer::Refused(ErrorCode::StoreUnavailable));
    }
    let claimant = Claimant::new(engine, key, fingerprint);
    let (mut give_up, mut pause) = (None, FIRST_PAUSE);
    let answer = loop {
        let key = claimant.key.clone();
        let changed = key.changed.notified();
        let sent = claimant.shared.store.claim(&claimant.claim);
        let record = match claimant.call(Operation::Claim, sent).await {
            Ok(ClaimOutcome::Acquired { attempt }) => {
                if attempt > 1 {
                    metrics::abandoned_claim_seen();
                    tracing::warn!(attempt, "took over an abandoned claim");
                }
                return Claimed::Run(Attempt::acquired(engine, claimant, attempt));
            }
            Ok(ClaimOutcome::Held(record)) => record,
            Ok(ClaimOutcome::Settled) => {
                let cause = "the store says that an owner settled before it claimed";
                return Claimed::Answer(unreadable(&StoreError::unreadable(cause)));
            }
            Err(error) => return without_store(engine, claimant, &error, give_up.is_some()),
        };
        let answer = match answer_from(&record, &claimant.claim) {
            // Nothing changes a completed record, so a late copy of the claim can do no harm.
            answer if record.state() == KeyState::Completed => return Claimed::Answer(answer),
            // After an outage a lease can have lapsed while its owner, here, is about to settle.
            Answer::Refused(ErrorCode::OutcomeUnknown) if !key.is_unsettled() => {
                metrics::abandoned_claim_seen();
                tracing::warn!("the key's claim is abandoned; an operator must check its outcome");
                break Answer::Refused(ErrorCode::OutcomeUnknown);
            }
            Answer::Refused(ErrorCode::OutcomeUnknown | ErrorCode::RequestInProgress) => {
                Answer::Refused(ErrorCode::RequestInProgress)
            }
            answer => break answer,
        };

        let now = Instant::now();
        let give_up = *give_up.get_or_insert(now + settings.wait_for);
        if now >= give_up {
            break answer;
        }
        let waited = pin!(timeout_at(give_up.min(now + pause), changed));
        if let Either::Left(_) = select(pin!(work.cancelled()), waited).await {
            break Answer::Cancelled;
        }
        if activity.is_draining() {
            break Answer::Refused(ErrorCode::Overloaded);
        }
        pause = LONGEST_PAUSE.min(pause * 2);
    };
    release_in_background(claimant);
    Claimed::Answer(answer)
}

/// What a request gets when its key holds `record`.
pub(super) fn answer_from(record: &Record, claim: &Claim) -> Answer {
    if record.fingerprint().version() != claim.fingerprint().version() {
        let cause = "its fingerprint is from another version";
        return unreadable(&StoreError::unreadable(cause));
    }
    // Opened first: a damaged record must not be reported as the client's mistake.
    match envelope::open(claim.storage_key(), record) {
        Err(error) => unreadable(&error),
        Ok(_) if record.fingerprint() != claim.fingerprint() => {
            Answer::Refused(ErrorCode::KeyReused)
        }
        Ok(Some(payload)) => Answer::Replay(payload),
        Ok(None) if record.state() == KeyState::Abandoned => {
            Answer::Refused(ErrorCode::OutcomeUnknown)
        }
        Ok(None) => Answer::Refused(ErrorCode::RequestInProgress),
    }
}

/// A request that has waited knows that it is a duplicate, and so never runs unprotected.
fn without_store(
    engine: &Engine,
    claimant: Claimant,
    error: &StoreError,
    has_waited: bool,
) -> Claimed {
    if error.kind() == StoreErrorKind::Unreadable {
        return Claimed::Answer(unreadable(error));
    }
    tracing::warn!(%error, "could not claim the key");
    let (claim, now) = (claimant.claim.clone(), Instant::now());
    let runs = engine.settings.run_unprotected && !has_waited;
    let may_have_landed = error.kind() == StoreErrorKind::Unavailable || has_waited;
    // When the work runs anyway, a claim left abandoned tells the truth, so its release can be spared.
    if may_have_landed && !(runs && engine.shared.activity.has_too_many_writes()) {
        claimant.list_lease(None, now);
        release_in_background(claimant);
    }
    if runs {
        return Claimed::Run(Attempt::unprotected(engine, claim, now));
    }
    Claimed::Answer(Answer::Refused(ErrorCode::StoreUnavailable))
}

fn unreadable(error: &StoreError) -> Answer {
    tracing::error!(%error, "refused a key whose record cannot be read");
    Answer::Refused(ErrorCode::StoreUnavailable)
}
