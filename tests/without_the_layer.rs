//! What an application's unit tests are given.
#![cfg(all(feature = "axum", feature = "testkit"))]

use std::time::Duration;

use axum::{Extension, Router, body::Body, routing::post};
use parking_lot::Mutex;
use tower::ServiceExt;
use tower_idempotency::{
    ErrorCode, Idempotency, Once, Step, StepError, Steps,
    job::Job,
    testkit::{Attempts, Run, interrupt_everywhere},
};

/// Each effect's step and key.
type Effects = Mutex<Vec<(&'static str, String)>>;

async fn checkout(steps: Steps, effects: &Effects) -> Result<Once<()>, StepError> {
    let note = |name, key: &str| effects.lock().push((name, key.to_owned()));
    let order = steps.transaction("order", async |step| {
        note("order", step.key());
        step.result(7)
    });
    assert_eq!(order.await?, 7);
    let charge = steps.run("charge", async |step| {
        note("charge", step.key());
        Ok::<_, StepError>(())
    });
    charge.await?;
    let receipt = steps.once("receipt", async |step| {
        note("receipt", step.key());
        Ok(())
    });
    receipt.await
}

fn names(effects: &Effects) -> Vec<&'static str> {
    effects.lock().iter().map(|(name, _)| *name).collect()
}

#[tokio::test]
async fn after_a_crash_behind_any_step_each_effect_happens_once() {
    let steps = ["order", "charge", "receipt"];
    for (index, step) in steps.into_iter().enumerate() {
        let (attempts, effects) = (Attempts::new(), Effects::default());
        attempts
            .crash_after(step, |steps| checkout(steps, &effects))
            .await;
        assert_eq!(names(&effects), steps[..=index]);
        assert_eq!(
            checkout(attempts.resume(), &effects).await.unwrap(),
            Once::Done(())
        );
        assert_eq!(names(&effects), steps);
    }
}

#[tokio::test]
async fn a_crash_inside_a_step_gives_what_that_kind_of_step_promises() {
    let (attempts, effects) = (Attempts::new(), Effects::default());
    for step in ["order", "charge", "receipt"] {
        attempts
            .crash_during(step, |steps| checkout(steps, &effects))
            .await;
    }
    assert_eq!(
        checkout(attempts.resume(), &effects).await.unwrap(),
        Once::Unknown
    );
    assert_eq!(names(&effects), ["order", "charge", "charge", "receipt"]);
    let effects = effects.into_inner();
    assert_eq!(effects[1], effects[2]);
}

#[tokio::test]
#[should_panic = "step \"chrage\" had not run"]
async fn a_crash_that_never_comes_fails_the_test() {
    let effects = Effects::default();
    Attempts::new()
        .crash_after("chrage", |steps| checkout(steps, &effects))
        .await;
}

#[tokio::test(start_paused = true)]
async fn test_steps_follow_the_rules_however_long_they_take() {
    let key = async |steps: &Steps| {
        steps
            .run("key", async |step| {
                Ok::<_, StepError>(step.key().to_owned())
            })
            .await
    };
    let (one, other) = (Steps::for_test(), Job::for_test("message"));
    tokio::time::sleep(Duration::from_hours(1)).await;
    assert_ne!(key(&one).await.unwrap(), key(other.steps()).await.unwrap());
    assert_eq!(
        key(&one).await.unwrap_err().code(),
        ErrorCode::Misconfigured
    );

    let attempts = Attempts::new();
    let (replaced, _current) = (attempts.resume(), attempts.resume());
    assert_eq!(
        key(&replaced).await.unwrap_err().code(),
        ErrorCode::StoreUnavailable
    );
}

