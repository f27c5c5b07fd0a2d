use tower::BoxError;
use tower_idempotency::store::{Filter, KeyState, StoreAdmin};
use tower_idempotency::{ErrorCode, Keep, StepError, StepResult};

use crate::shop::{Shop, commit, send};

type Ended = Result<StepResult<String>, BoxError>;

#[tokio::test]
async fn a_step_that_committed_gives_its_result_to_the_next_attempt() {
    let test = async |shop: &Shop| {
        let first = shop.attempt().await;
        assert_eq!(shop.order(&first, "first").await, "first");
        assert_eq!(first.end(502).await, 502);
        let second = shop.attempt().await;
        assert_eq!(shop.order(&second, "second").await, "first");
        assert_eq!((second.end(201).await, shop.answer().await.0), (201, 201));
        assert_eq!(shop.orders().await, "first");
    };
    Shop::open().await.in_every_way(test).await;
}

#[tokio::test]
async fn a_step_that_fails_after_its_statement_runs_again_unless_it_had_committed() {
    for (ending, survivor) in [("ROLLBACK", "second"), ("COMMIT", "first")] {
        let test = async |shop: &Shop| {
            let first = shop.attempt().await;
            let failed = first.steps.transaction("order", async |step| -> Ended {
                let mut session = shop.write("first").await?;
                session.record(&step.result("first".to_owned())?).await?;
                session.execute(ending).await?;
                Err("on purpose".into())
            });
            assert_eq!(failed.await.unwrap_err().to_string(), "on purpose");
            first.end(502).await;
            assert_eq!(shop.order(&shop.attempt().await, "second").await, survivor);
            assert_eq!(shop.orders().await, survivor);
        };
        Shop::open().await.in_every_way(test).await;
    }
}

#[tokio::test]
async fn a_closure_may_try_its_transaction_again_but_commits_it_once() {
    let test = async |shop: &Shop| {
        let attempt = shop.attempt().await;
        let order = attempt.steps.transaction("order", async |step| -> Ended {
            let mut lost = shop.write("lost").await?;
            lost.record(&step.result("lost".to_owned())?).await?;
            lost.execute("ROLLBACK").await?;
            let result = commit(shop.write("kept").await?, &step, "kept").await;
            assert!(
                commit(shop.write("again").await?, &step, "again")
                    .await
                    .is_err()
            );
            result
        });
        assert_eq!(
            (order.await.unwrap(), shop.orders().await),
            ("kept".into(), "kept".into())
        );
    };
    Shop::open().await.in_every_way(test).await;
}

#[tokio::test]
async fn ok_without_the_statement_fails_the_key_for_good() {
    let shop = Shop::open().await;
    let attempt = shop.attempt().await;
    let order = attempt.steps.transaction("order", async |step| -> Ended {
        shop.write("alone").await?.execute("COMMIT").await?;
        Ok(step.result("alone".to_owned())?)
    });
    let error = order.await.unwrap_err().downcast::<StepError>().unwrap();
    assert_eq!(error.code(), ErrorCode::HandlerFailed);
    assert!(error.to_string().contains("did not commit"), "{error}");
    let next = attempt
        .steps
        .run("charge", async |_| Ok::<_, StepError>(()));
    assert!(next.await.is_err());
    assert_eq!(attempt.end(201).await, 500);
    assert!(shop.answer().await.1.contains("handler_failed"));
    // Its half-done work stays in sight, and for longer than a response would.
    let unfinished = Filter::new().with_state(KeyState::Abandoned);
    let entries = shop.store.list(&unfinished, None).await.unwrap().entries;
    let kept_for = entries[0]
        .expires_at
        .duration_since(entries[0].claimed_at)
        .unwrap();
    assert!(kept_for >= std::time::Duration::from_hours(30 * 24));
}

