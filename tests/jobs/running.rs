use std::{collections::HashMap, rc::Rc};

use futures_util::future::join_all;
use tower_idempotency::{ErrorCode::*, job::Job};

use crate::{support::SECOND, *};

#[tokio::test]
async fn a_redelivery_gets_the_result_and_no_run() {
    let (jobs, starts) = (jobs(), Starts::default());
    assert_eq!(value(starts.deliver(&jobs).await), (1, false));
    assert_eq!(value(starts.deliver(&jobs).await), (1, true));
}

#[tokio::test]
async fn a_job_may_borrow_from_its_caller_and_need_not_be_send() {
    let (mut log, local) = (Vec::new(), Rc::new(7));
    let job = async |job: Job| {
        log.push((job.key().to_owned(), job.attempt()));
        tokio::task::yield_now().await;
        Ok(*local)
    };
    assert_eq!(value(jobs().run("k", [], job).await), (7, false));
    assert_eq!(log, [("k".to_owned(), 1)]);
}

#[tokio::test]
async fn a_payload_is_compared_byte_for_byte() {
    let jobs = jobs();
    value(jobs.run("k", r#"{"a":1}"#, async |_| Ok(())).await);
    assert_eq!(
        code(jobs.run("k", r#"{"a": 1}"#, async |_| Ok(())).await),
        KeyReused
    );
}

#[tokio::test]
async fn a_key_is_any_text_of_1_to_1024_bytes() {
    let (jobs, starts) = (jobs(), Starts::default());
    let deliver = async |key: &str| jobs.run(key, "", async |_| Ok(starts.start())).await;
    let keys = [
        "k",
        "\"k\"",
        " k",
        "K",
        "é",
        "e\u{301}",
        "a,b\n\0",
        &"é".repeat(512),
    ];
    for is_replay in [false, true] {
        for (index, key) in keys.iter().enumerate() {
            assert_eq!(value(deliver(key).await), (index + 1, is_replay));
        }
    }
    for key in ["", &"é".repeat(513)] {
        assert_eq!(code(deliver(key).await), KeyInvalid);
    }
}

#[tokio::test]
async fn each_namespace_runs_a_message_once() {
    let (jobs, starts) = (jobs(), Starts::default());
    value(starts.deliver(&jobs).await);
    assert_eq!(
        value(starts.deliver(&jobs.namespace("billing")).await),
        (2, false)
    );
}

#[tokio::test]
async fn an_err_goes_to_the_caller_and_frees_the_key() {
    let jobs = jobs();
    let error = jobs
        .run("k", "pay", async |_| Err::<(), _>("declined"))
        .await
        .unwrap_err();
    assert!(matches!(error, JobError::Job("declined")));
    assert_eq!((error.code(), error.to_string()), (None, "declined".into()));
    assert_eq!(value(Starts::default().deliver(&jobs).await), (1, false));
}

#[tokio::test]
async fn an_error_with_a_boxed_error_in_it_can_be_boxed() {
    let consume = async || -> Result<(), tower::BoxError> {
        let job = async |_| Err::<(), tower::BoxError>("declined".into());
        jobs().run("k", "", job).await?;
        Ok(())
    };
    assert_eq!(consume().await.unwrap_err().to_string(), "declined");
}

#[tokio::test]
async fn a_panic_reaches_the_caller_and_is_handler_failed_from_then_on() {
    let (jobs, starts) = (jobs(), Starts::default());
    let first = jobs.clone();
    let job = async |_| -> Result<(), ()> { panic!("on purpose") };
    let crashed = tokio::spawn(async move { first.run("k", "pay", job).await });
    assert!(crashed.await.unwrap_err().is_panic());
    assert_eq!(
        (code(starts.deliver(&jobs).await), starts.count()),
        (HandlerFailed, 0)
    );
}

#[tokio::test]
async fn a_result_that_is_too_large_is_returned_once_and_never_run_again() {
    for (length, redelivery) in [(8, None), (9, Some(ResponseNotStored))] {
        let (jobs, starts) = (jobs().max_response_body(10), Starts::default());
        let deliver = async || -> Delivered<String> {
            jobs.run("k", "", async |_| {
                Ok(starts.start().to_string().repeat(length))
            })
            .await
        };
        assert_eq!(value(deliver().await).0.len(), length);
        assert_eq!(
            (
                deliver().await.err().and_then(|it| it.code()),
                starts.count()
            ),
            (redelivery, 1)
        );
    }
}

#[tokio::test]
async fn a_store_with_small_rows_lowers_the_default_limit_of_a_result() {
    for (length, redelivery) in [(998, None), (999, Some(ResponseNotStored))] {
        let jobs = FaultyStore::default().with_max_row_bytes(3000).jobs();
        let deliver = || jobs.run("k", "", async |_| Ok("x".repeat(length)));
        value(deliver().await);
        assert_eq!(deliver().await.err().and_then(|it| it.code()), redelivery);
    }
}

#[tokio::test]
async fn a_result_that_does_not_serialise_is_returned_once_and_never_run_again() {
    let (jobs, starts) = (jobs(), Starts::default());
    let job = async |_| Ok(HashMap::from([((1, 2), starts.start())]));
    assert_eq!(value(jobs.run("k", "", job).await).0[&(1, 2)], 1);
    assert_eq!(
        (code(jobs.run("k", "", job).await), starts.count()),
        (ResponseNotStored, 1)
    );
}

#[tokio::test]
async fn a_result_that_no_longer_decodes_is_a_named_error_that_does_not_quote_it() {
    let (jobs, starts) = (jobs(), Starts::default());
    value(
        jobs.run("k", "pay", async |_| Ok("secret".to_owned()))
            .await,
    );
    let error = starts.deliver(&jobs).await.unwrap_err();
    assert_eq!((error.code(), starts.count()), (Some(ResponseNotStored), 0));
    let text = format!("{error} {error:?}");
    assert!(
        text.contains("does not decode") && !text.contains("secret"),
        "{text}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_duplicate_is_refused_while_the_job_runs_however_long_that_takes() {
    let (store, starts) = (FaultyStore::default(), Starts::default());
    let first = starts.begin(&store.jobs(), 600 * SECOND).await;
    tokio::time::sleep(599 * SECOND).await;
    assert_eq!(
        code(starts.deliver(&store.other_consumer()).await),
        RequestInProgress
    );
    assert_eq!(value(first.await.unwrap()), (1, false));
}

#[tokio::test(start_paused = true)]
async fn duplicates_that_wait_get_the_first_result() {
    let (store, starts) = (FaultyStore::default(), Starts::default());
    let consumers = [store.jobs(), store.other_consumer()].map(|jobs| jobs.wait_for(9 * SECOND));
    starts.begin(&consumers[0], SECOND).await;
    for delivered in join_all(
        consumers
            .iter()
            .cycle()
            .take(50)
            .map(|jobs| starts.deliver(jobs)),
    )
    .await
    {
        assert_eq!(value(delivered), (1, true));
    }
}

#[tokio::test(start_paused = true)]
async fn a_key_is_new_after_its_ttl() {
    let (jobs, starts) = (jobs().ttl(SECOND), Starts::default());
    value(starts.deliver(&jobs).await);
    tokio::time::sleep(2 * SECOND).await;
    assert_eq!(value(starts.deliver(&jobs).await), (2, false));
}

#[tokio::test(start_paused = true)]
async fn drain_refuses_new_jobs_and_waits_for_the_running_ones() {
    let (store, starts) = (FaultyStore::default(), Starts::default());
    let jobs = store.jobs();
    starts.begin(&jobs, 9 * SECOND).await;
    jobs.drain().await;
    assert_eq!(
        value(starts.deliver(&store.other_consumer()).await),
        (1, true)
    );
    assert_eq!(code(starts.deliver(&jobs).await), Overloaded);
}

#[tokio::test(start_paused = true)]
async fn jobs_past_max_in_flight_are_refused() {
    let jobs = jobs().max_in_flight(1);
    Starts::default().begin(&jobs, SECOND).await;
    assert_eq!(
        code(jobs.run("other", "", async |_| Ok(())).await),
        Overloaded
    );
}

#[test]
#[should_panic(expected = "`Jobs::ttl` must be greater than zero")]
fn a_zero_ttl_is_refused_at_set_up() {
    drop(jobs().ttl(Duration::ZERO));
}

#[tokio::test]
async fn a_float_replays_as_it_was_returned() {
    let jobs = jobs();
    let floats = Vec::from_iter((1..1000).map(|n| 1.0 / f64::from(n)));
    for is_replay in [false, true] {
        let ran = jobs.run("k", "", async |_| Ok(floats.clone())).await;
        assert!(value(ran) == (floats.clone(), is_replay));
    }
}
