//! Ends an attempt's transaction.
//!
//! Nothing here is retried in the background: a completion sent outside the transaction could make
//! a success replay although its writes were rolled back.

use bytes::Bytes;
use tokio::time::Instant;
use tracing::Instrument;

use super::{
    attempt::{Answer, Attempt, Ran},
    call::{Call, store_call},
    claim::answer_from,
    claimant::Claimant,
};
use crate::{
    protocol::ErrorCode,
    record::{
        Action, Outcome, StepEntry,
        envelope::{self, RESPONSE},
    },
    store::transaction::{Commit, Rollback, Staged},
};

/// Ends an attempt whose work was dropped because it was stuck. Its writes have rolled back.
pub(super) async fn abandon_stuck(attempt: &mut Attempt) -> Answer {
    tracing::error!("dropped a handler that held the connection of a transaction that had ended");
    let answer = (attempt.claimant.as_ref())
        .map_or(Answer::Refused(ErrorCode::StoreUnavailable), after_rollback);
    attempt.abandon().await;
    answer
}

pub(super) async fn roll_back(attempt: &Attempt) -> Rollback {
    match &attempt.transaction {
        Some(transaction) => transaction.roll_back().await,
        None => Rollback::Whole,
    }
}

/// Commits the work's writes and its record, or neither. The error names a fault of the work's own,
/// after which the attempt has yet to be rolled back and settled.
pub(super) async fn commit(
    attempt: &mut Attempt,
    payload: Vec<u8>,
) -> Result<Answer, &'static str> {
    let transaction = (attempt.transaction.as_deref()).ok_or("the route has no transactions")?;
    let (claimant, options) = (attempt.claimant.as_ref(), transaction.options());
    let response = claimant.map(|it| envelope::wrap(&it.claim, payload));
    let entry = claimant.zip(response.clone()).map(|(claimant, response)| {
        let entry = StepEntry::new(Bytes::from_static(RESPONSE), response);
        claimant.claim.fenced(&entry, options.max_silence)
    });
    let deadline = || Instant::now() + options.timeout;

    // These calls skip the queue: the transaction has a connection of its own.
    let commit = match store_call(Call::Complete, deadline, transaction.stage(entry.as_ref())).await
    {
        Ok(Staged::Ready) => store_call(Call::Complete, deadline, transaction.commit()).await,
        Ok(Staged::Spoiled(cause)) => return Err(cause),
        not_staged => {
            if transaction.roll_back().await == Rollback::EndedByWork {
                return Err("its response could not be stored in it");
            }
            Ok(Commit::Refused(not_staged.err()))
        }
    };
    match &commit {
        Ok(Commit::Done) => {
            let answer = attempt.ran(Ran::Completed);
            if let Some((claimant, response)) = attempt.claimant.take().zip(response) {
                fold_in_background(claimant, response);
            }
            return Ok(answer);
        }
        Ok(Commit::Refused(None)) => {}
        Ok(Commit::Refused(Some(error))) => {
            tracing::warn!(%error, "the request's transaction did not commit");
        }
        Err(error) => tracing::warn!(%error, "the reply to a commit was lost"),
    }
    let answer = match claimant.zip(response) {
        Some((claimant, response)) => {
            let answer = find_out(claimant, attempt.number, &response).await;
            answer.unwrap_or_else(|| match commit {
                Ok(_) => after_rollback(claimant),
                Err(_) => Answer::Refused(ErrorCode::StoreUnavailable),
            })
        }
        // With no record, nothing can tell what became of a commit whose reply was lost.
        None if commit.is_err() => Answer::Refused(ErrorCode::OutcomeUnknown),
        None => Answer::Refused(ErrorCode::StoreUnavailable),
    };
    attempt.claimant = None;
    Ok(answer)
}

/// Moves a response that has committed as an entry into the row's head. It replays either way, and
/// this only saves each replay a read, so it is tried once and no drain waits for it.
fn fold_in_background(claimant: Claimant, response: Bytes) {
    claimant.drop_lease();
    let fold = async move {
        if let Err(error) = (claimant.try_once(Call::Complete, &Action::Fold(response))).await {
            tracing::debug!(%error, "could not move a committed response into its row's head");
        }
    };
    tokio::spawn(fold.in_current_span());
}

/// Learns what the key holds after a commit that did not plainly succeed. Ending the lease waits
/// for a commit that is under way, and then either finds its response or shuts it out.
async fn find_out(claimant: &Claimant, attempt: u32, staged: &Bytes) -> Option<Answer> {
    let failed = |error: &_| tracing::warn!(%error, "could not learn what the key holds");
    let Outcome::Refused(Some(record)) = claimant.end_lease().await.inspect_err(failed).ok()?
    else {
        return Some(after_rollback(claimant));
    };
    if record.attempt() == attempt && record.response() == Some(staged) {
        return Some(Answer::Ran(Ran::Completed));
    }
    tracing::warn!("another attempt took the key; this one's writes are rolled back");
    Some(match answer_from(&record, &claimant.claim) {
        Answer::Refused(ErrorCode::OutcomeUnknown) => after_rollback(claimant),
        answer => answer,
    })
}

/// The claim is abandoned. A 503 invites a retry, which is of use only if that would run.
fn after_rollback(claimant: &Claimant) -> Answer {
    Answer::Refused(if claimant.claim.takes_over() {
        ErrorCode::StoreUnavailable
    } else {
        ErrorCode::OutcomeUnknown
    })
}
