//! Ends an attempt that has steps. Its key is never left to an operator while a retry could resume.

use super::{
    attempt::{Answer, Attempt, Ran},
    claim::answer_from,
    steps::{Journal, Stop},
    work::{Settlement, Work},
    writes::{LastWrite, Lost, settle},
};
use crate::{
    protocol::ErrorCode,
    record::{
        KeyState,
        envelope::{self, FAILED},
    },
};

const RETRY: Answer = Answer::Refused(ErrorCode::StoreUnavailable);

pub(super) async fn settle_resumable(
    attempt: &mut Attempt,
    journal: &Journal,
    settlement: Settlement,
    work: &mut impl Work,
) -> Answer {
    let Some(claimant) = attempt.claimant.take() else {
        return RETRY;
    };
    let claim = claimant.claim.clone();
    let complete = |payload| LastWrite::Complete(envelope::wrap(&claim, payload));
    let (write, answer) = match (journal.stop(Stop::Ended), settlement) {
        (Stop::FailedForGood, _) => (
            complete(vec![FAILED]),
            Answer::Refused(ErrorCode::HandlerFailed),
        ),
        (Stop::Interrupted, _) | (_, Settlement::Unknown) => (LastWrite::Suspend, RETRY),
        (_, Settlement::Store(payload)) => (complete(payload), Answer::Ran(Ran::Completed)),
        (_, Settlement::Release) if attempt.number == 1 && !journal.has_steps() => {
            (LastWrite::Release, Answer::Ran(Ran::Released))
        }
        (_, Settlement::Release | Settlement::Suspend) => {
            (LastWrite::Suspend, Answer::Ran(Ran::Suspended))
        }
    };
    let is_final = matches!(write, LastWrite::Complete(_));
    let is_release = matches!(write, LastWrite::Release);
    let answer = match settle(claimant, write).await.filter(|_| !is_release) {
        Some(Lost(Some(record))) if record.state() != KeyState::Abandoned => {
            answer_from(&record, &claim)
        }
        Some(Lost(_)) if is_final => RETRY,
        _ => answer,
    };
    if !matches!(answer, Answer::Ran(_)) {
        work.overruled();
    }
    answer
}
