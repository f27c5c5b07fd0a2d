//! Duplicates of one running key, in its own process and in another, while other callers go on.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use tokio::time::sleep;
use tower_idempotency::{
    IdempotencyLayer, Scope,
    store::{Caller, ScopedKey, StorageKey, Write},
};

use super::{
    application::{Answer, Handlers},
    site::Site,
    watched::Watched,
};

const KEY: &str = "slow";
const CONNECTIONS: usize = 64;

pub(super) async fn run(site: &Site, waiters: usize, time: Duration) {
    let (name, handlers) = (site.name, Handlers::default());
    let stormed = ScopedKey::new("", Caller::Global, KEY).storage_key();
    let mut processes = Vec::new();
    for _ in 0..2 {
        let calls = Arc::new(AtomicU32::new(0));
        let counted = Arc::clone(&calls);
        let store = Watched {
            inner: site.connect().await,
            watch: move |key: &StorageKey, _: Option<&Write>| {
                counted.fetch_add(u32::from(*key == stormed), Relaxed);
            },
        };
        let layer = IdempotencyLayer::new(store, Scope::global());
        let patient = layer.clone().wait_for(Duration::from_mins(5));
        processes.push((handlers.behind(layer), handlers.behind(patient), calls));
    }
    let owner = tokio::spawn(processes[0].0.send(KEY, "pay"));
    handlers.until_started(KEY).await;

    let start = Instant::now();
    let (mut waiting, mut repeating, mut others) = (Vec::new(), Vec::new(), Vec::new());
    for (process, (plain, patient, _)) in processes.iter().enumerate() {
        waiting.extend((0..waiters).map(|_| tokio::spawn(patient.send(KEY, "pay"))));
        for (body, status) in [("pay", 409), ("another body", 422)].repeat(CONNECTIONS / 2) {
            let plain = plain.clone();
            repeating.push(tokio::spawn(async move {
                let mut duplicates = 0_u32;
                while start.elapsed() < time {
                    assert_eq!(
                        plain.send(KEY, body).await,
                        Answer::Refused(status),
                        "{name}"
                    );
                    duplicates += 1;
                    sleep(Duration::from_millis(1)).await;
                }
                duplicates
            }));
        }
        let plain = plain.clone();
        others.push(tokio::spawn(async move {
            let mut keys = 0_u32;
            while start.elapsed() < time {
                let answer = plain.send(&format!("{process}-{keys}"), "").await;
                assert_eq!(answer, Answer::Ran, "{name}");
                keys += 1;
            }
            keys
        }));
    }
    let sum = async |tasks: Vec<tokio::task::JoinHandle<u32>>| -> u32 {
        join_all(tasks).await.into_iter().map(Result::unwrap).sum()
    };
    let (duplicates, others) = (sum(repeating).await, sum(others).await);
    let rates =
        [0, 1].map(|n| f64::from(processes[n].2.load(Relaxed)) / start.elapsed().as_secs_f64());

    handlers.finish.send_replace(true);
    assert_eq!(owner.await.unwrap(), Answer::Ran, "{name}");
    for answer in join_all(waiting).await {
        assert_eq!(answer.unwrap(), Answer::Replayed, "{name}");
    }
    println!("{name}: {duplicates} duplicates, {others} other keys, {rates:.1?} calls a second");
    assert_eq!(handlers.keys_run_twice(), 0, "{name}");
    let is_low = |rate: &f64| 0.0 < *rate && *rate < 100.0;
    assert!(rates.iter().all(is_low), "{name}: {rates:?}");
}
