use std::{panic::AssertUnwindSafe, pin::pin, sync::Arc};

use futures_util::FutureExt;

use super::{
    attempt::{Answer, Attempt},
    claim::{Claimed, claim},
    envelope::FAILED,
    state::Engine,
    transaction::{commit, give_up, roll_back, unless_stuck},
    work::{Ending, Failure, Work},
};
use crate::{
    protocol::ErrorCode,
    store::{Fingerprint, ScopedKey, transaction::Rollback},
};

/// The whole life of a key. Work without one runs only for its transaction, and leaves no record.
///
/// Dropping this future after the claim was sent leaves the claim abandoned.
pub(crate) async fn run(
    engine: &Arc<Engine>,
    key: Option<(ScopedKey, Fingerprint)>,
    work: &mut impl Work,
) -> Answer {
    // Admit, and claim. With a key, the work starts only if the store gave it to this request, or
    // is down on a route that then runs unprotected.
    let (_admission, mut attempt) = match key {
        None => (None, Attempt::without_key(engine)),
        Some((key, fingerprint)) => {
            let Some(admission) = engine.admit() else {
                return Answer::Refused(ErrorCode::Overloaded);
            };
            match claim(engine, key, fingerprint, work).await {
                Claimed::Run(attempt) => (Some(admission), attempt),
                Claimed::Answer(answer) => return answer,
            }
        }
    };

    // Run. The attempt's lease is renewed from here until it is settled.
    let ended = {
        let running = pin!(AssertUnwindSafe(work.run(&attempt)).catch_unwind());
        attempt.in_time(pin!(unless_stuck(&attempt, running))).await
    };
    let mut ending = match ended {
        Some(Some(Ok(ending))) => ending,
        Some(Some(Err(panic))) => work.failed(Failure::Panic(panic)),
        Some(None) => return give_up(&mut attempt).await,
        None => {
            tracing::error!("dropped a handler that ran past `max_run_time`");
            Ending::Unknown
        }
    };

    // End the transaction, if the route has them, before anything can free the key.
    if let Ending::Commit(payload) = ending {
        ending = match commit(&attempt, payload).await {
            Ok(answer) => return answer,
            Err(cause) => work.failed(Failure::CannotCommit(cause)),
        };
    }
    if roll_back(&attempt).await == Rollback::EndedByWork {
        // Its writes may have committed, so no rule of the route's may let a retry repeat them.
        work.failed(Failure::CannotCommit("the handler ended it itself"));
        ending = Ending::Store(vec![FAILED]);
    }

    // Settle. A release lets the work start again, and so does an unknown outcome under `Rerun`.
    match ending {
        Ending::Store(payload) | Ending::Commit(payload) => attempt.complete(payload).await,
        Ending::Release => attempt.release().await,
        Ending::Unknown => attempt.abandon().await,
    }
}
