//! A process does not start a key that it is still running, even when the record has gone.

use tokio::time::sleep;
use tower_idempotency::{ErrorCode::*, OnAbandoned::Rerun};

use crate::{
    support::{Fault, Operation, SECOND},
    *,
};

#[tokio::test(start_paused = true)]
async fn a_running_job_is_not_started_again() {
    let rerunning = |jobs: Jobs| jobs.on_abandoned(Rerun);
    for set_up in [std::convert::identity, Jobs::resumable, rerunning] {
        let (store, starts) = (FaultyStore::default(), Starts::default());
        let jobs = set_up(store.jobs());
        let first = starts.begin(&jobs, 100 * SECOND).await;
        store.lose_record().await;
        for _ in 0..19 {
            sleep(5 * SECOND).await;
            assert_eq!(code(starts.deliver(&jobs).await), RequestInProgress);
        }
        let another = jobs.run("k", "another payload", async |_| Ok(starts.start()));
        assert_eq!(code(another.await), KeyReused);
        assert_eq!(value(first.await.unwrap()), (1, false));
        assert_eq!(value(starts.deliver(&jobs).await), (1, true));
    }
}

#[tokio::test(start_paused = true)]
async fn a_job_whose_result_is_not_yet_stored_is_not_started_again() {
    let (store, starts) = (FaultyStore::default(), Starts::default());
    let jobs = store.jobs();
    store.set(Operation::Complete, Fault::Fail);
    assert_eq!(value(starts.deliver(&jobs).await), (1, false));
    store.lose_record().await;
    assert_eq!(code(starts.deliver(&jobs).await), RequestInProgress);
    store.heal();
    sleep(2 * SECOND).await;
    assert_eq!(value(starts.deliver(&jobs).await), (1, true));
}

#[tokio::test(start_paused = true)]
async fn a_running_job_is_not_started_again_unprotected() {
    let (store, starts) = (FaultyStore::default(), Starts::default());
    let jobs = store.jobs().run_unprotected_when_store_is_down(true);
    starts.begin(&jobs, 100 * SECOND).await;
    store.cut_off();
    sleep(40 * SECOND).await;
    assert_eq!(code(starts.deliver(&jobs).await), StoreUnavailable);
}

#[cfg(feature = "redis")]
#[tokio::test]
async fn a_running_job_is_not_started_again_after_flushall() {
    let server = test_servers::Redis::start();
    let store = tower_idempotency::RedisStore::connect(server.url());
    let jobs = Jobs::new(store.await.unwrap(), "orders").lock_timeout(SECOND);
    let starts = Starts::default();
    let job = async |_| {
        server.cli(&["FLUSHALL"]);
        // After this its lease has lapsed, whether or not a renewal has been refused.
        sleep(SECOND).await;
        assert_eq!(code(starts.deliver(&jobs).await), RequestInProgress);
        Ok(7)
    };
    assert_eq!(value(jobs.run("k", "pay", job).await), (7, false));
    assert_eq!(value(starts.deliver(&jobs).await), (7, true));
}
