use tokio::time::{sleep, timeout};
use tower_idempotency::{ErrorCode::*, OnAbandoned, job::Job};

use crate::{
    support::{Fault, Operation, SECOND},
    *,
};

#[tokio::test(start_paused = true)]
async fn dropping_a_running_job_abandons_its_claim() {
    let (jobs, starts) = (jobs(), Starts::default());
    starts.begin(&jobs, 9 * SECOND).await.abort();
    sleep(29 * SECOND).await;
    assert_eq!(code(starts.deliver(&jobs).await), RequestInProgress);
    sleep(2 * SECOND).await;
    assert_eq!(code(starts.deliver(&jobs).await), OutcomeUnknown);

    let rerunning = jobs.on_abandoned(OnAbandoned::Rerun);
    let rerun = rerunning.run("k", "pay", async |job: Job| Ok(job.attempt()));
    assert_eq!((value(rerun.await), starts.count()), ((2, false), 1));
}

#[tokio::test(start_paused = true)]
async fn dropping_a_job_whose_claim_is_with_the_store_frees_its_key() {
    for fault in [Fault::SlowReply(SECOND), Fault::Delay(SECOND)] {
        let (store, starts) = (FaultyStore::default(), Starts::default());
        store.set(Operation::Claim, fault);
        starts.begin(&store.jobs(), SECOND).await.abort();
        sleep(2 * SECOND).await;
        assert_eq!(
            value(starts.deliver(&store.other_consumer()).await),
            (1, false)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn dropping_a_job_that_has_ended_still_stores_its_result() {
    let (store, starts) = (FaultyStore::default(), Starts::default());
    store.set(Operation::Complete, Fault::Queue(SECOND));
    let jobs = store.jobs();
    assert!(timeout(SECOND / 2, starts.deliver(&jobs)).await.is_err());
    jobs.drain().await;
    assert_eq!(
        value(starts.deliver(&store.other_consumer()).await),
        (1, true)
    );
}

#[tokio::test(start_paused = true)]
async fn a_job_past_max_run_time_is_dropped_and_its_outcome_is_unknown() {
    let (jobs, starts) = (jobs().max_run_time(SECOND), Starts::default());
    let first = starts.begin(&jobs, 2 * SECOND).await;
    assert_eq!(code(first.await.unwrap()), OutcomeUnknown);
    assert_eq!(
        (code(starts.deliver(&jobs).await), starts.count()),
        (OutcomeUnknown, 1)
    );
}

#[tokio::test(start_paused = true)]
async fn nothing_runs_while_the_store_is_down_and_the_redelivery_does() {
    for fault in Fault::ALL {
        let (store, starts) = (FaultyStore::default(), Starts::default());
        let jobs = store.jobs().store_timeout(SECOND);
        store.set(Operation::Claim, fault);
        assert_eq!(code(starts.deliver(&jobs).await), StoreUnavailable);
        store.heal();
        sleep(SECOND).await;
        assert_eq!(value(starts.deliver(&jobs).await), (1, false));
    }
}

#[tokio::test(start_paused = true)]
async fn a_job_runs_unprotected_only_if_it_may() {
    let (store, starts) = (FaultyStore::default(), Starts::default());
    store.cut_off();
    let jobs = store.jobs().run_unprotected_when_store_is_down(true);
    assert_eq!(value(starts.deliver(&jobs).await), (1, false));
}

/// What the manual advises where the process is frozen between messages.
#[tokio::test(start_paused = true)]
async fn a_drain_after_each_invocation_waits_for_a_result_that_the_store_took_late() {
    let (store, starts) = (FaultyStore::default(), Starts::default());
    store.set(Operation::Complete, Fault::Fail);
    let invocation = store.jobs();
    assert_eq!(value(starts.deliver(&invocation).await), (1, false));
    assert!(timeout(SECOND, invocation.drain()).await.is_err());
    store.heal();
    invocation.drain().await;
    assert_eq!(value(starts.deliver(&store.jobs()).await), (1, true));
}
