use tower::BoxError;
use tower_idempotency::{ErrorCode::*, StepError, job::Job};

use crate::{
    support::{Fault, Operation, SECOND},
    *,
};

/// Charges, and then ends as `then` does. Its result is the number of the charge's start.
async fn checkout(
    jobs: &Jobs,
    charges: &Starts,
    then: impl Future<Output = Result<(), BoxError>>,
) -> Result<Ran<usize>, JobError<BoxError>> {
    let job = async |job: Job| {
        let charge = job
            .steps()
            .run("charge", async |_| Ok::<_, BoxError>(charges.start()));
        let charge = charge.await?;
        then.await.map(|()| charge)
    };
    jobs.run("k", "pay", job).await
}

async fn resume(jobs: &Jobs, charges: &Starts) -> usize {
    checkout(jobs, charges, async { Ok(()) })
        .await
        .unwrap()
        .into_value()
}

#[tokio::test]
async fn a_redelivery_resumes_after_an_err_or_a_panic() {
    let (jobs, charges) = (jobs().resumable(), Starts::default());
    let error = checkout(&jobs, &charges, async { Err("down".into()) }).await;
    assert_eq!(error.unwrap_err().to_string(), "down");
    let (second, counter) = (jobs.clone(), charges.clone());
    let panicking =
        async move { checkout(&second, &counter, async { panic!("on purpose") }).await };
    assert!(tokio::spawn(panicking).await.unwrap_err().is_panic());
    assert_eq!((resume(&jobs, &charges).await, charges.count()), (1, 1));
}

#[tokio::test(start_paused = true)]
async fn a_redelivery_resumes_a_dropped_job_once_its_lease_has_lapsed() {
    let (jobs, charges) = (jobs().resumable().lock_timeout(SECOND), Starts::default());
    let stuck = checkout(&jobs, &charges, std::future::pending());
    assert!(tokio::time::timeout(SECOND, stuck).await.is_err());
    assert_eq!(resume(&jobs.wait_for(2 * SECOND), &charges).await, 1);
}

#[tokio::test(start_paused = true)]
async fn a_step_that_cannot_be_recorded_is_a_refusal_whatever_the_job_returns() {
    let store = FaultyStore::default();
    store.set(Operation::Step, Fault::Fail);
    let careless = async |job: Job| {
        Ok(job
            .steps()
            .run("a", async |_| Ok::<_, StepError>(()))
            .await
            .is_ok())
    };
    assert_eq!(
        code(store.jobs().resumable().run("k", "", careless).await),
        StoreUnavailable
    );
}

#[tokio::test]
async fn steps_without_resumable_fail_before_they_run_and_name_the_fix() {
    let charges = Starts::default();
    let error = checkout(&jobs(), &charges, async { Ok(()) })
        .await
        .unwrap_err();
    assert!(error.to_string().contains("Jobs::resumable"), "{error}");
    assert_eq!(charges.count(), 0);
}
