//! A large backlog beside callers that keep the machine busy.

use std::{
    env, fs,
    pin::pin,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use tokio::{
    runtime::Runtime,
    task::JoinSet,
    time::{sleep, timeout},
};
use tower_idempotency::store;

use super::{Orders, Shop};
use crate::{MACHINE, backend::Backend, plan::StoreKind};

const TURN: Duration = Duration::from_millis(1500);
const FILLERS: usize = 128;
const MOST_GROWTH_KB: usize = 20_000;

#[test]
#[ignore = "takes about five minutes for each store"]
fn live_requests_keep_their_rate_while_a_backlog_is_worked_off() {
    let _alone = MACHINE.blocking_lock();
    let filter = env::var("ARENA").unwrap_or_default();
    let size = env::var("BACKLOG").map_or(100_000, |size| size.parse().unwrap());
    for (name, kind) in [
        ("PostgreSQL", StoreKind::Postgres),
        ("Redis", StoreKind::RedisAppendOnly),
        ("SQLite", StoreKind::Sqlite),
    ] {
        if name.contains(&filter) {
            let backend = Backend::start(kind);
            // A proxy would share this process's memory.
            let url = match &backend {
                Backend::Postgres(server, _) => server.url(),
                Backend::Redis(server, _) => server.url(),
                file => format!("sqlite://{}", file.url()),
            };
            println!("{name}, with a backlog of {size}");
            Runtime::new().unwrap().block_on(work_off(&url, size));
        }
    }
}

async fn work_off(url: &str, size: usize) {
    let (store, orders) = (store::connect(url).await.unwrap(), Orders::new(size));
    let new_shop = || Shop::new(store.clone(), Arc::clone(&orders));
    let (shop, began) = (new_shop(), Instant::now());
    let fillers = (0..FILLERS).map(|first| {
        let shop = shop.clone();
        async move {
            for number in (first..size).step_by(FILLERS) {
                shop.leave(number).await;
            }
        }
    });
    JoinSet::from_iter(fillers).join_all().await;
    println!("left in {:.0?}", began.elapsed());
    let (before, mut most) = (resident_kb(), 0);

    let mut shares = Vec::new();
    for callers in [4, 64] {
        shares.push(take_turns(&shop, &shop, &orders, callers, 8).await);
        most = most.max(resident_kb());
    }
    // The control: a resumer on a layer of its own does not see the live requests.
    println!("without rests:");
    let blind = new_shop();
    take_turns(&shop, &blind, &orders, 4, 3).await;
    blind.layer.drain().await;

    let (began, left) = (Instant::now(), size - orders.total());
    let resumer = tokio::spawn(shop.resumer().run());
    while orders.total() < size {
        assert!(began.elapsed() < Duration::from_mins(20), "it has stalled");
        sleep(Duration::from_millis(250)).await;
        most = most.max(resident_kb());
    }
    shop.layer.drain().await;
    resumer.await.unwrap();
    println!(
        "the last {left} took {:.0?} alone; {before} kB were resident at first, and {most} kB at most",
        began.elapsed()
    );
    assert!(orders.0.iter().all(|runs| runs.load(Relaxed) == 1));
    assert!(most < before + MOST_GROWTH_KB);
    assert!(shares.iter().all(|share| *share >= 0.8), "{shares:?}");
}

/// The part of their rate that `live`'s callers keep while the resumer of `resuming` runs.
async fn take_turns(
    live: &Shop,
    resuming: &Shop,
    orders: &Orders,
    callers: usize,
    rounds: usize,
) -> f64 {
    // It starts no try while it is not polled.
    let mut resumer = pin!(resuming.resumer().run());
    let (mut shares, mut alone, mut beside, before) = (Vec::new(), 0.0, 0.0, orders.total());
    for _ in 0..rounds {
        let without = rate(live, callers).await;
        let (with, _) = tokio::join!(rate(live, callers), timeout(TURN, &mut resumer));
        (alone, beside) = (alone + without, beside + with);
        shares.push((100.0 * with / without).round());
        // Its last tries end, and count against neither.
        sleep(TURN / 10).await;
    }
    let resumed = (orders.total() - before) as f64 / TURN.as_secs_f64();
    let [alone, beside, resumed] = [alone, beside, resumed].map(|sum| sum / rounds as f64);
    println!(
        "{callers} callers: {alone:.0}/s alone, and {beside:.0}/s beside {resumed:.0}/s resumed: {:.0}% {shares:?}",
        100.0 * beside / alone
    );
    beside / alone
}

/// Requests a second, for one turn.
async fn rate(shop: &Shop, callers: usize) -> f64 {
    let began = Instant::now();
    let callers = (0..callers).map(|_| {
        let shop = shop.clone();
        async move {
            let mut served = 0_u32;
            while began.elapsed() < TURN {
                shop.finish_one().await;
                served += 1;
            }
            served
        }
    });
    let served: u32 = JoinSet::from_iter(callers).join_all().await.iter().sum();
    f64::from(served) / began.elapsed().as_secs_f64()
}

fn resident_kb() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|it| it.strip_prefix("VmRSS:"));
    let number = line.unwrap().split_whitespace().next();
    number.unwrap().parse().unwrap()
}
