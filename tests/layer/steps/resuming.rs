use std::convert::Infallible;

use axum::{Router, routing::post};
use tokio::{sync::Barrier, time::sleep};
use tower::{Layer, ServiceExt, service_fn};
use tower_idempotency::{OnAbandoned, ReleaseKey, Scope, resolve};

use super::*;

#[tokio::test]
async fn a_step_costs_a_write_for_its_start_and_one_for_its_end() {
    use Operation::*;
    let store = FaultyStore::default();
    let app = Started::default().checkout(store.layer());
    app.send(payment()).await.assert_fresh("1 Done(2)");
    app.send(payment()).await.assert_replay("1 Done(2)");
    assert_eq!(
        store.calls(),
        [Claim, Step, Step, Step, Step, Complete, Claim]
    );
}

#[tokio::test]
async fn after_a_5xx_the_next_retry_resumes_at_once_in_any_process() {
    let (store, started) = (FaultyStore::default(), Started::default());
    let failing = started.failing_checkout(store.layer());
    failing.send(payment()).await.assert_fresh("provider");
    failing.send(payment()).await.assert_fresh("provider");
    let other = started.checkout(store.other_process());
    other.send(payment()).await.assert_fresh("1 Done(2)");
    assert_eq!(started.names(), ["charge", "receipt"]);
}

#[tokio::test]
async fn a_panic_suspends_the_key() {
    let started = Started::default();
    let app = started.app(layer(), async |start, steps, started| {
        let charge = started.run(&steps, "charge").await?;
        assert!(start > 1, "on purpose");
        Ok(charge.to_string())
    });
    let first = app.clone();
    assert!(
        tokio::spawn(async move { first.send(payment()).await })
            .await
            .is_err()
    );
    app.send(payment()).await.assert_fresh("1");
}

#[tokio::test]
async fn a_services_err_suspends_the_key_and_steps_are_a_request_extension() {
    let (started, starts) = (Started::default(), Starts::default());
    let service = layer()
        .resumable()
        .layer(service_fn(move |request: http::Request<_>| {
            let (started, start) = (started.clone(), starts.start());
            let steps: Steps = request.extensions().get().cloned().unwrap();
            async move {
                let charge = started.run(&steps, "charge").await.unwrap();
                (start > 1)
                    .then(|| Response::new(charge.to_string()))
                    .ok_or("down")
            }
        }));
    assert_eq!(
        service.clone().oneshot(payment()).await.unwrap_err(),
        "down"
    );
    Answer::read(service.oneshot(payment()).await.unwrap())
        .await
        .assert_fresh("1");
}

#[cfg(feature = "grpc")]
#[tokio::test]
async fn a_grpc_server_error_suspends_the_key_and_any_other_status_is_stored() {
    let app = Started::default().app(layer(), async |start, _, _| {
        Ok([("grpc-status", if start == 1 { "14" } else { "9" })])
    });
    for status in ["14", "9", "9"] {
        assert_eq!(app.send(payment()).await.headers["grpc-status"], status);
    }
    assert_eq!(app.starts(), 2);
}

