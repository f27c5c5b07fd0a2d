use axum::{Router, routing::post};
use tower::ServiceExt;
use tower_idempotency::ErrorCode;

use super::*;

#[tokio::test]
async fn a_name_used_twice_is_an_error_that_names_the_step() {
    let started = Started::default();
    let app = started.app(layer(), async |_, steps, started| {
        started.run(&steps, "charge").await?;
        Ok(started.once(&steps, "charge").await?.known()?.to_string())
    });
    for _ in 0..2 {
        assert_mistake(
            &app.send(payment()).await,
            r#"step "charge" failed: its name was used twice"#,
        );
    }
    assert_eq!(started.names(), ["charge"]);
}

#[tokio::test]
async fn a_result_that_no_longer_decodes_is_an_error_and_resumes_after_a_fix() {
    let (layer, started) = (layer(), Started::default());
    started
        .failing_checkout(layer.clone())
        .send(payment())
        .await;
    let changed = started.app(layer.clone(), async |_, steps, started| {
        let charge = async |step| Ok::<_, Failure>(started.note("charge", &step).to_string());
        steps.run("charge", charge).await
    });
    assert_mistake(
        &changed.send(payment()).await,
        r#"step "charge" failed: its recorded result does not decode"#,
    );
    started
        .checkout(layer)
        .send(payment())
        .await
        .assert_fresh("1 Done(2)");
}

#[tokio::test]
async fn a_record_has_a_hundred_steps_at_most_across_its_attempts() {
    let started = Started::default();
    let app = started.app(layer(), async |start, steps, started| {
        for index in 0..60 * start {
            let work = async |step| Ok::<_, Failure>(started.note("", &step));
            steps.run(&index.to_string(), work).await?;
        }
        Err::<(), _>(Failure::Provider)
    });
    app.send(payment()).await;
    assert_mistake(
        &app.send(payment()).await,
        r#"step "100" failed: a record may have 100 steps"#,
    );
    assert_eq!(started.names().len(), 100);
}

#[tokio::test]
async fn a_name_has_1_to_255_bytes() {
    for (length, status) in [(0, 500), (1, 200), (255, 200), (256, 500)] {
        let app = Started::default().app(layer(), move |_, steps, _| async move {
            steps.run(&"x".repeat(length), async |_| Ok(())).await
        });
        assert_eq!(app.send(payment()).await.status, status);
    }
}

#[tokio::test]
async fn a_transaction_step_on_another_store_fails_before_its_closure_runs() {
    let started = Started::default();
    let app = started.app(layer(), async |_, steps, started| {
        let order = steps.transaction("order", async |step| {
            step.result(started.note("order", &step))
        });
        Ok(order.await?.to_string())
    });
    assert_mistake(&app.send(payment()).await, "needs a `PostgresStore`");
    assert_eq!(started.names(), [""; 0]);
}

#[tokio::test]
async fn only_a_transaction_step_makes_a_statement() {
    let app = Started::default().app(layer(), async |_, steps, _| {
        Ok(steps
            .run("order", async |step| step.result(1).map(drop))
            .await?)
    });
    assert_mistake(&app.send(payment()).await, "only for `Steps::transaction`");
}

#[tokio::test]
async fn no_step_starts_after_its_request_was_answered() {
    let (started, kept) = (Started::default(), Arc::new(Mutex::new(None)));
    let keep = Arc::clone(&kept);
    let app = started.app(layer(), move |_, steps, _| {
        *keep.lock() = Some(steps);
        async { Ok(()) }
    });
    app.send(payment()).await;
    let steps = kept.lock().take().unwrap();
    let error = started.run(&steps, "late").await.unwrap_err();
    assert_eq!(
        (error.code(), started.names().len()),
        (ErrorCode::StoreUnavailable, 0)
    );
}

#[tokio::test]
async fn a_step_error_is_rendered_as_the_route_renders_refusals() {
    let layer = layer().on_rejection(|rejection| Response::new(rejection.code().as_str()));
    let app = Started::default().app(layer, async |_, _, _| Ok(Once::<()>::Unknown.known()?));
    app.send(payment()).await.assert_fresh("outcome_unknown");
    app.send(payment()).await.assert_fresh("outcome_unknown");
}

#[tokio::test]
async fn the_extractor_on_another_route_names_the_fix_and_frees_the_key() {
    let route = |layer| Router::new().route("/", post(async |_: Steps| "ran").layer(layer));
    let layer = layer();
    let send = async |layer| Answer::read(route(layer).oneshot(payment()).await.unwrap()).await;
    assert_mistake(&send(layer.clone()).await, "IdempotencyLayer::resumable");
    send(layer.resumable()).await.assert_fresh("ran");
}
