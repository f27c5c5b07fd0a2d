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

#[tokio::test(start_paused = true)]
async fn a_late_delivery_is_refused_and_its_record_stays_for_keep_unfinished() {
    let jobs = jobs().resumable().ttl(SECOND).resume_within(5 * SECOND);
    let (jobs, charges) = (jobs.keep_unfinished(60 * SECOND), Starts::default());
    let deliver = async || {
        let job = async |job: Job| {
            let unanswered = async |_| Err::<(), BoxError>(charges.start().to_string().into());
            job.steps().run("charge", unanswered).await
        };
        jobs.run("k", "", job).await.unwrap_err().code()
    };
    for (seconds, code, starts) in [
        (0, None, 1),
        (4, None, 2),
        (2, Some(OutcomeUnknown), 2),
        (59, Some(OutcomeUnknown), 2),
        (61, None, 3),
    ] {
        tokio::time::sleep(seconds * SECOND).await;
        assert_eq!((deliver().await, charges.count()), (code, starts));
    }
}

#[tokio::test]
async fn a_delivery_that_leaves_out_a_step_is_refused_with_its_name() {
    let (jobs, charges) = (jobs().resumable(), Starts::default());
    let failing = checkout(&jobs, &charges, async { Err("down".into()) });
    failing.await.unwrap_err();
    let early = jobs.run("k", "pay", async |_| Ok::<_, BoxError>(0));
    let error = early.await.unwrap_err();
    assert_eq!(error.code(), Some(Misconfigured));
    assert!(error.to_string().contains(r#"step "charge""#), "{error}");
    assert_eq!(resume(&jobs, &charges).await, 1);
}

#[tokio::test]
async fn a_jobs_result_is_replayed_equal_or_not_at_all() {
    let (jobs, value) = (jobs(), (Some(()), Some(None::<u8>), 245.44444444444446));
    for is_replay in [false, true] {
        let ran = jobs
            .run("kept", "", async |_| Ok::<_, ()>(value))
            .await
            .unwrap();
        assert_eq!((ran.replayed(), ran.into_value()), (is_replay, value));
    }
    let nan = async || {
        jobs.run("nan", "", async |_| Ok::<_, ()>(Some(f64::NAN)))
            .await
    };
    assert!(nan().await.unwrap().into_value().unwrap().is_nan());
    assert_eq!(nan().await.unwrap_err().code(), Some(ResponseNotStored));
}
