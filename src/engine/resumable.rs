//! Ends an attempt that has steps. Its key is never left to an operator while a retry could resume.

use super::{
    attempt::{Answer, Attempt, Ran},
    claim::answer_from,
    steps::{Fate, Journal},
    work::{Settlement, Work},
    writes::{LastWrite, Lost, settle},
};
use crate::{
    protocol::ErrorCode,
    record::{KeyState, envelope},
};

const RETRY: Answer = Answer::Refused(ErrorCode::StoreUnavailable);

pub(super) async fn settle_resumable(
    attempt: &mut Attempt,
    journal: &Journal,
    settlement: Settlement,
    work: &mut impl Work,
) -> Answer {
    let claim = &journal.claim;
    let complete = |payload| LastWrite::Complete(envelope::wrap(claim, payload));
    let suspend = async || LastWrite::Suspend(journal.unwritten().await);
    let (write, answer) = match (journal.verdict(&settlement), settlement) {
        (Some(error), _) => {
            let write = match error.fate() {
                Fate::Fails => LastWrite::Fail(journal.unwritten().await),
                Fate::IsHeld => LastWrite::Hold(journal.unwritten().await),
                Fate::IsSuspended | Fate::FollowsTheHandler => suspend().await,
            };
            (write, Answer::StepFailed(error))
        }
        (None, Settlement::Unknown) => (suspend().await, RETRY),
        (None, Settlement::Store(payload)) => (complete(payload), Answer::Ran(Ran::Completed)),
        (None, Settlement::Release) if attempt.number == 1 && !journal.has_steps() => {
            (LastWrite::Release, Answer::Ran(Ran::Released))
        }
        (None, Settlement::Release | Settlement::Suspend) => {
            (suspend().await, Answer::Ran(Ran::Suspended))
        }
    };
    let Some(claimant) = attempt.claimant.take() else {
        return RETRY;
    };
    let is_for_a_resumer = matches!(write, LastWrite::Suspend(_))
        && journal.has_recorded_steps()
        && claim.keeps_request();
    let is_final = matches!(write, LastWrite::Complete(_));
    let is_release = matches!(write, LastWrite::Release);
    let lost = settle(claimant, write).await.filter(|_| !is_release);
    attempt.is_pending = is_for_a_resumer && lost.is_none();
    let answer = match lost {
        Some(Lost(Some(record))) if record.state() != KeyState::Abandoned => {
            answer_from(&record, claim)
        }
        Some(Lost(_)) if is_final => RETRY,
        _ => answer,
    };
    if !matches!(answer, Answer::Ran(_)) {
        work.overruled();
    }
    answer
}
