//! Jobs that nobody polls, as in a `buffer_unordered` whose loop body awaits.

use std::{collections::HashMap, pin::pin, sync::Arc};

use futures_util::{FutureExt, StreamExt, stream};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tower::BoxError;
use tower_idempotency::{ErrorCode::*, OnAbandoned, job::Job, store::KeyState};

use crate::{
    support::{Fault, Operation, SECOND, settle_down},
    *,
};

const JOBS: usize = 128;
const MILLI: Duration = Duration::from_millis(1);

/// A call has the one connection for this long, so a call that stood still would stop all others.
const SLOW: Fault = Fault::Queue(MILLI);

/// How often each key's job and its two steps have started, in any process.
#[derive(Clone, Default)]
struct Orders(Arc<Mutex<HashMap<String, [usize; 3]>>>);

impl Orders {
    /// `time` passes between the steps.
    async fn ship(
        &self,
        jobs: &Jobs,
        key: &str,
        time: Duration,
    ) -> Result<bool, Option<ErrorCode>> {
        let start = |part: usize| {
            self.0.lock().entry(key.to_owned()).or_default()[part] += 1;
            Ok::<_, BoxError>(())
        };
        let job = async |job: Job| {
            start(0)?;
            job.steps().run("charge", async |_| start(1)).await?;
            if !time.is_zero() {
                sleep(time).await;
            }
            job.steps()
                .once("receipt", async |_| start(2))
                .await?
                .known()?;
            Ok::<_, BoxError>(())
        };
        let ran = jobs.run(key, "", job).await;
        ran.map(|ran| ran.replayed()).map_err(|error| error.code())
    }
}

/// Polls the jobs for `polled_for`, and then not for 40 s, which is longer than a lease. Returns the
/// calls that the store had got when they were parked.
async fn park(slow_down: impl FnOnce(&FaultyStore), polled_for: Duration) -> Vec<Operation> {
    let (store, orders) = (FaultyStore::default(), Orders::default());
    let (jobs, rival) = (store.jobs().resumable(), store.other_consumer().resumable());
    let long = tokio::spawn({
        let (orders, jobs) = (orders.clone(), jobs.clone());
        async move { orders.ship(&jobs, "long", 50 * SECOND).await }
    });
    settle_down().await;
    slow_down(&store);
    let before = store.calls().len();

    let keys = Vec::from_iter((0..JOBS).map(|key| key.to_string()));
    let shipping = stream::iter(&keys).map(|key| orders.ship(&jobs, key, Duration::ZERO));
    let (mut shipping, mut ended) = (shipping.buffer_unordered(JOBS), Vec::new());
    let consume = async {
        while let Some(end) = shipping.next().await {
            ended.push(end);
        }
    };
    assert!(timeout(polled_for, consume).await.is_err());
    let calls = store.calls().split_off(before);

    for second in 0..40 {
        let (next, key) = (Instant::now() + SECOND, format!("bystander {second}"));
        let bystander = timeout(2 * SECOND, orders.ship(&jobs, &key, Duration::ZERO));
        assert_eq!(bystander.await, Ok(Ok(false)), "{key}");
        let duplicate = orders.ship(&rival, "long", Duration::ZERO).await;
        assert_eq!(duplicate, Err(Some(RequestInProgress)));
        tokio::time::sleep_until(next).await;
    }
    for key in &keys {
        let duplicate = orders.ship(&rival, key, Duration::ZERO).await;
        assert!(
            matches!(duplicate, Ok(true) | Err(Some(RequestInProgress))),
            "{key}: {duplicate:?}"
        );
    }

    ended.extend(shipping.collect::<Vec<_>>().await);
    assert_eq!(ended, [Ok(false); JOBS]);
    assert_eq!(long.await.unwrap(), Ok(false));
    let starts = orders.0.lock();
    assert_eq!(starts.len(), JOBS + 41);
    assert!(
        starts.values().all(|starts| *starts == [1; 3]),
        "{starts:?}"
    );
    calls
}

#[tokio::test(start_paused = true)]
async fn jobs_parked_in_a_call_or_before_their_turn_hold_up_nothing_and_run_once() {
    for operation in [Operation::Claim, Operation::Step, Operation::Complete] {
        let calls = park(|store| store.set(operation, SLOW), MILLI).await;
        let sent = |wanted| calls.iter().filter(|call| **call == wanted).count();
        assert!(operation == Operation::Claim || sent(Operation::Claim) == JOBS);
        // Some were with the store, and the others were waiting for their turn.
        assert!((1..JOBS).contains(&sent(operation)), "{operation:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn jobs_parked_at_any_moment_hold_up_nothing_and_run_once() {
    // Five calls each take 640 ms in all.
    for millis in (1..640).step_by(53) {
        park(|store| store.set_for_all(SLOW), millis * MILLI).await;
    }
}

/// Claims the usual key, and is dropped after the store's answer, with no poll in between.
async fn drop_after_its_claim(store: &FaultyStore, jobs: &Jobs, attempt: u32) {
    store.set(Operation::Claim, Fault::SlowReply(SECOND));
    let starts = Starts::default();
    {
        let mut job = pin!(starts.deliver(jobs));
        assert!(job.as_mut().now_or_never().is_none());
        sleep(40 * SECOND).await;
        let record = store.only_entry().await.record;
        assert_eq!(
            (record.state(), record.attempt()),
            (KeyState::Running, attempt)
        );
    }
    timeout(MILLI, jobs.drain()).await.unwrap();
    assert_eq!(starts.count(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_job_that_is_dropped_before_it_hears_of_its_claim_frees_its_key() {
    for set_up in [std::convert::identity, Jobs::resumable] {
        let store = FaultyStore::default();
        drop_after_its_claim(&store, &set_up(store.jobs()), 1).await;
        let consumer = store.other_consumer();
        let another = consumer.run("k", "another payload", async |job: Job| Ok(job.attempt()));
        assert_eq!(value(another.await), (1, false));
    }
}

#[tokio::test(start_paused = true)]
async fn a_job_that_is_dropped_before_it_hears_of_its_takeover_leaves_the_key_abandoned() {
    let (store, starts) = (FaultyStore::default(), Starts::default());
    starts.begin(&store.other_consumer(), SECOND).await.abort();
    sleep(40 * SECOND).await;
    drop_after_its_claim(&store, &store.jobs().on_abandoned(OnAbandoned::Rerun), 2).await;
    assert_eq!(
        code(starts.deliver(&store.other_consumer()).await),
        OutcomeUnknown
    );
    assert_eq!(store.only_entry().await.record.attempt(), 1);
}
