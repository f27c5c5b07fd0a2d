//! A store that fails, stalls or loses its reply, at each operation.

use http::StatusCode;
use tokio::time::{Instant, sleep};
use tower_idempotency::{IdempotencyLayer, MemoryStore, OnAbandoned, Scope};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn failed_claim_runs_nothing_and_leaves_the_key_free() {
    for fault in Fault::ALL {
        let store = FaultyStore::default();
        let app = App::charging(store.layer());
        store.set(Operation::Claim, fault);
        let problem = app
            .send(payment())
            .await
            .assert_error(503, "store_unavailable");
        assert!(!problem.to_string().contains("secret-host"));
        assert_eq!(app.starts(), 0);
        store.heal();
        app.send(payment()).await.assert_fresh("charge 1");
    }
}

#[tokio::test(start_paused = true)]
async fn claim_that_lands_after_its_release_does_not_block_the_key() {
    let store = FaultyStore::default();
    let app = App::charging(store.layer().store_timeout(SECOND));
    store.set(Operation::Claim, Fault::Delay(3 * SECOND));
    app.send(payment())
        .await
        .assert_error(503, "store_unavailable");
    store.heal();
    sleep(5 * SECOND).await;
    app.send(payment()).await.assert_fresh("charge 1");
}

#[tokio::test(start_paused = true)]
async fn claim_of_a_released_key_that_lands_late_does_not_block_it() {
    let store = FaultyStore::default();
    let throttled = App::new(store.layer(), async |_, _| StatusCode::TOO_MANY_REQUESTS);
    throttled.send(payment()).await;
    // It takes two writes, and the second is the late one.
    store.set(Operation::Claim, Fault::Delay(3 * SECOND));
    let app = App::charging(store.layer());
    (app.send(payment()).await).assert_error(503, "store_unavailable");
    store.heal();
    sleep(5 * SECOND).await;
    app.send(payment()).await.assert_fresh("charge 1");
}

