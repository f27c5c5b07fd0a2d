//! What clients get for the keys in a fixture.

use tower_idempotency::{
    ErrorCode::{KeyReused, OutcomeUnknown, StoreUnavailable},
    OnAbandoned,
};

use crate::{
    cases::{Case, Ending, Retry},
    fixture::{Fixture, is_readable},
    notes::Listed,
    shop::{Answer, Call},
};

pub(crate) async fn each_retry_replays_resumes_runs_or_is_refused(fixture: Fixture) {
    for case in fixture.cases.iter().copied().filter(is_readable) {
        fixture.expect(Call::retry(case), case.retry).await;
        let (Retry::Runs(attempt, body), note) = (case.retry, fixture.note(&case)) else {
            let listed = Some(fixture.listed(&case).await);
            assert_eq!(listed, fixture.note(&case).listed, "{}", case.key);
            continue;
        };
        fixture
            .expect(Call::retry(case), Retry::Replays(body))
            .await;
        if let (Some(listed), Some(opened)) = (&note.listed, &note.opened) {
            expect_same_record(&fixture, &case, listed, "Completed", attempt).await;
            let steps = fixture.opened(&case).await.steps;
            // A step that had only started may have a result now.
            let is_kept = |(old, new): (&(_, _, Option<_>), &(_, _, _))| {
                (&old.0, &old.1) == (&new.0, &new.1) && (old.2.is_none() || old.2 == new.2)
            };
            let kept = opened.steps.iter().zip(&steps).filter(|it| is_kept(*it));
            assert_eq!(kept.count(), opened.steps.len(), "{}: {steps:?}", case.key);
        }
    }
}

pub(crate) async fn rerun_takes_over_only_what_is_abandoned(fixture: Fixture) {
    for (case, listed) in fixture.readable_records() {
        let rerun = Call {
            on_abandoned: OnAbandoned::Rerun,
            ..Call::retry(case)
        };
        if !matches!(case.retry, Retry::Refused(OutcomeUnknown)) {
            fixture.expect(rerun, case.retry).await;
            continue;
        }
        let attempt = listed.attempt + 1;
        let body = format!("made in {attempt}").leak();
        fixture.expect(rerun, Retry::Runs(attempt, body)).await;
        fixture.expect(rerun, Retry::Replays(body)).await;
        expect_same_record(&fixture, &case, &listed, "Completed", attempt).await;
    }
}

/// Its first write puts the record into today's format, which must not lose anything.
pub(crate) async fn takeover_that_fails_leaves_the_record_as_it_was(fixture: Fixture) {
    let records = fixture.readable_records();
    for (case, listed) in records.filter(|(_, listed)| listed.state == "Abandoned") {
        let steps = fixture.opened(&case).await.steps;
        let failing = Call {
            on_abandoned: OnAbandoned::Rerun,
            ending: Ending::Fails,
            skips_steps: true,
            ..Call::retry(case)
        };
        let (answer, starts) = fixture.shop.send(failing).await;
        assert_eq!((answer, starts.len()), (Answer::None, 1), "{}", case.key);

        // A suspension counts as an attempt, and a release does not.
        let attempt = listed.attempt + u32::from(case.is_resumable());
        expect_same_record(&fixture, &case, &listed, "Abandoned", attempt).await;
        assert_eq!(fixture.opened(&case).await.steps, steps, "{}", case.key);
        let retry = match case.retry {
            Retry::Runs(next, body) => {
                let body = body.replace(&format!("in {next}"), &format!("in {}", next + 1));
                Retry::Runs(next + 1, body.leak())
            }
            refusal => refusal,
        };
        fixture.expect(Call::retry(case), retry).await;
    }
}

pub(crate) async fn steps_and_rerun_do_not_take_over_from_each_other(fixture: Fixture) {
    let records = fixture.readable_records();
    for (case, _) in records.filter(|(_, listed)| listed.state == "Abandoned") {
        let other_kind = Call {
            on_abandoned: OnAbandoned::Rerun,
            is_resumable: !case.is_resumable(),
            ..Call::retry(case)
        };
        fixture
            .expect(other_kind, Retry::Refused(OutcomeUnknown))
            .await;
    }
}

pub(crate) async fn changed_request_is_told_which_part_differs(fixture: Fixture) {
    const BODY: &str = "The query or body differs";
    const PATH: &str = "The method or path differs";
    let records = fixture.readable_records();
    for (case, listed) in records.filter(|(_, listed)| !listed.is_erased) {
        let retry = Call {
            on_abandoned: OnAbandoned::Rerun,
            ..Call::retry(case)
        };
        // Format 1 has no route, and an encrypted record no digest of its path.
        let knows_route = listed.route.is_some();
        let knows_path = knows_route && !case.is_encrypted();
        let mut changes = vec![(retry.path, "{}", knows_path.then_some(BODY))];
        if !case.is_job() {
            let (other_id, other_route) = if case.is_resumable() {
                ("/carts/8", "/orders/7")
            } else {
                ("/orders/8", "/carts/7")
            };
            changes.push((other_id, retry.body, knows_path.then_some(PATH)));
            changes.push((other_route, retry.body, knows_route.then_some(PATH)));
        }
        for (path, body, part) in changes {
            let (answer, starts) = fixture
                .shop
                .send(Call {
                    path,
                    body,
                    ..retry
                })
                .await;
            let Answer::Refused(KeyReused, detail) = answer else {
                panic!("{}: {answer:?}", case.key)
            };
            let told = [BODY, PATH].into_iter().find(|part| detail.contains(part));
            assert_eq!((told, starts.len()), (part, 0), "{} at {path}", case.key);
        }
    }
}

pub(crate) async fn without_a_keyring_only_encrypted_records_are_refused(fixture: Fixture) {
    for (case, _) in fixture.records() {
        let call = Call {
            has_keyring: false,
            ..Call::retry(case)
        };
        let refused = case
            .is_encrypted()
            .then_some(Retry::Refused(StoreUnavailable));
        fixture.expect(call, refused.unwrap_or(case.retry)).await;
    }
}

async fn expect_same_record(
    fixture: &Fixture,
    case: &Case,
    old: &Listed,
    state: &str,
    attempt: u32,
) {
    let new = fixture.listed(case).await;
    let expected = Listed {
        state: state.to_owned(),
        attempt,
        // A record of format 1 may learn its route from the takeover.
        route: old.route.clone().or(new.route.clone()),
        expires_at: new.expires_at,
        entries: old.entries.as_ref().and(new.entries.clone()),
        ..old.clone()
    };
    assert_eq!(new, expected, "{}", case.key);
}
