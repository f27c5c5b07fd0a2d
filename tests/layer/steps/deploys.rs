//! A record that one version of a handler began, and another resumes.

use tower_idempotency::Scope;

use super::*;

/// The handler of one deploy: it makes its declarations, runs these steps, and fails in the one that
/// ends with `!`. A lone `!` is a failure between steps.
#[derive(Clone, Copy)]
struct Deploy {
    declare: fn(&Steps),
    steps: &'static [&'static str],
}

impl Deploy {
    fn of(steps: &'static [&'static str]) -> Self {
        let declare = |_: &Steps| ();
        Self { declare, steps }
    }

    fn with(self, declare: fn(&Steps)) -> Self {
        Self { declare, ..self }
    }

    async fn send(self, layer: &IdempotencyLayer, started: &Started) -> Answer {
        let app = started.app(layer.clone(), move |_, steps, started| async move {
            (self.declare)(&steps);
            let mut results = Vec::new();
            for name in self.steps {
                let answers = (!name.ends_with('!')).then_some(0);
                match name.trim_end_matches('!') {
                    "" => return Err(Failure::Provider),
                    name => results.push(started.call(&steps, name, answers).await?),
                }
            }
            Ok(format!("{results:?}"))
        });
        app.send(payment()).await
    }
}

/// A record that has been through these steps.
async fn suspended(steps: &'static [&'static str]) -> (IdempotencyLayer, Started) {
    let (layer, started) = (layer(), Started::default());
    (Deploy::of(steps).send(&layer, &started).await).assert_fresh("provider");
    (layer, started)
}

fn renames(steps: &Steps) {
    steps.renamed("charge", "payment");
}

