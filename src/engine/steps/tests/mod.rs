//! Generates handlers, interrupts them anywhere and any number of times, and lets them become overdue.
//!
//! `STEPS_SEEDS=100000 cargo test --lib steps::tests` tries more seeds.

mod link;
mod program;
mod world;

use std::{future::poll_fn, pin::pin, sync::Arc, task::Poll, time::Duration};

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus as Rng};
use tokio::{runtime::Builder, time::advance};

use self::{
    link::{Database, Link},
    program::{Deploy, Failure, Handler, Program},
    world::World,
};
use super::{
    error::Cause,
    rule::{DROPPED, Rule},
};
use crate::{
    ErrorCode,
    job::{Job, JobError, Jobs},
};

const LEASE: Duration = Duration::from_secs(2);
const RESUME_WITHIN: Duration = Duration::from_hours(1);

/// What came of an attempt.
#[derive(Debug, PartialEq)]
enum Outcome {
    Finished,
    /// A retry may get further.
    Interrupted,
    Unknown,
    Misconfigured,
}

/// One key's life.
struct Life {
    program: Program,
    world: World,
    database: Arc<Database>,
    rng: Rng,
    /// Whether every step has had its new name from the start, so that the declaration may go.
    began_renamed: bool,
    deploy: Deploy,
}

impl Life {
    async fn live(seed: u64) -> Result<(), String> {
        let mut rng = Rng::seed_from_u64(seed);
        let began_renamed = rng.random();
        let mut life = Self {
            program: Program::generate(&mut rng),
            world: World::new(Rng::seed_from_u64(rng.random())),
            database: Arc::default(),
            began_renamed,
            deploy: Deploy::Renamed,
            rng,
        };
        let lived = life.suffer_and_finish().await;
        let checked = life.world.verdict().and(lived);
        checked.map_err(|error| format!("seed {seed}: {error}\n{:?}", life.program))
    }

    async fn suffer_and_finish(&mut self) -> Result<(), String> {
        for _ in 0..self.rng.random_range(1..8) {
            let deploy = self.next_deploy();
            let crash_after = (self.rng.random_bool(0.5)).then(|| self.rng.random_range(0..60));
            self.world
                .failure_rate
                .set([0.0, 0.1, 0.4][self.rng.random_range(0..3)]);
            match self.attempt(deploy, crash_after).await {
                Outcome::Finished => return Ok(()),
                Outcome::Misconfigured if deploy.is_correct() && !self.world.was_nested() => {
                    return Err("a correct handler was refused".into());
                }
                _ => {}
            }
            if self.rng.random_bool(0.15) {
                advance(2 * RESUME_WITHIN).await;
            }
        }
        self.finish().await
    }

    /// With no more faults it finishes, or waits for an operator for a stated reason.
    async fn finish(&mut self) -> Result<(), String> {
        self.world.failure_rate.set(0.0);
        let mut outcome = self.attempt(self.deploy, None).await;
        if outcome != Outcome::Finished
            && (self.world.needed_to_know.get() || self.world.was_nested())
        {
            advance(2 * RESUME_WITHIN).await;
            outcome = self.attempt(self.deploy, None).await;
        }
        let has_no_undo = self.program.undo.is_none() && self.world.was_overdue.get();
        match outcome {
            Outcome::Finished => Ok(()),
            Outcome::Unknown if has_no_undo || self.world.was_held.get() => Ok(()),
            _ => Err(format!("with no fault left it came to {outcome:?}")),
        }
    }

    fn next_deploy(&mut self) -> Deploy {
        self.deploy = match (self.deploy, self.began_renamed, self.rng.random_bool(0.3)) {
            (_, false, true) => Deploy::Renamed,
            (_, false, false) => Deploy::First,
            (_, true, true) => Deploy::CleanedUp,
            (deploy, true, false) => deploy,
        };
        match (
            self.rng.random_range(0..10),
            self.world.any_effect(&mut self.rng),
        ) {
            (0, Some(step)) => Deploy::Undeclared(step),
            (1, Some(_)) => Deploy::AnswersEarly,
            _ => self.deploy,
        }
    }

    /// A process of its own runs it, and dies after so many polls.
    async fn attempt(&mut self, deploy: Deploy, mut crash_after: Option<u32>) -> Outcome {
        let link = Arc::new(Link::new(&self.database, self.rng.random()));
        let world = &self.world;
        // Nothing may go forward after an undo, even once a deploy has allowed more time.
        let is_patient = world.has_undone() && self.rng.random_bool(0.3);
        world.begin_attempt(RESUME_WITHIN * if is_patient { 100 } else { 1 });
        let jobs = Jobs::new(Arc::clone(&link), "").resumable();
        let jobs = jobs.lock_timeout(LEASE).resume_within(world.memory.get());
        let handler = Handler {
            program: &self.program,
            world,
            link: &link,
            deploy,
            usual: self.deploy,
        };
        let job = async |job: Job| handler.handle(job.steps()).await;
        let mut running = pin!(jobs.run("key", "", job));
        let ran = poll_fn(|cx| match crash_after.as_mut() {
            Some(0) => Poll::Ready(None),
            polls => {
                polls.into_iter().for_each(|polls| *polls -= 1);
                running.as_mut().poll(cx).map(Some)
            }
        });
        let Some(ran) = ran.await else {
            link.kill();
            world.has_crashed.set(true);
            // A write that was on its way may land, and then the lease lapses.
            tokio::time::sleep(LEASE + Duration::from_secs(1)).await;
            return Outcome::Interrupted;
        };
        let code = match ran {
            Ok(ran) => {
                // A replay is of an attempt that died before it heard that.
                if !ran.replayed() {
                    world.finish();
                }
                return Outcome::Finished;
            }
            Err(JobError::Job(Failure::Step(error))) => error.code(),
            Err(JobError::Job(Failure::Provider)) => return Outcome::Interrupted,
            Err(JobError::Refused { code, step, .. }) => {
                let is_held = step.is_some_and(|it| matches!(it.cause(), Cause::UndoIsStale));
                world.was_held.set(world.was_held.get() || is_held);
                code
            }
        };
        match code {
            ErrorCode::Misconfigured => Outcome::Misconfigured,
            ErrorCode::OutcomeUnknown => Outcome::Unknown,
            _ => Outcome::Interrupted,
        }
    }
}

fn first_failure(seeds: u64) -> Option<String> {
    (0..seeds).find_map(|seed| {
        let mut runtime = Builder::new_current_thread();
        let runtime = runtime.enable_time().start_paused(true).build().unwrap();
        runtime.block_on(Life::live(seed)).err()
    })
}

#[test]
fn no_effect_repeats_nothing_follows_an_undo_and_a_correct_handler_finishes() {
    let seeds = std::env::var("STEPS_SEEDS").map_or(1000, |seeds| seeds.parse().unwrap());
    if let Some(failure) = first_failure(seeds) {
        panic!("{failure}");
    }
}

#[test]
fn it_fails_without_each_rule() {
    use Rule::*;
    for rule in [
        StopAfterFailure,
        MeetInOrder,
        ReplayFirst,
        RecordUnknown,
        AskForAll,
        NoNesting,
        KeepKey,
        Withdraw,
        StopWhenOverdue,
        MarkUndo,
        LimitUndo,
    ] {
        DROPPED.set(Some(rule));
        let failure = first_failure(1000).unwrap_or_else(|| panic!("{rule:?} made no difference"));
        println!("without {rule:?}: {}", failure.lines().next().unwrap());
    }
}
