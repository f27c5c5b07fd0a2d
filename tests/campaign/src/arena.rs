//! Runs one plan from start to verdict.

use std::{
    collections::BTreeMap,
    fmt::Debug,
    thread,
    time::{Duration, Instant},
};

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::SliceRandom};
use tokio::runtime::Handle;

use crate::{
    backend::Backend,
    effects,
    fleet::Fleet,
    load::Load,
    plan::{Application, LOCK_TIMEOUT, Plan, Size},
    verdict::Verdict,
};

pub(crate) struct Outcome {
    pub(crate) plan: &'static Plan,
    /// How many of each kind were dealt.
    pub(crate) faults: BTreeMap<String, usize>,
    pub(crate) verdict: Verdict,
    pub(crate) longest_wait: Duration,
}

pub(crate) fn run(plan: &'static Plan, size: Size, seed: u64, runtime: &Handle) -> Outcome {
    let (started, mut rng) = (Instant::now(), StdRng::seed_from_u64(seed));
    let mut backend = Backend::start(plan.store);
    let mut fleet = Fleet::start(plan.application, backend.url());
    let load = Load::start(runtime, fleet.addresses(), size, rng.random());

    // The two kinds of fault overlap, so processes also die in the middle of an outage.
    let (process_seed, store_seed) = rng.random();
    let faults = thread::scope(|scope| {
        let to_processes = scope.spawn(|| {
            let faults = plan.process_faults(size);
            deal(faults, process_seed, &load, |fault, rng| {
                fleet.suffer(fault, rng)
            })
        });
        let faults = plan.store_faults(size);
        let mut dealt = deal(faults, store_seed, &load, |fault, rng| {
            backend.suffer(fault, rng)
        });
        dealt.extend(to_processes.join().unwrap());
        dealt
    });

    let mut histories = load.finish();
    // The audit asks new processes, after the last lease of a dead one has lapsed.
    fleet.restart_gracefully();
    thread::sleep(LOCK_TIMEOUT);
    load.audit(&mut histories);

    let runs = match plan.application {
        Application::Journal => effects::from_journals(fleet.lives()),
        Application::Ledger => effects::from_ledger(&backend),
    };
    println!("{} finished in {:.0?}", plan.name, started.elapsed());
    Outcome {
        plan,
        faults,
        longest_wait: histories
            .iter()
            .map(|it| it.longest_wait)
            .max()
            .unwrap_or_default(),
        verdict: Verdict::reach(plan.application, &histories, &runs),
    }
}

fn deal<Fault: Copy + Debug>(
    mut faults: Vec<Fault>,
    seed: u64,
    load: &Load,
    mut inflict: impl FnMut(Fault, &mut StdRng),
) -> BTreeMap<String, usize> {
    let mut rng = StdRng::seed_from_u64(seed);
    faults.shuffle(&mut rng);
    let mut dealt = BTreeMap::new();
    for fault in faults {
        thread::sleep(Duration::from_millis(rng.random_range(500..2000)));
        // So that the fault meets requests at every stage.
        load.burst();
        thread::sleep(Duration::from_millis(rng.random_range(0..30)));
        inflict(fault, &mut rng);
        *dealt.entry(format!("{fault:?}")).or_default() += 1;
    }
    dealt
}

/// Lets a fault last for up to two lock timeouts.
pub(crate) fn let_it_last(rng: &mut StdRng) {
    thread::sleep(LOCK_TIMEOUT.mul_f64(rng.random_range(0.05..2.0)));
}
