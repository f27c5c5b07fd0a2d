//! The overload and storm arenas: nothing crashes, and callers send more than the store can take.
//!
//! The layers run in this process with default options, so that the machine's cores go to the load.
//! Each has its own connections to a real store.

mod application;
mod chart;
mod flood;
mod site;
mod storm;

use std::{env, time::Duration};

use comfy_table::{Table, presets::ASCII_MARKDOWN};
use futures_util::future::join_all;
use tokio::sync::Semaphore;

use crate::MACHINE;
use flood::{Flood, Load};
use site::{SITES, Site, SiteKind};

fn chosen() -> impl Iterator<Item = &'static SiteKind> {
    let filter = env::var("ARENA").unwrap_or_default();
    SITES.iter().filter(move |kind| kind.name.contains(&filter))
}

/// Checks only what must hold on a machine of any speed.
#[tokio::test(flavor = "multi_thread")]
async fn nothing_is_lost_in_a_short_overload() {
    let _alone = MACHINE.lock().await;
    for kind in chosen() {
        let site = Site::start(kind);
        let capacity = site.capacity(Duration::from_secs(1)).await;
        let load = Load {
            per_second: capacity * 5.0,
            time: Duration::from_secs(5),
            lock_timeout: Some(Duration::from_secs(4)),
            // It is the store that is to be overloaded. A runtime that falls seconds behind is a
            // frozen process, which does lose its leases.
            backlog: 64,
        };
        let flood = flood::run(&site, &load).await;
        println!("{}: {flood:?}", kind.name);
        assert!(
            flood.successes > 0 && flood.refusals > 0,
            "{}: {flood:?}",
            kind.name
        );
        assert!(flood.is_safe(), "{}: {flood:?}", kind.name);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_short_storm_on_one_key_hurts_nobody_else() {
    let _alone = MACHINE.lock().await;
    for kind in chosen() {
        storm::run(&Site::start(kind), 300, Duration::from_secs(2)).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes a minute"]
async fn the_full_storm_on_one_key_hurts_nobody_else() {
    let _alone = MACHINE.lock().await;
    for kind in chosen() {
        storm::run(&Site::start(kind), 3_000, Duration::from_secs(10)).await;
    }
}

/// `CHART` names a file for the chart.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes about eleven minutes"]
async fn throughput_holds_through_the_full_overload() {
    let _alone = MACHINE.lock().await;
    let measure = async |kind: &'static SiteKind| {
        let mut floods = Vec::new();
        for (factor, seconds) in [(0.5, 5), (1.3, 60), (2.0, 60), (10.0, 60)] {
            let site = Site::start(kind);
            let capacity = site.capacity(Duration::from_secs(4)).await;
            let load = Load {
                per_second: capacity * factor,
                time: Duration::from_secs(seconds),
                lock_timeout: None,
                backlog: Semaphore::MAX_PERMITS,
            };
            let flood = flood::run(&site, &load).await;
            println!("{}, {factor} times {capacity:.0}/s: {flood:?}", kind.name);
            floods.push((factor, capacity, flood));
        }
        (kind.name, floods)
    };
    // The stores that wait on their network take little of the machine, and so can share it.
    let mut results = join_all(chosen().filter(|kind| kind.is_slowed()).map(measure)).await;
    for kind in chosen().filter(|kind| !kind.is_slowed()) {
        results.push(measure(kind).await);
    }
    println!("{}", table(&results));
    if let Some(path) = env::var_os("CHART") {
        std::fs::write(path, chart::draw(&results)).unwrap();
    }
    for (name, floods) in &results {
        for (factor, capacity, flood) in floods.iter().filter(|(factor, ..)| *factor > 1.0) {
            let holds = flood.is_safe()
                && flood.successes_per_second > 0.8 * capacity
                && flood.slowest_refusal < Duration::from_secs(1)
                && flood.refused_afterwards == 0;
            assert!(holds, "{name}, {factor} times {capacity:.0}/s: {flood:?}");
        }
    }
}

/// For each store, each load as a multiple of its capacity, that capacity, and what happened.
type Results = [(&'static str, Vec<(f64, f64, Flood)>)];

fn table(results: &Results) -> Table {
    let mut table = Table::new();
    table.load_style(ASCII_MARKDOWN);
    table.set_header([
        "Store",
        "Load",
        "Capacity",
        "Successes",
        "Slowest 503",
        "Drain",
    ]);
    for (name, floods) in results {
        for (factor, capacity, flood) in floods {
            table.add_row([
                (*name).to_owned(),
                format!("{factor}×"),
                format!("{capacity:.0}/s"),
                format!("{:.0}%", 100.0 * flood.successes_per_second / capacity),
                format!("{} ms", flood.slowest_refusal.as_millis()),
                (flood.drain).map_or("unfinished".to_owned(), |time| format!("{time:.0?}")),
            ]);
        }
    }
    table
}
