use tokio::time::sleep;
use tower_idempotency::store::Forget;

use super::*;

/// Runs `charge`, pauses for a minute, runs `receipt`, and makes a success of any error.
fn careless(started: &Started, layer: IdempotencyLayer) -> App {
    started.app(layer, async |_, steps, started| {
        let _ = started.run(&steps, "charge").await;
        sleep(60 * SECOND).await;
        let _ = started.run(&steps, "receipt").await;
        Ok("careless")
    })
}

#[tokio::test(start_paused = true)]
async fn a_result_that_cannot_be_recorded_gives_503_and_goes_with_the_suspension() {
    for fault in Fault::ALL {
        let (store, started) = (FaultyStore::default(), Started::default());
        let app = started.app(store.layer(), async |_, steps, started| {
            let _ = started.call(&steps, "charge", Some(1)).await;
            let _ = started.run(&steps, "receipt").await;
            Ok("careless")
        });
        let first = app.begin(payment()).await;
        store.set(Operation::Step, fault);
        first.await.unwrap().assert_error(503, "store_unavailable");
        assert_eq!(started.names(), ["charge"]);

        let retry = started.checkout(store.other_process());
        retry.send(payment()).await.assert_fresh("1 Done(2)");
        assert_eq!(only_entry(&store.memory).await.steps.unwrap().len(), 4);
    }
}

#[tokio::test(start_paused = true)]
async fn the_layers_answer_replaces_a_panic_over_a_step_error() {
    let store = FaultyStore::default();
    store.set(Operation::Step, Fault::Fail);
    let app = Started::default().app(store.layer(), async |_, steps, started| {
        Ok(started.run(&steps, "charge").await.unwrap().to_string())
    });
    app.send(payment())
        .await
        .assert_error(503, "store_unavailable");
}

#[tokio::test(start_paused = true)]
async fn a_step_outlasts_a_brief_outage() {
    let store = FaultyStore::default();
    store.set(Operation::Step, Fault::LoseReply);
    let first = Started::default()
        .checkout(store.layer())
        .begin(payment())
        .await;
    sleep(SECOND).await;
    store.heal();
    first.await.unwrap().assert_fresh("1 Done(2)");
}

#[tokio::test(start_paused = true)]
async fn a_step_that_is_written_again_is_recorded_once() {
    for fault in [Fault::Resend, Fault::LoseReply] {
        let (store, started) = (FaultyStore::default(), Started::default());
        store.set(Operation::Step, fault);
        let first = started.checkout(store.layer()).begin(payment()).await;
        store.heal();
        first.await.unwrap().assert_fresh("1 Done(2)");
        assert!(store.count(Operation::Step) > 4);
        assert_eq!(only_entry(&store.memory).await.steps.unwrap().len(), 4);
    }
}

