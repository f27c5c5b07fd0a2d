//! No work starts on a lease that may have lapsed: no job, no step and no request's handler.

use std::pin::pin;

use futures_util::FutureExt;
use tokio::time::sleep;
use tower_idempotency::{ErrorCode::*, OnAbandoned::Rerun, StepError, job::Job};

use crate::{
    support::{App, Fault, Operation, SECOND, payment, settle_down},
    *,
};

/// Polls a job once, and then not until its claim has landed and gone 40 s without a renewal.
async fn park_until_lapsed(store: &FaultyStore, job: impl Future + Unpin) {
    store.set(Operation::Claim, Fault::SlowReply(SECOND));
    store.set(Operation::Renew, Fault::Fail);
    assert!(job.now_or_never().is_none());
    sleep(40 * SECOND).await;
}

#[tokio::test(start_paused = true)]
async fn a_job_whose_key_was_taken_before_it_started_gets_the_other_result() {
    // Whether or not a renewal has found out by the time that the job is polled.
    for pause in [Duration::ZERO, 7 * SECOND] {
        let (store, starts) = (FaultyStore::default(), Starts::default());
        let jobs = store.jobs().on_abandoned(Rerun);
        let mut job = pin!(starts.deliver(&jobs));
        park_until_lapsed(&store, &mut job).await;
        let rival = store.other_consumer().on_abandoned(Rerun);
        assert_eq!(value(starts.deliver(&rival).await), (1, false));
        store.heal();
        sleep(pause).await;
        assert_eq!((value(job.await), starts.count()), ((1, true), 1));
    }
}

#[tokio::test(start_paused = true)]
async fn a_job_whose_lease_lapsed_renews_it_before_it_starts() {
    let (store, starts) = (FaultyStore::default(), Starts::default());
    let (jobs, rival) = (store.jobs(), store.other_consumer().on_abandoned(Rerun));
    let ask_rival = async |_| Ok(code(starts.deliver(&rival).await));
    let mut job = pin!(jobs.run("k", "pay", ask_rival));
    park_until_lapsed(&store, &mut job).await;
    store.heal();
    assert_eq!(value(job.await), (RequestInProgress, false));
}

#[tokio::test(start_paused = true)]
async fn a_job_that_cannot_renew_does_not_start_and_frees_its_key() {
    for is_dropped in [false, true] {
        let (store, starts) = (FaultyStore::default(), Starts::default());
        let jobs = store.jobs();
        let mut job = Box::pin(starts.deliver(&jobs));
        park_until_lapsed(&store, &mut job).await;
        if is_dropped {
            assert!(job.now_or_never().is_none());
        } else {
            assert_eq!(code(job.await), StoreUnavailable);
        }
        jobs.drain().await;
        let redelivery = starts.deliver(&store.other_consumer()).await;
        assert_eq!(value(redelivery), (1, false));
    }
}

#[tokio::test(start_paused = true)]
async fn a_job_that_was_parked_for_its_whole_run_time_does_not_start() {
    let (store, starts) = (FaultyStore::default(), Starts::default());
    let jobs = store.jobs().max_run_time(3 * SECOND);
    store.set(Operation::Claim, Fault::SlowReply(SECOND));
    let mut job = pin!(starts.deliver(&jobs));
    assert!(job.as_mut().now_or_never().is_none());
    sleep(4 * SECOND).await;
    assert_eq!(code(job.await), Overloaded);
    assert_eq!(value(starts.deliver(&jobs).await), (1, false));
}

#[tokio::test(start_paused = true)]
async fn a_request_whose_claim_is_answered_after_its_lease_does_not_start() {
    let store = FaultyStore::default();
    store.set(Operation::Claim, Fault::SlowReply(4 * SECOND));
    let slow = App::charging(store.layer().lock_timeout(SECOND));
    let first = slow.begin(payment()).await;
    sleep(2 * SECOND).await;
    let rival = App::charging(store.other_process().on_abandoned(Rerun));
    rival.send(payment()).await.assert_fresh("charge 1");
    first.await.unwrap().assert_replay("charge 1");
    assert_eq!(slow.starts(), 0);
}

/// Parks a job in the call that `operation` makes before its step, until a rival has ended the job.
/// Returns how often the parked job started the step.
async fn park_before_a_step(operation: Operation) -> usize {
    let (store, starts) = (FaultyStore::default(), Starts::default());
    let jobs = store.jobs().resumable();
    store.set(Operation::Renew, Fault::Fail);
    let job = async |job: Job| {
        let (steps, work) = (job.steps(), async |_| Ok::<_, StepError>(starts.start()));
        if operation == Operation::Step {
            store.set(operation, Fault::SlowReply(SECOND));
            return steps.once("receipt", work).await?.known();
        }
        sleep(16 * SECOND).await;
        store.set(operation, Fault::SlowReply(SECOND));
        steps.run("charge", work).await
    };
    let mut job = pin!(jobs.run("k", "pay", job));
    assert!(job.as_mut().now_or_never().is_none());
    if operation == Operation::Renew {
        sleep(16 * SECOND).await;
        assert!(job.as_mut().now_or_never().is_none());
    }
    settle_down().await;
    store.set(Operation::Renew, Fault::Fail);
    sleep(40 * SECOND).await;
    let rival = store.other_consumer().resumable();
    assert_eq!(value(rival.run("k", "pay", async |_| Ok(7)).await).0, 7);
    store.heal();
    assert_eq!(job.await.unwrap().into_value(), 7);
    starts.count()
}

#[tokio::test(start_paused = true)]
async fn a_step_looks_at_its_lease_after_its_last_wait() {
    assert_eq!(park_before_a_step(Operation::Renew).await, 0);
    assert_eq!(park_before_a_step(Operation::Step).await, 0);
}
