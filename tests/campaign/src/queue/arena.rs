//! Runs one stream, its store and three consumers from the first message to the tally.

use std::{sync::Mutex, thread, time::Duration};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use test_servers::{Postgres, Redis, wait_until};

use super::{consumer::Consumer, note::Note, stream::Stream, tally::Tally};
use crate::plan::ProcessFault::{FreezeApplication, KillApplication};

/// How many entries are published just before each fault, so that it meets running jobs.
const BURST: usize = 50;

// No constraint keeps a message to one row, so a duplicate shows.
const SCHEMA: &str =
    "CREATE TABLE shipments (id bigint GENERATED ALWAYS AS IDENTITY, key bigint NOT NULL)";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Arena {
    /// A plain job, with its records beside the stream.
    Redis,
    /// A transaction step.
    Postgres,
    /// Each process has records of its own, and the tally must notice.
    Control,
}

pub(super) struct Outcome {
    pub(super) arena: Arena,
    pub(super) kills: usize,
    pub(super) freezes: usize,
    pub(super) tally: Tally,
}

pub(super) fn run(arena: Arena, messages: usize, seed: u64) -> Outcome {
    let mut rng = StdRng::seed_from_u64(seed);
    let redis = Redis::start();
    let postgres = (arena == Arena::Postgres).then(Postgres::start_with_quick_logins);
    let database = match &postgres {
        Some(postgres) => {
            postgres.psql(&postgres.url(), SCHEMA);
            postgres.url()
        }
        None if arena == Arena::Control => "memory".to_owned(),
        None => redis.url(),
    };
    let mut consumers = [(); 3].map(|()| Consumer::start(&redis.url(), &database));

    // Each consumer has its own stream of faults, so at times two or all three are down.
    let entries = each_twice(messages, &mut rng);
    let faults = [KillApplication, FreezeApplication].into_iter().cycle();
    let rounds = Mutex::new(entries.chunks(BURST).zip(faults));
    let next_round = || rounds.lock().unwrap().next();
    let dealt = Mutex::new(Vec::new());
    thread::scope(|scope| {
        for consumer in &mut consumers {
            let (mut stream, mut rng) = (Stream::connect(&redis), StdRng::from_rng(&mut rng));
            let dealt = &dealt;
            scope.spawn(move || {
                while let Some((burst, fault)) = next_round() {
                    thread::sleep(Duration::from_millis(rng.random_range(0..800)));
                    stream.publish(burst);
                    thread::sleep(Duration::from_millis(rng.random_range(0..80)));
                    consumer.suffer(fault, &mut rng);
                    dealt.lock().unwrap().push(fault);
                }
            });
        }
    });

    let mut stream = Stream::connect(&redis);
    assert_eq!(stream.entries(), 2 * messages);
    wait_until("the stream is worked off", || stream.is_worked_off());
    let mut notes: Vec<_> = consumers.into_iter().flat_map(Consumer::stop).collect();
    notes.extend(postgres.iter().flat_map(rows));
    let dealt = dealt.into_inner().unwrap();
    let kills = dealt
        .iter()
        .filter(|it| matches!(it, KillApplication))
        .count();
    Outcome {
        arena,
        kills,
        freezes: dealt.len() - kills,
        tally: Tally::count(messages, notes, stream.dead_letters()),
    }
}

/// Every key twice. Half of the copies race their original, and the others come up to ten bursts later.
fn each_twice(messages: usize, rng: &mut StdRng) -> Vec<u64> {
    let mut entries = Vec::new();
    for key in 0..messages {
        let delay = if rng.random() {
            0
        } else {
            rng.random_range(0..5 * BURST)
        };
        entries.extend([(key, key), (key + delay, key)]);
    }
    entries.sort_unstable();
    entries.into_iter().map(|(_, key)| key as u64).collect()
}

fn rows(postgres: &Postgres) -> Vec<Note> {
    let rows = postgres.psql(&postgres.url(), "SELECT key, id FROM shipments");
    let effect = |row: &str| {
        let (key, id) = row.split_once('|').unwrap();
        let (key, id) = (key.parse().unwrap(), id.parse().unwrap());
        Note::Effect { key, id }
    };
    rows.lines().map(effect).collect()
}
