use std::{
    collections::HashSet,
    time::{Duration, SystemTime},
};

use tokio::time::Instant;

use crate::script::{Script, Step, delivery, layer, payment};

fn busy(retry_after: &str) -> Step {
    Step::status(503).header("retry-after", retry_after)
}

async fn pause_after(step: Step) -> u128 {
    let script = Script::new([step]);
    script.pay().await.unwrap();
    script.pauses()[0].as_millis()
}

#[tokio::test(start_paused = true)]
async fn pauses_double_up_to_the_maximum_and_keep_their_jitter() {
    let script = Script::new((0..40).map(|_| Step::Fail));
    let layer = layer()
        .backoff(Duration::from_secs(1), Duration::from_secs(8))
        .max_attempts(u32::MAX)
        .attempt_timeout(Duration::MAX)
        .total_timeout(Duration::MAX);

    script.send(layer, payment()).await.unwrap();

    let pauses = script.pauses();
    assert_eq!(pauses.len(), 40);
    for (index, pause) in pauses.iter().enumerate() {
        let full = Duration::from_secs(1 << index.min(3));
        assert!((full / 2..=full).contains(pause), "{index}: {pause:?}");
    }
    assert!(HashSet::<_>::from_iter(&pauses[3..]).len() > 10);
}

#[tokio::test(start_paused = true)]
async fn retry_after_in_seconds_outranks_the_maximum_pause() {
    assert!((60_000..=60_100).contains(&pause_after(busy("60")).await));
}

#[tokio::test(start_paused = true)]
async fn retry_after_as_a_date_is_read_on_the_servers_clock() {
    let step =
        busy("Sun, 06 Nov 1994 08:49:37 GMT").header("date", "Sun, 06 Nov 1994 08:49:30 GMT");

    assert!((7_000..=7_100).contains(&pause_after(step).await));
}

#[tokio::test(start_paused = true)]
async fn retry_after_as_a_date_is_read_on_our_clock_when_the_server_sends_none() {
    let date = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(100));

    assert!((50_000..=100_100).contains(&pause_after(busy(&date)).await));
}

#[tokio::test(start_paused = true)]
async fn a_past_or_malformed_retry_after_leaves_the_usual_pause() {
    for value in ["0", "-1", "", "soon", "Sun, 06 Nov 1994 08:49:37 GMT"] {
        let pause = pause_after(busy(value)).await;
        assert!((100..=200).contains(&pause), "{value:?}: {pause}");
    }
}

#[tokio::test(start_paused = true)]
async fn retry_after_beyond_the_total_timeout_returns_the_response_at_once() {
    let (huge, far) = ("9".repeat(40), "Fri, 31 Dec 9999 23:59:59 GMT");
    for value in ["120", &huge, far] {
        let started = Instant::now();

        let response = Script::new([busy(value)]).pay().await.unwrap();

        assert_eq!(started.elapsed(), Duration::ZERO);
        assert_eq!(response.headers()["retry-after"], value);
        assert!(delivery(&response).gave_up());
    }
}

#[tokio::test(start_paused = true)]
async fn the_default_attempts_outlast_two_default_leases() {
    for _ in 0..200 {
        let script = Script::new((0..100).map(|_| Step::Fail));

        script.pay().await.unwrap_err();

        assert!(script.pauses().iter().sum::<Duration>() > Duration::from_secs(60));
    }
}
