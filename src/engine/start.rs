//! Decides whether an attempt that got its key a while ago may still start.

use tokio::time::Instant;

use super::{
    attempt::{Answer, Attempt},
    claim::answer_from,
    confirm::{Unconfirmed, confirm, is_fresh},
    writes::{Guarded, LastWrite, settle},
};
use crate::{protocol::ErrorCode, record::KeyState};

/// Whether the work may start with no call to the store.
pub(super) fn may_start(attempt: &Attempt) -> bool {
    (attempt.claimant.as_ref()).is_none_or(|it| is_fresh(&it.slot, &it.claim) && has_time(attempt))
}

/// `None` if the work may start after all. Otherwise the key is released, since nothing has run.
pub(super) async fn refusal_to_start(attempt: &mut Attempt) -> Option<Answer> {
    let mut guarded = Guarded::new(attempt.claimant.take()?, Some(LastWrite::Release));
    let (claimant, _) = guarded.parts();
    let answer = match confirm(&claimant.engine, &claimant.slot, &claimant.claim).await {
        Ok(()) if has_time(attempt) => {
            attempt.claimant = Some(guarded.into_inner());
            return None;
        }
        Ok(()) => {
            tracing::warn!("did not start work that had waited for all of its `max_run_time`");
            Answer::Refused(ErrorCode::Overloaded)
        }
        Err(Unconfirmed::Lost(Some(record))) if record.state() != KeyState::Abandoned => {
            answer_from(&record, &claimant.claim)
        }
        Err(Unconfirmed::Lost(_)) => Answer::Refused(ErrorCode::StoreUnavailable),
        Err(Unconfirmed::Failed(error)) => {
            tracing::warn!(%error, "did not start work whose lease may have lapsed");
            Answer::Refused(ErrorCode::StoreUnavailable)
        }
    };
    settle(guarded.into_inner(), LastWrite::Release).await;
    Some(answer)
}

/// Work that started with none would be dropped at its first wait, half done.
fn has_time(attempt: &Attempt) -> bool {
    (attempt.deadline).is_none_or(|deadline| Instant::now() < deadline)
}
