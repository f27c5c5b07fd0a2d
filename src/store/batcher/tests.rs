use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use futures_util::future::{join, join_all};
use tokio::{
    runtime::Builder,
    time::{sleep, timeout},
};

use super::*;

const ONE_AT_ONCE: Limits = Limits {
    batches_at_once: 1,
    calls_per_batch: 4,
    drops_unwanted: false,
};
const TWO_AT_ONCE: Limits = Limits {
    batches_at_once: 2,
    ..ONE_AT_ONCE
};
const SECOND: Duration = Duration::from_secs(1);

/// Answers each call with its whole batch, after a second.
fn echo(limits: Limits) -> Batcher<usize, Vec<usize>> {
    Batcher::new(limits, async |calls: Vec<usize>| {
        sleep(SECOND).await;
        Ok(calls.iter().map(|_| Ok(calls.clone())).collect())
    })
}

/// The batches of calls that come together and have these sizes.
async fn batches(sizes: &[usize]) -> Vec<Vec<usize>> {
    let batcher = echo(ONE_AT_ONCE);
    let calls = (sizes.iter().enumerate()).map(|(call, size)| batcher.submit(call, *size));
    let mut batches: Vec<_> = (join_all(calls).await.into_iter())
        .map(Result::unwrap)
        .collect();
    batches.dedup();
    batches
}

/// When each call is answered, if call `n` comes after `arrivals[n]`.
async fn answer_times(limits: Limits, arrivals: &[Duration]) -> Vec<Duration> {
    let (batcher, start) = (echo(limits), Instant::now());
    let calls = arrivals.iter().map(async |arrival| {
        sleep(*arrival).await;
        batcher.submit(0, 0).await.unwrap();
        start.elapsed()
    });
    join_all(calls).await
}

#[tokio::test(start_paused = true)]
async fn a_call_to_an_idle_batcher_waits_for_nothing() {
    let times = answer_times(TWO_AT_ONCE, &[Duration::ZERO, 2 * SECOND]).await;
    assert_eq!(times, [SECOND, 3 * SECOND]);
}

#[tokio::test(start_paused = true)]
async fn a_slow_batch_holds_the_next_back_only_briefly_while_there_is_room() {
    let arrivals = [Duration::ZERO, SECOND / 4, SECOND / 2];
    let times = answer_times(TWO_AT_ONCE, &arrivals).await;
    assert_eq!(times, [SECOND, SECOND / 4 + GATHERING + SECOND, 2 * SECOND]);
}

#[tokio::test(start_paused = true)]
async fn a_full_batch_does_not_gather() {
    let late = SECOND / 4;
    let times = answer_times(TWO_AT_ONCE, &[Duration::ZERO, late, late, late, late]).await;
    assert_eq!(times[1..], [late + SECOND; 4]);
}

#[tokio::test(start_paused = true)]
async fn a_batch_is_bounded_by_count() {
    assert_eq!(batches(&[1; 6]).await, [vec![0, 1, 2, 3], vec![4, 5]]);
}

#[tokio::test(start_paused = true)]
async fn a_batch_is_bounded_by_bytes_and_a_larger_call_goes_alone() {
    let half = BATCH_BYTES / 2;
    let batches = batches(&[half, half, 1, 3 * half, 1]).await;
    assert_eq!(batches, [vec![0, 1], vec![2], vec![3], vec![4]]);
}

#[tokio::test(start_paused = true)]
async fn calls_that_were_given_up_are_neither_sent_nor_kept() {
    let batcher = echo(ONE_AT_ONCE);
    let later = async {
        sleep(SECOND / 10).await;
        for call in 1..100 {
            let given_up = timeout(SECOND / 1000, batcher.submit(call, 1)).await;
            assert!(given_up.is_err());
        }
        assert_eq!(batcher.shared.queue.lock().waiting.len(), 1);
        batcher.submit(100, 1).await.unwrap()
    };
    assert_eq!(join(batcher.submit(0, 1), later).await.1, [100]);
}

#[tokio::test(start_paused = true)]
async fn a_batch_that_nobody_wants_is_dropped_only_if_the_limits_say_so() {
    for (drops_unwanted, patience, expected) in [(false, 1, 1), (true, 1, 0), (true, 20, 1)] {
        let finished = Arc::new(AtomicUsize::new(0));
        let (count, limits) = (
            Arc::clone(&finished),
            Limits {
                drops_unwanted,
                ..ONE_AT_ONCE
            },
        );
        let batcher = Batcher::new(limits, move |_: Vec<()>| {
            let count = Arc::clone(&count);
            sleep(SECOND).map(move |()| Ok(vec![Ok(count.fetch_add(1, SeqCst))]))
        });
        let call = |tenths: u32| timeout(SECOND / 10 * tenths, batcher.submit((), 0));
        let _ = join(call(1), call(patience)).await;
        sleep(2 * SECOND).await;
        assert_eq!(finished.load(SeqCst), expected);
    }
}

#[test]
fn a_batcher_outlives_the_runtime_of_its_calls() {
    let batcher = echo(ONE_AT_ONCE);
    let runtime = || {
        let mut builder = Builder::new_current_thread();
        builder.enable_time().start_paused(true).build().unwrap()
    };
    let cut_off = runtime().block_on(async { timeout(SECOND / 2, batcher.submit(0, 0)).await });
    assert!(cut_off.is_err());
    assert_eq!(runtime().block_on(batcher.submit(1, 0)).unwrap(), [1]);
}

#[tokio::test(start_paused = true)]
async fn a_slow_server_gets_even_batches() {
    let batcher = echo(TWO_AT_ONCE);
    let callers = (0..4).map(async |call| {
        let mut sizes = Vec::new();
        for _ in 0..3 {
            sizes.push(batcher.submit(call, 0).await.unwrap().len());
        }
        sizes
    });
    // One more call keeps the batcher from going idle, and so from forgetting.
    let late = async {
        sleep(SECOND / 2).await;
        batcher.submit(4, 0).await.unwrap()
    };
    let (sizes, _) = join(join_all(callers), late).await;
    assert_eq!(sizes[0][..2], [4, 3]);
}
