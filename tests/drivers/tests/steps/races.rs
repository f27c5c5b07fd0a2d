use std::time::Duration;

use axum::http::Response;
use test_servers::Proxy;
use tokio::sync::{mpsc, oneshot};
use tower::BoxError;
use tower_idempotency::{
    IdempotencyLayer, PostgresStore, Scope, StepError, StepResult, resolve,
    store::{Entry, Forget, StoreAdmin},
};

use crate::shop::{Attempt, Shop, commit, send};

type Ended = Result<StepResult<String>, BoxError>;

const SOMEBODY_WAITS: &str = "SELECT count(*) > 0 FROM pg_stat_activity \
    WHERE wait_event_type = 'Lock' AND datname = current_database()";

#[tokio::test]
async fn an_attempt_that_was_taken_over_cannot_commit() {
    let test = async |shop: &Shop| {
        let (first, mut second) = (shop.attempt().await, None);
        let stale = first.steps.transaction("order", async |step| -> Ended {
            let mut session = shop.write("first").await?;
            shop.let_the_lease_lapse().await;
            second = Some(shop.attempt().await);
            let result = step.result("first".to_owned())?;
            let refusal = session.record(&result).await;
            session.execute("COMMIT").await?;
            refusal.map(|()| result)
        });
        assert!(stale.await.is_err());
        let second = second.unwrap();
        assert_eq!(shop.order(&second, "second").await, "second");
        assert_eq!((second.end(201).await, first.end(400).await), (201, 201));
        assert_eq!(shop.orders().await, "second");
    };
    Shop::open().await.in_every_way(test).await;
}

#[tokio::test]
async fn an_attempt_that_ignores_the_refusal_does_not_fail_its_successors_key() {
    let shop = Shop::open().await;
    let (first, mut second) = (shop.attempt().await, None);
    let careless = first.steps.transaction("order", async |step| -> Ended {
        shop.let_the_lease_lapse().await;
        second = Some(shop.attempt().await);
        let error = commit(shop.write("first").await?, &step, "first")
            .await
            .unwrap_err();
        assert!(
            error.to_string().contains("no longer holds its key"),
            "{error}"
        );
        Ok(step.result("first".to_owned())?)
    });
    assert!(careless.await.is_err());
    assert_eq!(
        (first.end(201).await, second.unwrap().end(201).await),
        (409, 201)
    );
}

#[tokio::test]
async fn a_statement_is_refused_once_its_attempt_has_ended() {
    for status in [201, 502] {
        let shop = Shop::open().await;
        let (attempt, mut kept) = (shop.attempt().await, None);
        let order = attempt.steps.transaction("order", async |step| -> Ended {
            kept = Some(step.result(())?);
            Err("later".into())
        });
        assert!(order.await.is_err());
        attempt.end(status).await;
        assert!(
            shop.write("late")
                .await
                .unwrap()
                .record(&kept.unwrap())
                .await
                .is_err()
        );
    }
}

/// Starts `rival` on a key that looks abandoned while its step is about to commit, and checks that
/// it waits for that. Returns the step's attempt, which is still running, and the rival's outcome.
async fn race_a_commit<T>(shop: &Shop, rival: impl AsyncFnOnce(Entry) -> T) -> (Attempt, T) {
    let (first, mut outcome) = (shop.attempt().await, None);
    let order = first.steps.transaction("order", async |step| -> Ended {
        let (mut session, result) = (shop.write("first").await?, step.result("first".to_owned())?);
        session.record(&result).await?;
        shop.let_the_lease_lapse().await;
        let (rivals, committed) = tokio::join!(rival(shop.record().await), async {
            shop.until(SOMEBODY_WAITS).await;
            session.execute("COMMIT").await
        });
        outcome = Some(rivals);
        committed.map(|()| result)
    });
    // The step fails if the rival has removed its result by now.
    let is_kept = order.await.is_ok();
    assert_eq!(shop.entries().await == "1", is_kept);
    assert_eq!(shop.orders().await, "first");
    (first, outcome.unwrap())
}

#[tokio::test]
async fn a_takeover_waits_for_a_commit_and_finds_its_result() {
    let test = async |shop: &Shop| {
        let (first, second) = race_a_commit(shop, async |_| shop.attempt().await).await;
        assert_eq!(shop.order(&second, "second").await, "first");
        assert_eq!((second.end(201).await, first.end(400).await), (201, 201));
        assert_eq!(shop.orders().await, "first");
    };
    Shop::open().await.in_every_way(test).await;
}

