//! Plays many histories of one variant, and reports every seed that breaks an invariant.

use std::{collections::BTreeMap, env, panic::catch_unwind};

use crate::{
    invariants::Broken,
    plan::{Twist, Variant},
    sabotage::Sabotage,
    world::play,
};

const DEFAULT_HISTORIES: u64 = 300;

fn setting(name: &str) -> Option<u64> {
    let text = env::var(name).ok()?;
    Some((text.parse()).unwrap_or_else(|_| panic!("{name} must be a number, not `{text}`")))
}

/// Each of the `situations` must occur in at least one history in `rarest`, or the invariants prove
/// too little.
#[track_caller]
pub(crate) fn assert_holds(variant: Variant, situations: &[&str], rarest: u64) {
    let chosen_seed = setting("SIMULATION_SEED");
    let default_count = chosen_seed.map_or(DEFAULT_HISTORIES, |_| 1);
    let asked = setting("SIMULATION_HISTORIES").unwrap_or(default_count);
    // A flood has fifty times the requests of another history.
    let count = match variant.twist {
        Twist::Overload => asked.div_ceil(50),
        _ => asked,
    };
    let (mut counts, mut failures) = (BTreeMap::<_, u64>::new(), String::new());
    let (mut requests, mut runs) = (0, 0);
    for seed in (0..count).map(|index| chosen_seed.unwrap_or(0).wrapping_add(index)) {
        let play = |traced| play(variant, seed, Sabotage::None, traced);
        let played = catch_unwind(|| play(false));
        let (history, broken) = played.unwrap_or_else(|_| panic!("SIMULATION_SEED={seed} panics"));
        if asked == 1 || failures.is_empty() && !broken.is_empty() {
            print!("{}", play(true).0.trace.unwrap());
        }
        for Broken { invariant, detail } in broken {
            failures += &format!("\nSIMULATION_SEED={seed} breaks `{invariant}`: {detail}");
        }
        requests += history.requests.len();
        runs += history.runs.len();
        for situation in history.situations {
            *counts.entry(situation).or_default() += 1;
        }
    }
    let Variant { handler, twist } = variant;
    let mut report =
        format!("{handler:?}, {twist:?}: {count} histories, {requests} requests, {runs} runs");
    for (situation, histories) in &counts {
        report += &format!("\n{histories:>8} with {situation}");
    }
    println!("{report}");
    assert!(failures.is_empty(), "{variant:?}:{failures}");
    if asked >= DEFAULT_HISTORIES {
        for situation in situations {
            let histories = counts.get(situation).copied().unwrap_or(0);
            let is_common = histories >= count.div_ceil(rarest);
            assert!(is_common, "`{situation}` is too rare");
        }
    }
}

#[track_caller]
pub(crate) fn assert_repeats(variant: Variant) {
    for seed in 0..25 {
        let trace = || play(variant, seed, Sabotage::None, true).0.trace.unwrap();
        assert_eq!(trace(), trace(), "seed {seed}");
    }
}

#[track_caller]
pub(crate) fn assert_caught(variant: Variant, sabotage: Sabotage, invariant: &str) {
    let breaks = |&seed: &u64| {
        let (_, broken) = play(variant, seed, sabotage, false);
        broken.iter().any(|broken| broken.invariant == invariant)
    };
    let seed = (0..5_000).find(breaks);
    let seed = seed.unwrap_or_else(|| panic!("{sabotage:?} never broke `{invariant}`"));
    println!("{sabotage:?} breaks `{invariant}` at seed {seed}");
}
