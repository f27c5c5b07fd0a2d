//! More requests than the store can take. Time is paused, so its speed is exact.

use std::time::Duration;

use futures_util::future::join_all;
use tokio::{
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};
use tower_idempotency::OnAbandoned;

use crate::support::*;

const MILLI: Duration = Duration::from_millis(1);

/// A store that takes a call every 5 ms, and so 100 new keys a second.
fn slow_store() -> FaultyStore {
    let store = FaultyStore::default();
    store.set_for_all(Fault::Queue(5 * MILLI));
    store
}

/// Sends the keys 0, 1, 2… at 1,000 a second, and gives each answer with the time that it took.
async fn flood(app: &App, seconds: u32) -> Vec<(Answer, Duration)> {
    let mut tasks = Vec::new();
    for key in 0..seconds * 1000 {
        let (app, sent) = (app.clone(), Instant::now());
        let request = keyed(&key.to_string()).with("");
        tasks.push(tokio::spawn(async move {
            (app.send(request).await, sent.elapsed())
        }));
        sleep(MILLI).await;
    }
    join_all(tasks)
        .await
        .into_iter()
        .map(Result::unwrap)
        .collect()
}

fn spawn_many(app: &App, count: usize, body: &'static str) -> Vec<JoinHandle<Answer>> {
    let spawn = |app: App| tokio::spawn(async move { app.send(keyed("k").with(body)).await });
    (0..count).map(|_| spawn(app.clone())).collect()
}