#[tokio::test(start_paused = true)]
async fn takeover_that_goes_unanswered_leaves_the_key_to_its_owner() {
    for fault in [Fault::LoseReply, Fault::Delay(3 * SECOND)] {
        let store = FaultyStore::default();
        store.set(Operation::Renew, Fault::Fail);
        let first = App::slow(store.layer(), 100 * SECOND)
            .begin(payment())
            .await;
        sleep(40 * SECOND).await;

        let link = store.another_link();
        let rival = App::charging(link.layer().on_abandoned(OnAbandoned::Rerun));
        // Its first write only finds the record.
        link.set(Operation::Claim, Fault::Delay(3 * SECOND));
        let retry = rival.begin(payment()).await;
        link.set(Operation::Claim, fault);
        retry.await.unwrap().assert_error(503, "store_unavailable");
        assert_eq!(link.count(Operation::Claim), 2);
        link.heal();
        first.await.unwrap().assert_fresh("charge 1");
        rival.send(payment()).await.assert_replay("charge 1");
        assert_eq!(rival.starts(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn write_that_the_store_sent_twice_is_made_again_and_changes_nothing() {
    let store = FaultyStore::default();
    store.set_for_all(Fault::Resend);
    let app = App::slow(store.layer(), 7 * SECOND);
    app.send(payment()).await.assert_fresh("charge 1");
    {
        use Operation::*;
        assert_eq!(
            store.calls(),
            [Claim, Claim, Renew, Renew, Complete, Complete]
        );
    }
    app.send(payment()).await.assert_replay("charge 1");
}

#[tokio::test(start_paused = true)]
async fn renewal_that_overtakes_the_completion_does_not_defeat_it() {
    let store = FaultyStore::default();
    store.set(Operation::Complete, Fault::Delay(2 * SECOND));
    let app = App::slow(store.layer(), 5 * SECOND);
    app.send(payment()).await.assert_fresh("charge 1");
    {
        use Operation::*;
        assert_eq!(store.calls(), [Claim, Complete, Renew, Complete]);
    }
    let other = App::charging(store.other_process());
    other.send(payment()).await.assert_replay("charge 1");
}

#[tokio::test(start_paused = true)]
async fn request_that_never_ran_is_not_called_unknown_after_a_long_outage() {
    let store = FaultyStore::default();
    let app = App::charging(store.layer());
    store.cut_off();
    store.set(Operation::Claim, Fault::LoseReply);
    app.send(payment())
        .await
        .assert_error(503, "store_unavailable");
    sleep(100 * SECOND).await;
    store.heal();
    app.send(payment())
        .await
        .assert_error(409, "request_in_progress");
    sleep(2 * SECOND).await;
    app.send(payment()).await.assert_fresh("charge 1");
}

#[tokio::test(start_paused = true)]
async fn failed_completion_still_answers_and_is_retried() {
    for fault in Fault::ALL {
        let store = FaultyStore::default();
        let app = App::charging(store.layer());
        let other = App::charging(store.other_process());
        store.set(Operation::Complete, fault);
        let started = Instant::now();
        app.send(payment()).await.assert_fresh("charge 1");
        assert_eq!(started.elapsed().as_secs(), 5, "{fault:?}");
        sleep(100 * SECOND).await;
        let meanwhile = other.send(payment()).await;
        assert!(
            meanwhile.status == 409 || meanwhile.is_replay(),
            "{meanwhile:?}"
        );
        store.heal();
        sleep(7 * SECOND).await;
        other.send(payment()).await.assert_replay("charge 1");
        assert_eq!((app.starts(), other.starts()), (1, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn response_waits_out_a_brief_failure_so_that_its_retry_replays() {
    let store = FaultyStore::default();
    let app = App::charging(store.layer());
    store.set(Operation::Complete, Fault::Fail);
    let first = app.begin(payment()).await;
    store.heal();
    first.await.unwrap();
    app.send(payment()).await.assert_replay("charge 1");
}

#[tokio::test(start_paused = true)]
async fn failed_release_still_answers_and_is_retried() {
    for fault in Fault::ALL {
        let store = FaultyStore::default();
        let app = App::new(store.layer(), async |_, _| StatusCode::TOO_MANY_REQUESTS);
        store.set(Operation::Release, fault);
        assert_eq!(app.send(payment()).await.status, 429);
        sleep(100 * SECOND).await;
        store.heal();
        sleep(7 * SECOND).await;
        assert_eq!(app.send(payment()).await.status, 429);
        assert_eq!(app.starts(), 2);
    }
}

#[tokio::test(start_paused = true)]
async fn failed_renewals_cause_no_second_run() {
    for fault in Fault::ALL {
        let store = FaultyStore::default();
        let app = App::slow(store.layer(), 100 * SECOND);
        let other = App::charging(store.other_process());
        store.set(Operation::Renew, fault);
        let first = app.begin(payment()).await;
        sleep(50 * SECOND).await;
        match fault {
            Fault::LoseReply => other
                .send(payment())
                .await
                .assert_error(409, "request_in_progress"),
            _ => other
                .send(payment())
                .await
                .assert_error(500, "outcome_unknown"),
        };
        first.await.unwrap().assert_fresh("charge 1");
        other.send(payment()).await.assert_replay("charge 1");
        assert_eq!((app.starts(), other.starts()), (1, 0));
    }
}

#[tokio::test(start_paused = true)]
async fn renewals_that_land_after_their_timeout_keep_the_lease() {
    for delay in [SECOND * 11 / 2, 8 * SECOND] {
        let store = FaultyStore::default();
        store.set(Operation::Renew, Fault::Delay(delay));
        let first = App::slow(store.layer(), 100 * SECOND)
            .begin(payment())
            .await;
        let rival = App::charging(store.other_process().on_abandoned(OnAbandoned::Rerun));
        for _ in 0..99 {
            sleep(SECOND).await;
            (rival.send(payment()).await).assert_error(409, "request_in_progress");
        }
        first.await.unwrap().assert_fresh("charge 1");
        rival.send(payment()).await.assert_replay("charge 1");
    }
}

/// Each renewal changes the version that the completion expects.
#[tokio::test(start_paused = true)]
async fn a_completion_that_is_slower_than_the_renewals_lands_between_them() {
    let store = FaultyStore::default();
    store.set(Operation::Complete, Fault::Delay(SECOND * 3 / 10));
    let first = App::slow(store.layer().lock_timeout(SECOND), SECOND)
        .begin(payment())
        .await;
    let rival = store.other_process().on_abandoned(OnAbandoned::Rerun);
    let rival = App::charging(rival.wait_for(3 * SECOND));
    rival.send(payment()).await.assert_replay("charge 1");
    first.await.unwrap().assert_fresh("charge 1");
}

#[tokio::test(start_paused = true)]
async fn route_can_choose_to_run_unprotected() {
    for fault in Fault::ALL {
        let store = FaultyStore::default();
        let app = App::charging(store.layer().run_unprotected_when_store_is_down(true));
        store.set(Operation::Claim, fault);
        app.send(payment()).await.assert_fresh("charge 1");
        store.heal();
        app.send(payment()).await.assert_fresh("charge 2");
        app.send(payment()).await.assert_replay("charge 2");
    }
}

#[tokio::test(start_paused = true)]
async fn long_outage_stops_sending_claims_rather_than_queue_releases_without_end() {
    let store = FaultyStore::default();
    let app = App::charging(store.layer());
    store.cut_off();
    for key in 0..10_050 {
        assert_eq!(
            app.head(keyed(&key.to_string()).with("")).await.status(),
            503
        );
    }
    assert_eq!(store.count(Operation::Claim), 10_000);
    store.heal();
    sleep(2 * SECOND).await;
    app.send(payment()).await.assert_fresh("charge 1");
}

#[tokio::test]
async fn full_store_refuses_new_keys_and_replays_old_ones() {
    let store = MemoryStore::new().max_bytes(1);
    let app = App::charging(IdempotencyLayer::new(store.clone(), Scope::global()));
    app.send(payment()).await.assert_fresh("charge 1");
    let used = store.used_bytes();
    app.send(keyed("new").with(""))
        .await
        .assert_error(503, "store_unavailable");
    app.send(payment()).await.assert_replay("charge 1");
    assert_eq!((app.starts(), store.used_bytes()), (1, used));
}

#[tokio::test(start_paused = true)]
async fn backlog_does_not_make_an_unprotected_route_run_a_completed_key() {
    let store = FaultyStore::default();
    let app = App::charging(store.layer().run_unprotected_when_store_is_down(true));
    app.send(payment()).await.assert_fresh("charge 1");
    store.cut_off();
    for key in 0..10_050 {
        assert_eq!(
            app.head(keyed(&key.to_string()).with("")).await.status(),
            201
        );
    }
    assert_eq!(store.count(Operation::Release), 10_000);
    store.heal();
    app.send(payment()).await.assert_replay("charge 1");
}

#[tokio::test(start_paused = true)]
async fn completion_that_never_lands_ends_as_unknown_rather_than_running_for_ever() {
    let store = FaultyStore::default();
    let app = App::charging(store.layer().max_run_time(60 * SECOND));
    store.set(Operation::Complete, Fault::Fail);
    app.send(payment()).await.assert_fresh("charge 1");
    sleep(100 * SECOND).await;
    app.send(payment())
        .await
        .assert_error(500, "outcome_unknown");
}

#[tokio::test(start_paused = true)]
async fn backlog_clears_at_the_speed_of_a_slow_store() {
    let store = FaultyStore::default();
    let layer = store.layer().lock_timeout(SECOND).store_timeout(SECOND / 2);
    let app = App::charging(layer.clone());
    store.cut_off();
    for key in 0..1000 {
        app.head(keyed(&key.to_string()).with("")).await;
        sleep(SECOND / 1000).await;
    }
    for operation in [Operation::Renew, Operation::Release] {
        store.set(operation, Fault::Queue(SECOND / 100));
    }
    // A thousand releases of 10 ms each.
    tokio::time::timeout(12 * SECOND, layer.drain())
        .await
        .unwrap();
}

#[tokio::test(start_paused = true)]
async fn unprotected_route_keeps_no_more_completions_than_the_backlog_holds() {
    let store = FaultyStore::default();
    let layer = store.layer().run_unprotected_when_store_is_down(true);
    let layer = layer.store_timeout(SECOND / 100).max_in_flight(20_000);
    let app = App::charging(layer.clone());
    store.set(Operation::Complete, Fault::Fail);
    for keys in [0..10_000, 10_000..10_050] {
        let send = async |key: u32| app.head(keyed(&key.to_string()).with("")).await;
        futures_util::future::join_all(keys.map(send)).await;
    }
    store.heal();
    layer.drain().await;
    sleep(60 * SECOND).await;

    let other = App::charging(store.other_process());
    let retry = async |key| other.send(keyed(key).with("")).await;
    retry("0").await.assert_replay("charge 1");
    retry("10049").await.assert_error(500, "outcome_unknown");
    assert_eq!((app.starts(), other.starts()), (10_050, 0));
}

#[tokio::test(start_paused = true)]
async fn backlog_of_large_responses_stops_claims_at_256_mebibytes() {
    let store = FaultyStore::default();
    let layer = store.layer().max_response_body(64 << 20);
    let app = App::new(layer, async |_, _| vec![0_u8; 64 << 20]);
    store.set(Operation::Complete, Fault::Fail);
    for (key, status) in [("a", 200), ("b", 200), ("c", 200), ("d", 200), ("e", 503)] {
        assert_eq!(app.head(keyed(key).with("")).await.status(), status);
    }
    assert_eq!(app.starts(), 4);
}