#[tokio::test(start_paused = true)]
async fn a_once_step_whose_start_is_not_acknowledged_runs_only_on_the_retry() {
    for fault in Fault::ALL {
        let (store, started) = (FaultyStore::default(), Started::default());
        let failing = started.failing_checkout(store.layer());
        failing.send(payment()).await;
        store.set(Operation::Step, fault);
        let answer = started.checkout(store.layer()).send(payment()).await;
        answer.assert_error(503, "store_unavailable");
        assert_eq!(started.names(), ["charge"]);

        let retry = started.checkout(store.other_process());
        retry.send(payment()).await.assert_fresh("1 Done(2)");
    }
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_lost_its_key_starts_no_step_and_gives_the_records_answer() {
    let (store, started) = (FaultyStore::default(), Started::default());
    let cut_off = careless(&started, store.layer()).begin(payment()).await;
    store.cut_off();
    // Between two renewals, so that the attempt has to find out for itself.
    sleep(59 * SECOND).await;
    let successor = started.checkout(store.other_process());
    successor.send(payment()).await.assert_fresh("1 Done(2)");
    store.heal();
    cut_off.await.unwrap().assert_replay("1 Done(2)");
    assert_eq!(started.names(), ["charge", "receipt"]);
}

#[tokio::test(start_paused = true)]
async fn an_attempt_whose_lease_lapsed_goes_on_only_once_it_has_renewed() {
    for is_healed in [false, true] {
        let (store, started) = (FaultyStore::default(), Started::default());
        let first = careless(&started, store.layer()).begin(payment()).await;
        store.set(Operation::Renew, Fault::Fail);
        sleep(61 * SECOND).await;
        assert_eq!(started.names(), ["charge"]);
        if is_healed {
            store.heal();
        }
        let outcome = (first.await.unwrap().status.as_u16(), started.names().len());
        assert_eq!(outcome, if is_healed { (200, 2) } else { (503, 1) });
    }
}

#[tokio::test(start_paused = true)]
async fn an_attempt_that_lost_its_key_after_its_last_step_gives_the_records_answer() {
    let (store, started) = (FaultyStore::default(), Started::default());
    let pausing = |layer, seconds: u32| {
        started.app(layer, move |_, _, _| async move {
            sleep(seconds * SECOND).await;
            Ok(seconds.to_string())
        })
    };
    store.set(Operation::Renew, Fault::Fail);
    let first = pausing(store.layer(), 40).begin(payment()).await;
    sleep(35 * SECOND).await;
    let second = pausing(store.other_process(), 10).begin(payment()).await;
    first
        .await
        .unwrap()
        .assert_error(409, "request_in_progress");
    second.await.unwrap().assert_fresh("10");
}

#[tokio::test(start_paused = true)]
async fn an_attempt_whose_record_is_gone_gives_503() {
    let (store, started) = (FaultyStore::default(), Started::default());
    let first = careless(&started, store.layer()).begin(payment()).await;
    let key = only_entry(&store.memory).await.key.storage_key();
    store.memory.forget(&key, Forget::Always).await.unwrap();
    first.await.unwrap().assert_error(503, "store_unavailable");
    assert_eq!(started.names(), ["charge"]);
}

#[tokio::test(start_paused = true)]
async fn a_late_renewal_does_not_undo_a_suspension() {
    let (store, started) = (FaultyStore::default(), Started::default());
    store.set(Operation::Renew, Fault::Delay(3 * SECOND));
    let failing = started.app(store.layer(), async |_, _, _| {
        sleep(7 * SECOND).await;
        Err::<(), _>(Failure::Provider)
    });
    failing.send(payment()).await;
    sleep(3 * SECOND).await;
    assert!(store.calls().contains(&Operation::Renew));
    let retry = started
        .checkout(store.other_process())
        .send(payment())
        .await;
    retry.assert_fresh("1 Done(2)");
}

#[tokio::test(start_paused = true)]
async fn past_max_run_time_the_answer_invites_the_retry_that_resumes() {
    let (layer, started) = (layer().max_run_time(SECOND), Started::default());
    let answer = careless(&started, layer.clone()).send(payment()).await;
    answer.assert_error(503, "store_unavailable");
    started
        .checkout(layer)
        .send(payment())
        .await
        .assert_fresh("1 Done(2)");
}

#[tokio::test(start_paused = true)]
async fn a_resumable_route_never_runs_unprotected() {
    let store = FaultyStore::default();
    store.cut_off();
    let app = Started::default().checkout(store.layer().run_unprotected_when_store_is_down(true));
    app.send(payment())
        .await
        .assert_error(503, "store_unavailable");
    assert_eq!(app.starts(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_stream_whose_step_was_not_recorded_breaks_off_and_is_not_stored() {
    let (store, started) = (FaultyStore::default(), Started::default());
    store.set(Operation::Step, Fault::Fail);
    let streaming =
        started.app(store.layer(), async |_, steps, started| {
            Ok(axum::body::Body::from_stream(futures_util::stream::once(
                async move {
                    Ok::<_, StepError>(format!("{:?}", started.run(&steps, "charge").await.ok()))
                },
            )))
        });
    let body = streaming.head(payment()).await.into_body();
    assert!(axum::body::to_bytes(body, 99).await.is_err());
    let retry = started
        .checkout(store.other_process())
        .send(payment())
        .await;
    retry.assert_fresh("1 Done(2)");
}

/// An attempt is cut off for a minute before `rest`. Meanwhile another runs `rest` and is suspended,
/// and then a late copy of the first one's claim arrives. Gives the first one's answer.
async fn after_a_late_claim<F, Fut>(store: &FaultyStore, started: &Started, rest: F) -> Answer
where
    F: Fn(Steps, Started) -> Fut + Copy + Send + Sync + 'static,
    Fut: Future<Output = Result<String, Failure>> + Send + 'static,
{
    let slow = started.app(store.layer(), move |_, steps, started| async move {
        sleep(60 * SECOND).await;
        rest(steps, started).await
    });
    let failing = started.app(store.other_process(), move |_, steps, started| async move {
        rest(steps, started).await?;
        Err::<(), _>(Failure::Provider)
    });
    let first = slow.begin(payment()).await;
    store.cut_off();
    sleep(59 * SECOND).await;
    assert_eq!(failing.send(payment()).await.status, 502);
    store.deliver_claim_again().await;
    store.heal();
    first.await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn a_late_claim_does_not_let_its_attempt_repeat_anothers_once_step() {
    let (store, started) = (FaultyStore::default(), Started::default());
    let answer = after_a_late_claim(&store, &started, async |steps, started| {
        Ok(format!("{:?}", started.once(&steps, "receipt").await?))
    });
    let answer = answer.await;
    assert_eq!(started.names(), ["receipt"]);
    answer.assert_error(503, "store_unavailable");
}

#[tokio::test(start_paused = true)]
async fn a_late_claim_does_not_let_its_attempt_go_on_with_a_result_that_is_not_recorded() {
    let (store, started) = (FaultyStore::default(), Started::default());
    let answer = after_a_late_claim(&store, &started, async |steps, started| {
        Ok(started.run(&steps, "charge").await?.to_string())
    });
    answer.await.assert_error(503, "store_unavailable");
    let retry = started.checkout(store.layer()).send(payment()).await;
    retry.assert_fresh("1 Done(2)");
}