#[tokio::test(start_paused = true)]
async fn ten_times_the_capacity_keeps_the_store_busy_and_refuses_the_rest_within_a_second() {
    let app = App::charging(slow_store().layer());
    let answers = flood(&app, 10).await;
    assert!(app.starts() > 950, "{}", app.starts());
    for (answer, took) in answers.iter().filter(|(answer, _)| answer.status != 201) {
        answer.assert_error(503, "overloaded");
        assert!(*took < SECOND, "{took:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn claim_that_is_refused_for_load_was_never_sent_and_leaves_nothing_to_drain() {
    let store = slow_store();
    let layer = store.layer();
    let app = App::charging(layer.clone());
    flood(&app, 3).await;
    assert_eq!(store.count(Operation::Claim), app.starts());
    assert_eq!(store.count(Operation::Release), 0);
    timeout(MILLI, layer.drain()).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn running_handler_keeps_its_lease_through_a_flood() {
    let store = slow_store();
    let layer = store.layer().lock_timeout(2 * SECOND);
    let slow = App::slow(layer.clone(), 11 * SECOND);
    let rival = store.other_process().on_abandoned(OnAbandoned::Rerun);
    let rival = App::charging(rival.wait_for(60 * SECOND));
    let first = slow.begin(payment()).await;
    sleep(10 * MILLI).await;
    let retry = rival.begin(payment()).await;
    flood(&App::charging(layer), 10).await;
    first.await.unwrap().assert_fresh("charge 1");
    retry.await.unwrap().assert_replay("charge 1");
}

#[tokio::test(start_paused = true)]
async fn renewal_does_not_wait_for_claims_that_are_stuck() {
    let store = FaultyStore::default();
    let layer = store.layer().lock_timeout(SECOND);
    App::slow(layer.clone(), 60 * SECOND).begin(payment()).await;
    store.set(Operation::Claim, Fault::Stall);
    let app = App::charging(layer);
    let rival = App::charging(store.other_process());
    tokio::join!(flood(&app, 1), async {
        sleep(4 * SECOND).await;
        rival
            .send(payment())
            .await
            .assert_error(409, "request_in_progress");
    });
}

#[tokio::test(start_paused = true)]
async fn writes_that_are_stuck_do_not_stop_every_claim() {
    let store = FaultyStore::default();
    let app = App::charging(store.layer());
    app.send(payment()).await;
    store.set(Operation::Complete, Fault::Stall);
    flood(&app, 1).await;
    app.send(payment()).await.assert_replay("charge 1");
}

#[tokio::test(start_paused = true)]
async fn far_store_is_given_as_many_calls_at_once_as_it_can_take() {
    let store = FaultyStore::default();
    for operation in [Operation::Claim, Operation::Complete] {
        store.set(operation, Fault::Delay(150 * MILLI));
    }
    let app = App::charging(store.layer());
    flood(&app, 3).await;
    assert_eq!(app.starts(), 3000);
}

#[tokio::test(start_paused = true)]
async fn silent_store_is_reported_as_unavailable_and_not_as_overload() {
    let store = FaultyStore::default();
    store.set(Operation::Claim, Fault::Stall);
    for (answer, _) in flood(&App::charging(store.layer()), 1).await {
        answer.assert_error(503, "store_unavailable");
    }
}

#[tokio::test(start_paused = true)]
async fn overload_does_not_make_a_route_run_unprotected() {
    let store = slow_store();
    let app = App::charging(store.layer().run_unprotected_when_store_is_down(true));
    flood(&app, 3).await;
    assert_eq!(app.starts(), store.count(Operation::Complete));
}

#[tokio::test(start_paused = true)]
async fn queued_claim_whose_client_left_is_never_sent() {
    let store = FaultyStore::default();
    store.set(Operation::Claim, Fault::Delay(100 * MILLI));
    let app = App::charging(store.layer());
    let others = (0..100).map(async |key| app.send(keyed(&key.to_string()).with("")).await);
    tokio::join!(join_all(others), async {
        settle_down().await;
        app.begin(payment()).await.abort();
    });
    assert_eq!((app.starts(), store.count(Operation::Claim)), (100, 100));
}

#[tokio::test(start_paused = true)]
async fn duplicates_of_a_key_that_runs_in_this_process_cost_the_store_nothing() {
    let store = FaultyStore::default();
    let app = App::slow(store.layer(), SECOND);
    app.begin(payment()).await;
    for _ in 0..100 {
        app.send(payment())
            .await
            .assert_error(409, "request_in_progress");
        app.send(keyed("k").with("other"))
            .await
            .assert_error(422, "key_reused");
    }
    assert_eq!(store.calls(), [Operation::Claim]);
}

#[tokio::test(start_paused = true)]
async fn duplicates_of_a_key_that_runs_elsewhere_cost_under_a_hundred_calls_a_second() {
    for connections in [1, 64] {
        let store = FaultyStore::default();
        App::slow(store.other_process(), 60 * SECOND)
            .begin(payment())
            .await;
        let (app, start) = (App::charging(store.layer()), Instant::now());
        let repeat = async |_| {
            for _ in 0..50 {
                app.send(payment())
                    .await
                    .assert_error(409, "request_in_progress");
            }
        };
        join_all((0..connections).map(repeat)).await;
        let rate = store.calls().len() as f64 / start.elapsed().as_secs_f64();
        assert!(rate < 100.0, "{rate} with {connections} connections");
        assert_eq!(store.count(Operation::Release), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn three_thousand_waiters_share_one_poll() {
    let store = FaultyStore::default();
    store.set(Operation::Claim, Fault::Delay(50 * MILLI));
    App::slow(store.other_process(), 3 * SECOND)
        .begin(payment())
        .await;
    let app = App::charging(store.layer().wait_for(10 * SECOND));
    for waiter in join_all(spawn_many(&app, 3000, "pay")).await {
        waiter.unwrap().assert_replay("charge 1");
    }
    assert!(store.calls().len() < 20, "{:?}", store.calls());
}

#[tokio::test(start_paused = true)]
async fn waiters_on_one_key_leave_room_for_other_keys() {
    let app = App::slow(layer().max_in_flight(100).wait_for(10 * SECOND), SECOND);
    let _waiters = spawn_many(&app, 200, "pay");
    settle_down().await;
    app.send(keyed("other").with(""))
        .await
        .assert_fresh("charge 2");
}

#[tokio::test(start_paused = true)]
async fn retry_of_a_finished_request_is_not_refused_on_an_answer_asked_for_before_it_came() {
    let store = FaultyStore::default();
    let first = App::slow(store.other_process(), SECOND)
        .begin(payment())
        .await;
    store.set(Operation::Claim, Fault::SlowReply(2 * SECOND));
    let app = App::charging(store.layer());
    let early = app.begin(payment()).await;
    first.await.unwrap();
    app.send(payment()).await.assert_replay("charge 1");
    early
        .await
        .unwrap()
        .assert_error(409, "request_in_progress");
}

#[tokio::test(start_paused = true)]
async fn duplicate_that_may_take_over_does_not_settle_for_another_requests_refusal() {
    let store = FaultyStore::default();
    let dead = store.another_link();
    App::slow(dead.layer(), 600 * SECOND).begin(payment()).await;
    dead.cut_off();
    sleep(31 * SECOND).await;
    store.set(Operation::Claim, Fault::Delay(10 * MILLI));
    let app = App::charging(store.layer().on_abandoned(OnAbandoned::Rerun));
    let _changed = spawn_many(&app, 10, "other");
    settle_down().await;
    app.send(payment()).await.assert_fresh("charge 1");
}

#[tokio::test(start_paused = true)]
async fn process_does_not_take_over_its_own_lapsed_lease() {
    let store = FaultyStore::default();
    let app = App::slow(store.layer().on_abandoned(OnAbandoned::Rerun), 100 * SECOND);
    app.begin(payment()).await;
    store.set(Operation::Renew, Fault::Fail);
    sleep(50 * SECOND).await;
    app.send(payment())
        .await
        .assert_error(409, "request_in_progress");
    assert_eq!(app.starts(), 1);
}

#[tokio::test(start_paused = true)]
async fn refused_claim_needs_no_release_and_does_not_hold_up_drain() {
    let store = FaultyStore::default();
    App::slow(store.other_process(), 600 * SECOND)
        .begin(payment())
        .await;
    let layer = store.layer();
    App::charging(layer.clone()).send(payment()).await;
    timeout(MILLI, layer.drain()).await.unwrap();
    sleep(60 * SECOND).await;
    assert_eq!(store.calls(), [Operation::Claim]);
}

#[tokio::test(start_paused = true)]
async fn leases_on_a_shard_that_hangs_do_not_starve_one_on_a_healthy_shard() {
    let store = FaultyStore::default();
    let app = App::slow(store.layer(), 600 * SECOND);
    app.begin(payment()).await;
    for key in 0..500 {
        app.begin(keyed(&format!("hung {key}")).with("")).await;
    }
    store.set(Operation::Renew, Fault::StallFor("hung"));
    let rival = App::charging(store.other_process());
    for _ in 0..300 {
        sleep(SECOND).await;
        rival
            .send(payment())
            .await
            .assert_error(409, "request_in_progress");
    }
}

#[tokio::test(start_paused = true)]
async fn duplicate_does_not_wait_for_ever_on_a_request_that_nobody_polls() {
    let store = FaultyStore::default();
    store.set(Operation::Claim, Fault::Stall);
    let app = App::charging(store.layer());
    let mut parked = std::pin::pin!(app.send(payment()));
    assert!(futures_util::FutureExt::now_or_never(&mut parked).is_none());
    app.send(payment())
        .await
        .assert_error(503, "store_unavailable");
}