#[tokio::test]
async fn an_operators_answer_loses_to_a_commit_that_the_operator_did_not_see() {
    let test = async |shop: &Shop| {
        let answer = async |seen| resolve(&shop.store, &seen, Response::new("no order")).await;
        let (first, is_resolved) = race_a_commit(shop, answer).await;
        assert!(!is_resolved.unwrap());
        assert_eq!((first.end(201).await, shop.answer().await.0), (201, 201));
    };
    Shop::open().await.in_every_way(test).await;
}

#[tokio::test]
async fn erasing_waits_for_a_commit_and_removes_its_result() {
    let test = async |shop: &Shop| {
        let erase = async |seen: Entry| shop.store.erase(&seen.key.storage_key()).await;
        let (first, is_erased) = race_a_commit(shop, erase).await;
        assert!(is_erased.unwrap());
        first.end(201).await;
        assert_eq!(shop.entries().await, "0");
        assert!(shop.answer().await.1.contains("response_erased"));
    };
    Shop::open().await.in_every_way(test).await;
}

#[tokio::test]
async fn forgetting_loses_to_a_commit_that_the_operator_did_not_see() {
    let test = async |shop: &Shop| {
        let forget = async |seen: Entry| {
            let when = Forget::IfUnchanged(seen.seen());
            shop.store.forget(&seen.key.storage_key(), when).await
        };
        let (first, is_forgotten) = race_a_commit(shop, forget).await;
        assert!(!is_forgotten.unwrap());
        assert_eq!((first.end(201).await, shop.answer().await.0), (201, 201));
    };
    Shop::open().await.in_every_way(test).await;
}

#[tokio::test]
async fn forgetting_waits_for_a_commit_and_leaves_none_of_it_to_the_keys_next_request() {
    let test = async |shop: &Shop| {
        let forget =
            async |seen: Entry| (shop.store.forget(&seen.key.storage_key(), Forget::Always)).await;
        let (first, is_forgotten) = race_a_commit(shop, forget).await;
        assert!(is_forgotten.unwrap());
        assert_eq!(shop.entries().await, "0");
        let second = shop.attempt().await;
        assert_eq!(shop.order(&second, "second").await, "second");
        assert_eq!((second.end(201).await, first.end(400).await), (201, 201));
    };
    Shop::open().await.in_every_way(test).await;
}

#[tokio::test]
async fn a_step_conflicts_with_no_renewal_duplicate_or_other_step() {
    let test = async |shop: &Shop| {
        let attempt = shop.attempt().await;
        let (pause, mut pauses) = mpsc::unbounded_channel();
        let outer = attempt.steps.transaction("outer", |step| async move {
            let mut session = shop.write("outer").await?;
            let result = step.result("outer".to_owned())?;
            for (phase, is_recorded) in [("before", false), ("after", true)] {
                if is_recorded {
                    session.record(&result).await?;
                }
                let (go_on, told) = oneshot::channel::<()>();
                pause.send((phase, go_on)).unwrap();
                _ = told.await;
            }
            session.execute("COMMIT").await.map(|()| result)
        });
        let siblings = async {
            while let Some((phase, _go_on)) = pauses.recv().await {
                shop.execute("UPDATE idempotency_records SET lease_end = expires_at")
                    .await;
                assert_eq!(shop.answer().await.0, 409);
                attempt
                    .steps
                    .run(&format!("run {phase}"), async |_| Ok::<_, StepError>(()))
                    .await?;
                let inner = async |step| commit(shop.write(phase).await?, &step, phase).await;
                attempt.steps.transaction(phase, inner).await?;
            }
            Ok::<_, BoxError>(())
        };
        tokio::try_join!(outer, siblings).unwrap();
        assert_eq!(
            (attempt.end(201).await, shop.orders().await),
            (201, "after before outer".into())
        );
    };
    Shop::open().await.in_every_way(test).await;
}

#[tokio::test]
async fn a_process_that_freezes_after_its_statement_loses_the_lock() {
    let shop = Shop::open().await;
    let proxy = Proxy::start(shop.port());
    let store = PostgresStore::connect(proxy.reroute(&shop.url))
        .await
        .unwrap();
    let layer = IdempotencyLayer::new(store, Scope::global()).resumable();
    let first = send(layer.lock_timeout(Duration::from_secs(1)))
        .await
        .unwrap();
    let frozen = first.steps.transaction("order", async |step| -> Ended {
        let (mut session, result) = (shop.write("first").await?, step.result("first".to_owned())?);
        session.record(&result).await?;
        proxy.set_mode(test_servers::ProxyMode::Refuse);
        proxy.cut();
        shop.until("SELECT max(lease_end) < now() FROM idempotency_records")
            .await;
        assert_eq!(shop.order(&shop.attempt().await, "second").await, "second");
        session.execute("COMMIT").await.map(|()| result)
    });
    assert!(frozen.await.is_err());
    assert_eq!(shop.orders().await, "second");
}
