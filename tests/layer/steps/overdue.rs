//! `resume_within`, `keep_unfinished`, and undoing what is overdue.

use std::time::Duration;

use tokio::time::advance;
use tower_idempotency::{OnAbandoned, StoredStep};

use super::*;

const HOUR: Duration = Duration::from_hours(1);

#[tokio::test(start_paused = true)]
async fn half_done_work_outlasts_the_ttl_and_no_step_runs_again() {
    let (store, started) = (FaultyStore::default(), Started::default());
    let app = started.app(store.layer().ttl(HOUR), async |_, steps, started| {
        started.run(&steps, "order").await?;
        started.once(&steps, "mail").await?.known()?;
        started.call(&steps, "charge", None).await.map(drop)
    });
    app.send(payment()).await.assert_fresh("provider");
    for pause in [2 * HOUR, 29 * DAY] {
        advance(pause).await;
        (app.send(payment()).await).assert_error(500, "outcome_unknown");
    }
    let steps = StoredStep::from_entry(&only_entry(&store.memory).await);
    assert_eq!(steps.unwrap().len(), 3);
    assert_eq!(started.names(), ["order", "mail", "charge"]);
}

#[tokio::test(start_paused = true)]
async fn an_unfinished_record_stays_for_keep_unfinished() {
    for (layer, stays) in [
        (layer(), 30 * DAY),
        (layer().ttl(40 * DAY), 40 * DAY),
        (layer().keep_unfinished(HOUR), HOUR),
    ] {
        let app = App::slow(layer.max_run_time(SECOND), 2 * SECOND);
        app.send(payment()).await;
        advance(stays - SECOND).await;
        (app.send(payment()).await).assert_error(500, "outcome_unknown");
        assert_eq!(app.starts(), 1);
        advance(2 * SECOND).await;
        app.send(payment()).await;
        assert_eq!(app.starts(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn under_rerun_it_stays_for_a_ttl_and_a_finished_one_always_does() {
    let store = FaultyStore::default();
    let rerun = store.layer().on_abandoned(OnAbandoned::Rerun);
    (App::slow(rerun.max_run_time(SECOND), 2 * SECOND).send(payment())).await;
    let checkout = Started::default().checkout(store.layer());
    checkout.send(keyed("finished").with("")).await;
    advance(DAY - SECOND).await;
    assert_eq!(entries(&store.memory).await.len(), 2);
    advance(2 * SECOND).await;
    assert_eq!(entries(&store.memory).await.len(), 0);
}

#[tokio::test(start_paused = true)]
async fn work_goes_forward_only_for_resume_within() {
    for (layer, within) in [
        (layer().ttl(HOUR), HOUR),
        (layer().ttl(7 * DAY), DAY),
        (layer().resume_within(45 * DAY), 45 * DAY),
    ] {
        let started = Started::default();
        let app = started.app(layer, async |_, steps, started| {
            // However the handler passes the refusal on.
            let charge = started.call(&steps, "charge", None).await;
            charge.map(drop).map_err(|_| Failure::Provider)
        });
        app.send(payment()).await;
        advance(within - SECOND).await;
        app.send(payment()).await.assert_fresh("provider");
        advance(2 * SECOND).await;
        (app.send(payment()).await).assert_error(500, "outcome_unknown");
        assert_eq!(started.names().len(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn an_attempt_does_not_become_overdue_while_it_runs() {
    let layer = layer().resume_within(5 * SECOND);
    let app = Started::default().app(layer, async |start, steps, started| {
        started.call(&steps, "a", (start > 1).then_some(9)).await?;
        Ok(started.run(&steps, "b").await?.to_string())
    });
    app.send(payment()).await;
    app.send(payment()).await.assert_fresh("3");
}

/// Its charge never answers, and its void only if `voids`.
fn undoing(started: &Started, layer: IdempotencyLayer, voids: bool) -> App {
    started.app(layer, move |_, steps, started| async move {
        let forward = async {
            started.run(&steps, "reserve").await?;
            started.call(&steps, "charge", None).await
        };
        match forward.await {
            Err(Failure::Step(error)) if error.is_overdue() => {
                let undo = steps.undo();
                started.call(&undo, "charge", voids.then_some(0)).await?;
                started.once(&undo, "unreserve").await?.known()?;
                Ok((StatusCode::FAILED_DEPENDENCY, "not charged"))
            }
            other => other.map(|_| (StatusCode::OK, "charged")),
        }
    })
}

#[tokio::test(start_paused = true)]
async fn an_overdue_attempt_can_undo_with_names_and_keys_of_its_own() {
    let (store, started) = (FaultyStore::default(), Started::default());
    let app = undoing(&started, store.layer(), true);
    app.send(payment()).await;
    advance(DAY).await;
    app.send(payment()).await.assert_fresh("not charged");
    app.send(payment()).await.assert_replay("not charged");
    assert_eq!(
        started.names(),
        ["reserve", "charge", "charge", "unreserve"]
    );
    let keys = started.keys();
    assert_eq!(keys[2], "48952572-11e0-89d0-9446-c1b9b1d7d849");
    let stored = StoredStep::from_entry(&only_entry(&store.memory).await).unwrap();
    let stored = Vec::from_iter(stored.into_iter().map(|step| (step.key, step.is_undo)));
    assert_eq!(
        stored,
        Vec::from_iter(keys.into_iter().zip([false, false, true, true]))
    );
}

#[tokio::test(start_paused = true)]
async fn after_an_undo_step_the_key_is_overdue_for_good() {
    let (layer, started) = (layer(), Started::default());
    let app = undoing(&started, layer.clone(), false);
    app.send(payment()).await;
    advance(DAY).await;
    app.send(payment()).await.assert_fresh("provider");
    let patient = undoing(&started, layer.resume_within(9 * DAY), true);
    patient.send(payment()).await.assert_fresh("not charged");
    let keys = started.keys();
    assert!(keys.len() == 5 && keys[2] == keys[3], "{keys:?}");
}

#[tokio::test(start_paused = true)]
async fn an_undo_step_repeats_only_for_resume_within_and_then_the_key_is_held() {
    let (layer, started) = (layer(), Started::default());
    let app = undoing(&started, layer.clone(), false);
    for pause in [Duration::ZERO, 3 * DAY, DAY - SECOND] {
        advance(pause).await;
        app.send(payment()).await.assert_fresh("provider");
    }
    advance(2 * SECOND).await;
    (app.send(payment()).await).assert_error(500, "outcome_unknown");
    let patient = undoing(&started, layer.resume_within(9 * DAY), true);
    (patient.send(payment()).await).assert_error(500, "outcome_unknown");
    assert_eq!((started.names().len(), patient.starts()), (4, 0));
}

#[tokio::test]
async fn an_undo_step_is_refused_unless_the_attempt_is_overdue() {
    let started = Started::default();
    let app = started.app(layer(), async |_, steps, started| {
        Ok(started.run(&steps.undo(), "void").await?.to_string())
    });
    assert_mistake(&app.send(payment()).await, r#"undo step "void" failed"#);
    assert_eq!(started.names(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn past_the_point_of_no_return_a_handler_can_catch_the_refusal_and_answer() {
    let app = Started::default().app(layer(), async |_, steps, started| {
        let order = started.run(&steps, "order").await?;
        match started.call(&steps, "mail", None).await {
            Err(Failure::Step(error)) if error.is_overdue() => Ok(format!("order {order}")),
            other => other.map(|_| "mailed".into()),
        }
    });
    app.send(payment()).await;
    advance(DAY).await;
    app.send(payment()).await.assert_fresh("order 1");
    app.send(payment()).await.assert_replay("order 1");
}

#[tokio::test(start_paused = true)]
async fn in_an_overdue_attempt_known_gives_the_overdue_error() {
    let app = Started::default().app(layer(), async |_, steps, started| {
        let wire = steps.once("wire", async |_| Err::<(), _>(Failure::Provider));
        match wire.await?.known() {
            Err(error) if error.is_overdue() => started.run(&steps.undo(), "recall").await?,
            other => other.map(|()| 0)?,
        };
        Ok("recalled")
    });
    app.send(payment()).await.assert_fresh("provider");
    (app.send(payment()).await).assert_error(500, "outcome_unknown");
    advance(DAY).await;
    app.send(payment()).await.assert_fresh("recalled");
}