#[tokio::test]
async fn a_router_takes_them_as_extensions() {
    let handler = async |idempotency: Idempotency, steps: Steps| {
        let text = format!("{} {}", idempotency.key(), idempotency.attempt());
        steps.run("text", async |_| Ok::<_, StepError>(text)).await
    };
    let app = (Router::new().route("/", post(handler)))
        .layer(Extension(Idempotency::for_test("k").with_attempt(2)))
        .layer(Extension(Steps::for_test()));
    let request = http::Request::post("/").body(Body::empty()).unwrap();
    let body = app.oneshot(request).await.unwrap().into_body();
    assert_eq!(axum::body::to_bytes(body, 99).await.unwrap(), "k 2");
}

#[tokio::test]
async fn a_job_resumes_with_the_steps_that_it_is_given() {
    let (attempts, effects) = (Attempts::new(), Effects::default());
    let ship = async |job: Job| checkout(job.steps().clone(), &effects).await;
    let job = |steps| Job::for_test("message").with_steps(steps);
    attempts
        .crash_after("charge", |steps| ship(job(steps)))
        .await;
    let redelivery = job(attempts.resume()).with_attempt(2);
    assert_eq!((redelivery.key(), redelivery.attempt()), ("message", 2));
    assert_eq!(ship(redelivery).await.unwrap(), Once::Done(()));
    assert_eq!(names(&effects), ["order", "charge", "receipt"]);
}

#[tokio::test]
async fn a_sound_handler_is_interrupted_at_every_start_and_end() {
    let runs = interrupt_everywhere(async || Effects::default(), checkout).await;
    let told = |run: Run<Effects, Result<_, StepError>>| {
        format!("{} {:?}", names(&run.world).join(" "), run.output.unwrap())
    };
    let whole = "order charge receipt Done(())";
    assert_eq!(
        Vec::from_iter(runs.unwrap().into_iter().map(told)),
        [
            whole,
            whole,
            whole,
            whole,
            "order charge charge receipt Done(())",
            whole,
            "order charge Unknown",
            "order charge receipt Unknown",
            whole
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn a_path_that_depends_on_the_world_is_reported() {
    /// The name of its first step, or of its last, depends on whether it has had an effect.
    async fn handler(steps: Steps, effects: &Effects, is_first: bool) -> Result<(), StepError> {
        let name = if effects.lock().is_empty() {
            "new"
        } else {
            "known"
        };
        let (first, last) = if is_first {
            (name, "mail")
        } else {
            ("charge", name)
        };
        for name in [first, last] {
            let note = async |_| {
                effects.lock().push((name, String::new()));
                Ok::<_, StepError>(())
            };
            steps.run(name, note).await?;
        }
        Ok(())
    }
    for (is_first, words) in [
        (
            true,
            r#"step "known" failed: an earlier attempt had step "new""#,
        ),
        (
            false,
            r#"the steps {"charge", "known"}, and not {"charge", "new"}"#,
        ),
    ] {
        let handler = async |steps, effects: &Effects| handler(steps, effects, is_first).await;
        let runs = interrupt_everywhere(async || Effects::default(), handler).await;
        let report = runs.unwrap_err().to_string();
        assert!(report.contains(words), "{report}");
        assert!(
            report.contains("before its result was recorded"),
            "{report}"
        );
    }
}

#[tokio::test]
async fn an_undo_can_be_crashed_and_resumed() {
    let (attempts, effects) = (Attempts::new(), Effects::default());
    let handler = async |steps: Steps| {
        let error = checkout(steps.clone(), &effects).await.unwrap_err();
        assert!(error.is_overdue());
        let void = async |step: Step| {
            effects.lock().push(("void", step.key().to_owned()));
            Ok::<_, StepError>(step.is_repeat())
        };
        steps.undo().run("void", void).await
    };
    let first = |steps| checkout(steps, &effects);
    attempts.crash_during("charge", first).await;
    attempts.make_overdue();
    attempts.crash_during("void", handler).await;
    assert!(attempts.run(handler).await.unwrap());
    assert_eq!(names(&effects), ["order", "charge", "void", "void"]);
}