#[tokio::test]
async fn a_step_that_is_dropped_once_its_statement_was_missed_still_fails_the_key() {
    let shop = Shop::open().await;
    let attempt = shop.attempt().await;
    // It holds up the renewal by which the step learns whether the key is still its own.
    let mut blocker = shop.write("blocker").await.unwrap();
    let lock = "SELECT FROM idempotency_records FOR NO KEY UPDATE";
    blocker.execute(lock).await.unwrap();
    let order = attempt.steps.transaction("order", async |step| -> Ended {
        shop.write("alone").await?.execute("COMMIT").await?;
        Ok(step.result("alone".to_owned())?)
    });
    let is_held_up = "SELECT count(*) > 0 FROM pg_stat_activity \
        WHERE datname = current_database() AND wait_event_type = 'Lock'";
    tokio::select! {
        _ = order => panic!("the renewal did not wait"),
        () = async { while shop.select(is_held_up).await != "true" {} } => {}
    }
    blocker.execute("ROLLBACK").await.unwrap();
    attempt.end(502).await;
    assert!(shop.answer().await.1.contains("handler_failed"));
    assert_eq!(shop.orders().await, "alone");
}

#[tokio::test]
async fn a_commit_is_not_called_a_failure_when_another_attempt_has_finished_the_request() {
    let shop = Shop::open().await;
    let attempt = async || {
        let layer = shop.layer().namespace("shop").keep_request(Keep::new());
        send(layer).await.unwrap()
    };
    let frozen = attempt().await;
    let order = frozen.steps.transaction("order", async |step| -> Ended {
        let result = commit(shop.write("first").await?, &step, "first").await?;
        shop.let_the_lease_lapse().await;
        let next = attempt().await;
        assert_eq!(shop.order(&next, "second").await, "first");
        assert_eq!(next.end(201).await, 201);
        Ok(result)
    });
    let error = order.await.unwrap_err().downcast::<StepError>().unwrap();
    assert_eq!(error.code(), ErrorCode::StoreUnavailable, "{error}");
    assert_eq!(frozen.end(500).await, 201);
    assert_eq!(shop.orders().await, "first");
}

#[tokio::test]
async fn a_name_and_a_result_stay_text() {
    let (shop, text) = (
        Shop::open().await,
        "'); DROP TABLE orders; -- $1 \0 \\x \"é\" ?",
    );
    for ending in [502, 201] {
        let attempt = shop.attempt().await;
        let order = attempt.steps.transaction(text, async |step| {
            commit(shop.write("one").await?, &step, text).await
        });
        assert_eq!(order.await.unwrap(), text);
        attempt.end(ending).await;
    }
    assert_eq!(shop.orders().await, "one");
}

#[tokio::test]
async fn with_a_pool_a_step_commits_once_and_rolls_back_after_an_err() {
    let shop = Shop::open().await;
    let pool = sqlx::PgPool::connect_lazy_with(crate::session::fit(shop.url.parse().unwrap()));
    for (name, expected) in [
        ("failed", None),
        ("kept", Some("kept")),
        ("late", Some("kept")),
    ] {
        let attempt = shop.attempt().await;
        let (steps, pool, name) = (attempt.steps.clone(), pool.clone(), name.to_owned());
        // In a task, since a handler's future must be `Send` although the closure borrows.
        let order = tokio::spawn(async move {
            let order = steps.transaction_on("order", &pool, async |tx| {
                let insert = sqlx::query("INSERT INTO orders VALUES ($1)").bind(&name);
                insert.execute(&mut *tx).await?;
                let result = (name != "failed").then(|| (name.clone(), Some(())));
                result.ok_or(BoxError::from("on purpose"))
            });
            order.await.ok()
        });
        let expected = expected.map(|name| (name.to_owned(), Some(())));
        assert_eq!(order.await.unwrap(), expected);
        attempt.end(502).await;
    }
    assert_eq!(shop.orders().await, "kept");
}

#[tokio::test]
async fn a_step_that_committed_does_not_run_again_after_the_ttl() {
    let (shop, moment) = (Shop::open().await, std::time::Duration::from_millis(1));
    for name in ["first", "second"] {
        let attempt = crate::shop::send(shop.layer().ttl(moment)).await.unwrap();
        assert_eq!(shop.order(&attempt, name).await, "first");
        attempt.end(502).await;
        tokio::time::sleep(10 * moment).await;
    }
    let is_kept = "SELECT expires_at > now() + interval '29 days' FROM idempotency_records";
    assert_eq!(
        (shop.select(is_kept).await, shop.orders().await),
        ("true".into(), "first".into())
    );
}
