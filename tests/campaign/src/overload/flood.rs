//! New keys at a fixed rate, however the layer answers, while ten slow handlers run.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use futures_util::{StreamExt, future::join_all, stream};
use tokio::{
    sync::Semaphore,
    time::{sleep, timeout},
};
use tower_idempotency::{IdempotencyLayer, OnAbandoned, Scope};

use super::{
    application::{Answer, Application, Handlers},
    site::{CALLERS, Site},
};

const SLOW_HANDLERS: usize = 10;
/// How many of the refused keys, spread over the whole flood, are sent again afterwards.
const AUDITED: usize = 200;

pub(super) struct Load {
    pub(super) per_second: f64,
    pub(super) time: Duration,
    /// `None` keeps the layer's default.
    pub(super) lock_timeout: Option<Duration>,
    /// How many requests may wait for the runtime to start them. Any more are not sent.
    pub(super) backlog: usize,
}

#[derive(Debug, Default)]
pub(super) struct Flood {
    pub(super) successes: u64,
    pub(super) successes_per_second: f64,
    pub(super) refusals: usize,
    pub(super) slowest_refusal: Duration,
    /// The longest wait for the runtime to start a request. A renewal can wait as long.
    runtime_lag: Duration,
    /// Of ten requests sent two seconds after the end.
    pub(super) refused_afterwards: usize,
    /// `None` if it did not finish in half a minute.
    pub(super) drain: Option<Duration>,
    other_answers: u64,
    keys_run_twice: usize,
    /// Audited keys that never ran and still do not.
    left_refused: usize,
}

impl Flood {
    pub(super) fn is_safe(&self) -> bool {
        self.drain.is_some()
            && (self.other_answers, self.keys_run_twice, self.left_refused) == (0, 0, 0)
    }
}

pub(super) async fn run(site: &Site, load: &Load) -> Flood {
    let process = async || {
        let layer = IdempotencyLayer::new(site.connect().await, Scope::global());
        load.lock_timeout
            .into_iter()
            .fold(layer, IdempotencyLayer::lock_timeout)
    };
    let (handlers, layer) = (Handlers::default(), process().await);
    let application = handlers.behind(layer.clone());
    // It takes over any lease that lapses, which the count of starts then shows.
    let rival = handlers.behind(process().await.on_abandoned(OnAbandoned::Rerun));

    let slow_keys: Vec<_> = (0..SLOW_HANDLERS).map(|n| format!("slow-{n}")).collect();
    for key in &slow_keys {
        tokio::spawn(application.send(key, ""));
        handlers.until_started(key).await;
    }
    let pester = async {
        loop {
            sleep(Duration::from_secs(1)).await;
            for key in &slow_keys {
                tokio::spawn(rival.send(key, ""));
            }
        }
    };
    let tally = Arc::new(Mutex::new((Flood::default(), Vec::new())));
    tokio::select! {
        () = offer(&application, load, &tally) => {}
        () = pester => {}
    }

    sleep(Duration::from_secs(2)).await;
    let calm = join_all((0..10).map(|n| application.send(&format!("calm-{n}"), ""))).await;
    handlers.finish.send_replace(true);
    let draining = Instant::now();
    let drain = timeout(Duration::from_secs(30), layer.drain()).await;
    let drain = drain.ok().map(|()| draining.elapsed());

    let (flood, refused) = std::mem::take(&mut *tally.lock().unwrap());
    // Under `Refuse`, since a takeover would hide a claim that was left behind.
    let auditor = handlers.behind(process().await);
    let audited = refused.iter().rev().step_by(refused.len() / AUDITED + 1);
    let retries = stream::iter(audited).map(|key| auditor.send(&key.to_string(), ""));
    let retries: Vec<_> = retries.buffer_unordered(10).collect().await;
    Flood {
        successes_per_second: flood.successes as f64 / load.time.as_secs_f64(),
        refusals: refused.len(),
        refused_afterwards: calm.iter().filter(|it| **it != Answer::Ran).count(),
        drain,
        keys_run_twice: handlers.keys_run_twice(),
        left_refused: retries.iter().filter(|it| **it != Answer::Ran).count(),
        ..flood
    }
}

/// New keys a second that the layer serves to callers that each wait for their answer.
pub(super) async fn capacity_with_layer(site: &Site, time: Duration) -> f64 {
    let layer = IdempotencyLayer::new(site.connect().await, Scope::global());
    let (application, end) = (Handlers::default().behind(layer), Instant::now() + time);
    let callers = (0..CALLERS).map(|caller| {
        let application = application.clone();
        tokio::spawn(async move {
            let mut served = 0_u32;
            while Instant::now() < end {
                let answer = application.send(&format!("{caller}-{served}"), "").await;
                served += u32::from(answer == Answer::Ran);
            }
            served
        })
    });
    let served: u32 = join_all(callers)
        .await
        .into_iter()
        .map(Result::unwrap)
        .sum();
    f64::from(served) / time.as_secs_f64()
}

/// Counts only the successes that come before the end.
async fn offer(application: &Application, load: &Load, tally: &Arc<Mutex<(Flood, Vec<u64>)>>) {
    let (per_second, time) = (load.per_second, load.time);
    let backlog = Arc::new(Semaphore::new(load.backlog));
    let (start, mut next_key) = (Instant::now(), 0);
    while start.elapsed() < time {
        let due = (start.elapsed().as_secs_f64() * per_second) as u64;
        // After a stall of the machine it catches up in steps, as clients on a network would.
        let due = due.min(next_key + 1 + (per_second / 20.0) as u64);
        for key in std::mem::replace(&mut next_key, due)..due {
            let Ok(place) = Arc::clone(&backlog).try_acquire_owned() else {
                break;
            };
            let (answer, tally) = (application.send(&key.to_string(), ""), Arc::clone(tally));
            let sent = Instant::now();
            tokio::spawn(async move {
                drop(place);
                let lag = sent.elapsed();
                let answer = answer.await;
                let (flood, refused) = &mut *tally.lock().unwrap();
                flood.runtime_lag = flood.runtime_lag.max(lag);
                match answer {
                    Answer::Ran => flood.successes += u64::from(start.elapsed() < time),
                    Answer::Refused(503) => {
                        flood.slowest_refusal = flood.slowest_refusal.max(sent.elapsed());
                        refused.push(key);
                    }
                    _ => flood.other_answers += 1,
                }
            });
        }
        sleep(Duration::from_millis(2)).await;
    }
}