#[tokio::test(start_paused = true)]
async fn an_undeclared_change_is_refused_and_a_rollback_finishes_the_key() {
    for (steps, words) in [
        (
            &["reserve", "payment"][..],
            r#""payment" failed: an earlier attempt had step "charge""#,
        ),
        (
            &["fraud", "reserve", "charge"],
            r#""fraud" failed: an earlier attempt had step "reserve""#,
        ),
        (
            &["charge"],
            r#""charge" failed: an earlier attempt had step "reserve""#,
        ),
        (
            &["charge", "reserve"],
            r#""charge" failed: an earlier attempt had step "reserve""#,
        ),
        (
            &["reserve"],
            r#""charge" failed: an earlier attempt began it"#,
        ),
    ] {
        for first in [&["reserve", "charge", "!"][..], &["reserve", "charge!"]] {
            let (layer, started) = suspended(first).await;
            assert_mistake(&Deploy::of(steps).send(&layer, &started).await, words);
            assert_eq!(started.names(), ["reserve", "charge"]);
            let rollback = Deploy::of(&["reserve", "charge"]);
            assert_eq!(rollback.send(&layer, &started).await.status, 200);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_renamed_step_takes_over_its_result() {
    let (layer, started) = suspended(&["charge", "!"]).await;
    let deploy = Deploy::of(&["payment", "mail"]).with(renames);
    deploy.send(&layer, &started).await.assert_fresh("[1, 2]");
    assert_eq!(started.names(), ["charge", "mail"]);
}

#[tokio::test(start_paused = true)]
async fn a_renamed_step_keeps_its_provider_key_through_every_deploy() {
    let twice = |steps: &Steps| {
        renames(steps);
        steps.renamed("payment", "pay");
    };
    let (before, declared) = (
        Deploy::of(&["charge!"]),
        Deploy::of(&["payment!"]).with(renames),
    );
    let (cleaned_up, again) = (Deploy::of(&["payment!"]), Deploy::of(&["pay!"]).with(twice));
    let started = Started::default();
    for deploys in [
        [before, declared, again, before],
        [declared, before, cleaned_up, again],
    ] {
        let layer = layer();
        for deploy in deploys {
            deploy.send(&layer, &started).await.assert_fresh("provider");
        }
    }
    assert_eq!(started.keys(), vec![started.keys()[0].clone(); 8]);
}

#[tokio::test(start_paused = true)]
async fn an_old_name_cannot_be_used_beside_its_new_one() {
    let (deploy, started) = (Deploy::of(&["charge", "payment"]), Started::default());
    let answer = deploy.with(renames).send(&layer(), &started).await;
    assert_mistake(&answer, "used twice");
    assert_eq!(started.names(), ["charge"]);
}

#[tokio::test(start_paused = true)]
async fn an_added_step_runs_once_for_a_record_that_is_past_it() {
    let (layer, started) = suspended(&["reserve", "charge", "mail!"]).await;
    let deploy = Deploy::of(&["fraud", "reserve", "charge", "mail!"]);
    let declared = deploy.with(|steps| steps.added("fraud"));
    declared
        .send(&layer, &started)
        .await
        .assert_fresh("provider");
    // The record itself now says that the step has no place in its order.
    let cleaned_up = Deploy::of(&["fraud", "reserve", "charge", "mail"]);
    (cleaned_up.send(&layer, &started).await).assert_fresh("[4, 1, 2, 6]");
}

#[tokio::test(start_paused = true)]
async fn a_step_behind_all_others_needs_no_declaration() {
    let (layer, started) = suspended(&["charge", "!"]).await;
    (Deploy::of(&["charge", "mail"]).send(&layer, &started).await).assert_fresh("[1, 2]");
}

#[tokio::test(start_paused = true)]
async fn a_retired_step_need_not_be_asked_for() {
    for first in [&["coupon", "charge", "!"][..], &["coupon!"]] {
        let (layer, started) = suspended(first).await;
        let deploy = Deploy::of(&["charge", "mail"]).with(|steps| steps.retired("coupon"));
        deploy.send(&layer, &started).await.assert_fresh("[2, 3]");
    }
}

#[tokio::test(start_paused = true)]
async fn an_overdue_attempt_cannot_run_an_added_step() {
    let declared = Deploy::of(&["fraud", "charge"]).with(|steps| steps.added("fraud"));
    let (layer, started) = suspended(&["charge", "!"]).await;
    tokio::time::advance(DAY).await;
    assert_mistake(
        &declared.send(&layer, &started).await,
        "it was added in front of",
    );

    // A record that got no further than the added step is merely overdue.
    let layer = crate::support::layer();
    let failing = Deploy::of(&["fraud!"]).with(declared.declare);
    failing.send(&layer, &started).await;
    tokio::time::advance(DAY).await;
    (declared.send(&layer, &started).await).assert_error(500, "outcome_unknown");
    assert_eq!(started.names(), ["charge", "fraud"]);
}

/// A store with a record of format 2 that has these entries, each with its JSON.
async fn in_format_2(entries: &[(&str, &str)]) -> IdempotencyLayer {
    let store = FaultyStore::default();
    (Started::default().checkout(store.layer()).send(payment())).await;
    let entry = only_entry(&store.memory).await;
    let forged = entries
        .iter()
        .fold(Forged::like(&entry), |forged, (name, json)| {
            let (key, value) = (entry.key.storage_key(), [b"\x01", json.as_bytes()].concat());
            let fingerprint = entry.record.fingerprint().as_bytes();
            let covered = [key.as_bytes(), fingerprint, name.as_bytes(), &value].concat();
            let checksum = crc32fast::hash(&covered).to_be_bytes();
            forged.with_step(name.as_bytes(), &[&value[..], &checksum].concat())
        });
    let store = forged.store_as(forged.old_value(), Vec::new()).await;
    IdempotencyLayer::new(store, Scope::global())
}

#[tokio::test(start_paused = true)]
async fn a_record_of_format_2_gives_its_results_by_name_and_every_other_step_is_a_repeat() {
    let layer = in_format_2(&[("=b", "7"), (">mail", "\0\0\0\x01"), ("=a", "8")]).await;
    let started = Started::default();
    let app = started.app(layer, async |start, steps, started| {
        let mail = started.once(&steps, "mail").await?;
        let results = (
            started.run(&steps, "a").await?,
            started.run(&steps, "b").await?,
        );
        assert_eq!((mail, results), (Once::Unknown, (8, 7)));
        let next = steps.run("next", async |step| {
            step.nothing_happened();
            (start > 2)
                .then_some(())
                .ok_or(Failure::Repeat(step.is_repeat()))
        });
        next.await.map(|()| "done")
    });
    for body in ["true", "true", "done"] {
        app.send(payment()).await.assert_fresh(body);
    }
    assert_eq!(started.names(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn a_record_of_format_2_is_not_charged_again_after_a_rename() {
    let (layer, started) = (in_format_2(&[("=charge", "7")]).await, Started::default());
    let deploy = Deploy::of(&["payment"]);
    assert_mistake(&deploy.send(&layer, &started).await, r#"step "charge""#);
    (deploy.with(renames).send(&layer, &started).await).assert_fresh("[7]");
}