#[cfg(feature = "grpc")]
#[tokio::test]
async fn a_grpc_server_error_in_the_trailers_suspends_the_key_too() {
    let app = Started::default().app(layer(), async |start, _, _| {
        let status = fields(&[("grpc-status", if start == 1 { "14" } else { "9" })]);
        Ok(chunked([http_body::Frame::trailers(status)]))
    });
    for status in ["14", "9", "9"] {
        let trailers = app.send(payment()).await.trailers.unwrap();
        assert_eq!(trailers["grpc-status"], status);
    }
    assert_eq!(app.starts(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_body_that_fails_or_panics_suspends_the_key() {
    for (waits, panics) in [(false, false), (false, true), (true, false), (true, true)] {
        let (layer, started) = (layer(), Started::default());
        let breaking = started.app(layer.clone(), move |_, steps, started| async move {
            started.run(&steps, "charge").await?;
            let chunk = futures_util::stream::once(async move {
                if waits {
                    tokio::time::sleep(SECOND).await;
                }
                assert!(!panics, "the source broke");
                Err::<String, _>("the source broke")
            });
            Ok(axum::body::Body::from_stream(chunk))
        });
        let body = breaking.head(payment()).await.into_body();
        let read = tokio::spawn(axum::body::to_bytes(body, 99)).await;
        assert!(!matches!(read, Ok(Ok(_))));
        let retry = started.checkout(layer).send(payment()).await;
        retry.assert_fresh("1 Done(2)");
    }
}

#[tokio::test]
async fn a_declined_card_stays_declined() {
    let app = Started::default().app(layer(), async |_, steps, started| {
        started.run(&steps, "charge").await?;
        Ok((StatusCode::PAYMENT_REQUIRED, "declined"))
    });
    app.send(payment()).await.assert_fresh("declined");
    app.send(payment()).await.assert_replay("declined");
}

#[tokio::test]
async fn a_release_frees_the_key_only_if_no_step_has_started() {
    for has_step in [false, true] {
        let app = Started::default().app(layer(), move |_, steps, _| async move {
            if has_step {
                let failed = steps.run("charge", async |_| Err::<(), _>(Failure::Provider));
                assert!(failed.await.is_err());
            }
            Ok((StatusCode::BAD_REQUEST, ReleaseKey, ()))
        });
        assert_eq!(app.send(payment()).await.status, 400);
        let status = app.send(keyed("k").with("corrected")).await.status;
        assert_eq!(status, if has_step { 422 } else { 400 });
        app.send(payment()).await.assert_fresh("");
    }
}

#[tokio::test]
async fn a_failed_run_step_runs_again_under_its_key_and_a_failed_once_step_is_unknown() {
    let started = Started::default();
    let app = started.app(layer(), async |start, steps, started| {
        let work = |name, step, works_from| {
            started.note(name, &step);
            std::future::ready((start >= works_from).then_some(()).ok_or(Failure::Provider))
        };
        steps.run("charge", |step| work("charge", step, 2)).await?;
        let receipt = steps.once("receipt", |step| work("receipt", step, 3));
        Ok(format!("{:?}", receipt.await?))
    });
    for body in ["provider", "provider", "Unknown"] {
        app.send(payment()).await.assert_fresh(body);
    }
    assert_eq!(started.names(), ["charge", "charge", "receipt"]);
    let keys = started.keys();
    assert!(keys[0] == keys[1] && keys[1] != keys[2], "{keys:?}");
}

#[tokio::test]
async fn a_handler_that_needs_to_know_answers_outcome_unknown_until_an_operator_resolves_it() {
    let store = FaultyStore::default();
    let app = Started::default().app(store.layer(), async |_, steps, _| {
        let sent = steps.once("wire", async |_| Err::<(), _>(Failure::Provider));
        Ok(sent.await?.known()?)
    });
    app.send(payment()).await.assert_fresh("provider");
    app.send(payment())
        .await
        .assert_error(500, "outcome_unknown");
    let entry = only_entry(&store.memory).await;
    assert!(
        resolve(&store.memory, &entry, Response::new("wired"))
            .await
            .unwrap()
    );
    app.send(payment()).await.assert_replay("wired");
}

#[tokio::test]
async fn a_step_that_once_started_does_not_run_after_a_deploy_makes_it_a_run_step() {
    let (layer, started) = (layer(), Started::default());
    let before = started.app(layer.clone(), async |_, steps, _| {
        Ok(steps
            .once("charge", async |_| Err::<(), _>(Failure::Provider))
            .await?
            .known()?)
    });
    before.send(payment()).await;
    started
        .checkout(layer)
        .send(payment())
        .await
        .assert_error(500, "outcome_unknown");
    assert_eq!(started.names(), [""; 0]);
}

#[tokio::test]
async fn steps_run_concurrently() {
    let app = Started::default().app(layer(), async |start, steps, _| {
        let both = Barrier::new(2);
        let meet = async |_| {
            both.wait().await;
            Ok::<_, Failure>(start)
        };
        let results = tokio::try_join!(steps.run("a", meet), steps.once("b", meet))?;
        (start > 1)
            .then(|| format!("{results:?}"))
            .ok_or(Failure::Provider)
    });
    app.send(payment()).await.assert_fresh("provider");
    app.send(payment()).await.assert_fresh("(1, Done(1))");
}

#[tokio::test]
async fn every_attempt_sees_a_result_as_it_was_recorded() {
    #[derive(serde::Serialize, serde::Deserialize)]
    struct Quote {
        #[serde(skip)]
        forgotten: u8,
    }
    let app = Started::default().app(layer(), async |_, steps, _| {
        let quote = steps.run("quote", async |_| Ok::<_, Failure>(Quote { forgotten: 7 }));
        Ok(quote.await?.forgotten.to_string())
    });
    app.send(payment()).await.assert_fresh("0");
}

#[tokio::test(start_paused = true)]
async fn neither_steps_nor_a_rerun_take_over_the_others_record() {
    let (layer, started) = (layer().max_run_time(SECOND), Started::default());
    started
        .failing_checkout(layer.clone())
        .send(payment())
        .await;
    let rerunning = App::charging(layer.clone().on_abandoned(OnAbandoned::Rerun));
    rerunning
        .send(payment())
        .await
        .assert_error(500, "outcome_unknown");

    App::slow(layer.clone(), 2 * SECOND)
        .send(keyed("plain").with(""))
        .await;
    let resuming = started.checkout(layer);
    resuming
        .send(keyed("plain").with(""))
        .await
        .assert_error(500, "outcome_unknown");
    assert_eq!((rerunning.starts(), resuming.starts()), (0, 0));
    resuming.send(payment()).await.assert_fresh("1 Done(2)");
}

#[tokio::test(start_paused = true)]
async fn a_waiting_duplicate_resumes_when_the_first_request_is_suspended() {
    let app = Started::default().app(
        layer().wait_for(9 * SECOND),
        async |start, steps, started| {
            let charge = started.run(&steps, "charge").await?;
            sleep(SECOND).await;
            (start > 1)
                .then(|| charge.to_string())
                .ok_or(Failure::Provider)
        },
    );
    let first = app.begin(payment()).await;
    app.send(payment()).await.assert_fresh("1");
    first.await.unwrap().assert_fresh("provider");
}

#[tokio::test]
async fn a_steps_key_survives_the_loss_of_its_record_and_is_no_other_requests() {
    let started = Started::default();
    let user = Scope::user(|_| Some("ann".to_owned()));
    for (layer, request) in [
        (layer(), payment()),
        (layer(), payment()),
        (layer(), keyed("k").with("another body")),
        (layer(), keyed("another key").with("pay")),
        (layer().scope(user), payment()),
    ] {
        started.failing_checkout(layer).send(request).await;
    }
    let keys = started.keys();
    assert_eq!(keys[0], keys[1]);
    assert_eq!(std::collections::HashSet::<_>::from_iter(&keys).len(), 4);
}

#[tokio::test]
async fn a_resumable_route_requires_a_key_and_has_an_extractor() {
    let handler = async |steps: Steps| {
        steps
            .run("a", async |_| Ok::<_, StepError>("ran".to_owned()))
            .await
    };
    let app = Router::new().route(
        "/",
        post(handler).layer(layer().resumable().require_key(false)),
    );
    let send = async |request| {
        let response: Result<_, Infallible> = app.clone().oneshot(request).await;
        Answer::read(response.unwrap()).await
    };
    send(http::Request::post("/").with(""))
        .await
        .assert_error(400, "key_missing");
    send(payment()).await.assert_fresh("ran");
}
