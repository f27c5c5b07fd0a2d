//! Three consumers, killed and frozen at random, work through a Redis Stream on which every message
//! was published twice.

mod arena;
mod consumer;
mod example;
#[path = "../../../../examples/consumer/names.rs"]
mod names;
#[path = "../../consumer/note.rs"]
mod note;
mod stream;
mod tally;

use std::thread;

use comfy_table::{Table, presets::ASCII_MARKDOWN};

use crate::{MACHINE, seed};
use arena::{Arena, Outcome};
use consumer::WORKERS;

#[test]
fn each_message_of_a_short_queue_has_its_effect_once_or_is_reported() {
    let _alone = MACHINE.blocking_lock();
    let [plain, in_transaction, control] =
        run([Arena::Redis, Arena::Postgres, Arena::Control], 450);
    judge(&plain, &in_transaction, 1);
    assert!(control.tally.ran_twice > 0, "the control went unnoticed");
}

#[test]
#[ignore = "takes about two minutes"]
fn each_message_of_the_full_queue_has_its_effect_once_or_is_reported() {
    let _alone = MACHINE.blocking_lock();
    let outcomes = run([Arena::Redis, Arena::Postgres], 10_000);
    assert!(
        outcomes
            .iter()
            .all(|it| it.kills >= 200 && it.freezes >= 200)
    );
    judge(&outcomes[0], &outcomes[1], 200);
}

fn run<const N: usize>(arenas: [Arena; N], messages: usize) -> [Outcome; N] {
    let seed = seed();
    let outcomes = thread::scope(|scope| {
        let running = arenas.map(|arena| scope.spawn(move || arena::run(arena, messages, seed)));
        running.map(|arena| arena.join().unwrap())
    });
    println!(
        "seed {seed}, {messages} messages in each arena\n{}",
        table(&outcomes)
    );
    outcomes
}

/// A run proves nothing unless the faults have cut off at least `interrupted` jobs.
fn judge(plain: &Outcome, in_transaction: &Outcome, interrupted: usize) {
    for Outcome { arena, tally, .. } in [plain, in_transaction] {
        let broken = [tally.ran_twice, tally.lost, tally.wrong_answer];
        assert_eq!(broken, [0; 3], "{arena:?}: {tally:?}");
    }
    // A fault can excuse only the jobs that its consumer was running.
    let excused = (plain.kills + plain.freezes) * WORKERS;
    assert!((interrupted..=excused).contains(&plain.tally.unknown()));
    assert_eq!(in_transaction.tally.unknown(), 0);
    assert!(in_transaction.tally.resumed >= interrupted);
}

fn table(outcomes: &[Outcome]) -> Table {
    type Column = (&'static str, fn(&Outcome) -> usize);
    let columns: [Column; 10] = [
        ("Kills", |it| it.kills),
        ("Freezes", |it| it.freezes),
        ("Once", |it| it.tally.once),
        ("Unknown, one effect", |it| it.tally.unknown_with_effect),
        ("Unknown, no effect", |it| it.tally.unknown_without_effect),
        ("Ran twice", |it| it.tally.ran_twice),
        ("Lost", |it| it.tally.lost),
        ("Wrong answer", |it| it.tally.wrong_answer),
        ("Resumed", |it| it.tally.resumed),
        ("Met a running job", |it| it.tally.met_a_running_job),
    ];
    let mut table = Table::new();
    table.load_style(ASCII_MARKDOWN);
    table.set_header(["Arena"].into_iter().chain(columns.map(|(title, _)| title)));
    for outcome in outcomes {
        let counts = columns.map(|(_, count)| count(outcome).to_string());
        table.add_row([format!("{:?}", outcome.arena)].into_iter().chain(counts));
    }
    table
}
