use std::sync::Arc;

use super::{
    attempt::{Answer, Attempt},
    claim::{Claimed, claim},
    claimant::Identity,
    envelope::FAILED,
    resumable::settle_steps,
    state::Engine,
    transaction::{abandon_stuck, commit, roll_back},
    work::{Ended, Ending, Failure, Settlement, Work, watch},
};
use crate::{protocol::ErrorCode, store::transaction::Rollback};

/// The whole life of a key. Work without one runs only for its transaction, and leaves no record.
///
/// Dropping this future while the work runs leaves the claim abandoned. Before that the claim is
/// released, and afterwards it is settled in the background.
pub(crate) async fn run(
    engine: &Arc<Engine>,
    identity: Option<Identity>,
    work: &mut impl Work,
) -> Answer {
    // Admit, and claim. With a key, the work starts only if the store gave it to this request, or
    // failed on a route that then runs unprotected.
    let (_admission, mut attempt) = match identity {
        None => (None, Attempt::without_key(engine)),
        Some(identity) => {
            let Some(admission) = engine.admit() else {
                return Answer::Refused(ErrorCode::Overloaded);
            };
            match claim(engine, identity, work).await {
                Claimed::Run(attempt) => (Some(admission), attempt),
                Claimed::Answer(answer) => return answer,
            }
        }
    };

    // Run. The attempt's lease is renewed from here until it is settled.
    let mut settlement = match watch(work, &attempt).await {
        Ended::Returned(Ending::Settle(settlement)) => settlement,
        Ended::Returned(Ending::Commit(payload)) => match commit(&attempt, payload).await {
            Ok(answer) => return answer,
            Err(cause) => work.failed(Failure::CannotCommit(cause)),
        },
        Ended::Panicked(payload) => work.failed(Failure::Panic(payload)),
        Ended::OutOfTime => Settlement::Unknown,
        Ended::StuckOnTransaction => return abandon_stuck(&mut attempt).await,
    };

    // Roll back a transaction that did not commit, before anything can free the key.
    if roll_back(&attempt).await == Rollback::EndedByWork {
        // Its writes may have committed, so no rule of the route's may let a retry repeat them.
        let _overruled = work.failed(Failure::CannotCommit("the handler ended it itself"));
        settlement = Settlement::Store(vec![FAILED]);
    }

    // Settle. A release lets the work start again, and so does an unknown outcome under `Rerun`.
    // Work with steps is suspended in both cases, and starts again after its recorded steps.
    if let Some(journal) = attempt.journal.clone() {
        return Box::pin(settle_steps(&mut attempt, &journal, settlement, work)).await;
    }
    match settlement {
        Settlement::Store(payload) => attempt.complete(payload).await,
        Settlement::Release => attempt.release().await,
        Settlement::Suspend | Settlement::Unknown => attempt.abandon().await,
    }
}
