//! The rules that a script of calls on one key can try.

use std::{iter::repeat_n, time::Duration};

use bytes::Bytes;

use super::{
    super::script::{Action, Action::*, play},
    *,
};
use crate::store::{Expiry, Lease, Queue, Queued, Row, Scan, Version, Write};

/// The largest body that is stored by default, and room for its headers.
const LARGE: usize = (1 << 20) + (64 << 10);
const ENDED: Lease = Lease::For(Duration::ZERO);

struct Scripts(Vec<Check>);

impl Scripts {
    fn add(&mut self, rule: &'static str, script: impl IntoIterator<Item = Action>) {
        let script = Vec::from_iter(script);
        let run = Box::new(move |kit| Box::pin(play(kit, script.clone())) as _);
        self.0.push(Check { rule, run });
    }
}

pub(in super::super) fn checks(max_row_bytes: Option<usize>) -> Vec<Check> {
    let mut scripts = Scripts(Vec::new());
    clocks(&mut scripts);
    conditions(&mut scripts);
    contents(&mut scripts, max_row_bytes.unwrap_or(usize::MAX));
    scans(&mut scripts);
    scripts.0
}

/// A write is made if the key is as expected, and otherwise changes nothing.
fn conditions(scripts: &mut Scripts) {
    let rule = "a_write_at_the_expected_version_is_made";
    for first in FIRST {
        for second in every_kind() {
            scripts.add(rule, [Put(first()), Put(second())]);
        }
    }

    let rule = "a_write_at_another_version_is_answered_with_the_row";
    let misses = || every_kind().map(|kind| PutAt(Version::random(), kind()));
    for first in FIRST {
        let claims = FIRST.map(|kind| PutAsNew(kind()));
        let script = [Put(first())].into_iter().chain(claims).chain(misses());
        scripts.add(rule, script);
    }

    scripts.add("a_write_that_expects_a_row_never_makes_one", misses());

    let rule = "a_late_or_repeated_write_is_a_conflict";
    let life = [start_with_entry, step, renew, free, start, complete, erase];
    scripts.add(rule, life.iter().flat_map(|kind| [Put(kind()), Resend]));

    // A signed column or a floating-point number would lose some.
    let rule = "every_bit_of_a_version_counts";
    for number in [0, 1 << 63, u64::MAX] {
        let mut first = complete();
        first.version = Version(number);
        let [low, high] = [1, 1 << 63].map(|bit| PutAt(Version(number ^ bit), complete()));
        scripts.add(rule, [Put(first), low, high, Put(complete())]);
    }
}

/// Heads and entries come back as they were written.
fn contents(scripts: &mut Scripts, room: usize) {
    let rule = "entries_stay_in_order_through_every_other_write";
    // One comes twice, and they are not sorted.
    let three = || appending(["b", "a", "b"].map(Bytes::from).into(), step());
    let writes = [start, renew, take_over, complete].map(|kind| [kind(), three()]);
    scripts.add(rule, writes.into_iter().flatten().map(Put));

    let rule = "clearing_removes_the_entries_before_any_are_appended";
    for kind in [erase, free, start, start_with_entry, step] {
        let writes = [start_with_entry(), step(), clearing(kind()), step()];
        scripts.add(rule, writes.map(Put));
    }

    let rule = "a_row_holds_two_hundred_entries";
    let counts = repeat_n(1, 20).chain([170, 10]);
    let steps = counts.map(|count| appending((0..count).map(|_| noise(8)).collect(), step()));
    scripts.add(rule, [start()].into_iter().chain(steps).map(Put));

    // The head is first that of a row with no entries, which a store may lay out differently.
    let round_trip = |head: Bytes, entries| {
        let writes = [complete(), appending(entries, step())].into_iter();
        writes.flat_map(move |write| [Put(with_head(head.clone(), write)), PutAsNew(start())])
    };
    let rule = "empty_and_binary_bytes_come_back_unchanged";
    let every_byte = (0..=255).chain([b' ', 0, 0]).collect();
    for bytes in [Bytes::new(), every_byte, "007".into(), "\x02'\\".into()] {
        scripts.add(rule, round_trip(bytes.clone(), vec![bytes; 2]));
    }

    let rule = "large_heads_and_entries_come_back_unchanged";
    let (whole, half) = (LARGE.min(room), LARGE.min(room / 2));
    scripts.add(rule, round_trip(noise(whole), Vec::new()));
    scripts.add(rule, round_trip(noise(half), vec![noise(half)]));
}

/// Leases and rows end when they should, and no sooner. A wait tells a time that was kept from one
/// that was set again.
fn clocks(scripts: &mut Scripts) {
    let rule = "a_row_expires_on_time_however_often_it_is_used";
    let writes = [start_with_entry(), short_lived_step(), step()].map(Put);
    let reads = repeat_n(Wait((SHORT + SLACK) / 12), 13);
    scripts.add(rule, writes.into_iter().chain(reads));

    let rule = "a_later_expiry_keeps_the_row_and_its_entries";
    for kind in [renew, take_over, complete] {
        let writes = [start_with_entry(), short_lived_step(), kind()].map(Put);
        scripts.add(rule, writes.into_iter().chain([Wait(SHORT + SLACK)]));
    }

    let rule = "each_write_sets_or_keeps_the_times";
    for first in [start, start_with_entry, complete] {
        for second in every_kind() {
            scripts.add(rule, [Put(first()), Wait(SHORT), Put(second())]);
        }
    }

    let rule = "a_conflict_gives_the_times_or_none_and_changes_none";
    scripts.add(rule, [Put(start()), Wait(SHORT), PutAsNew(start())]);

    let rule = "a_lease_of_zero_has_ended_and_leaves_the_row";
    let writes = [start, renew, step].map(|kind| put(kind, ENDED, None));
    scripts.add(rule, writes.into_iter().chain([Wait(SLACK)]));

    let rule = "an_expired_row_is_absent_and_leaves_nothing_to_the_next";
    for kind in FIRST {
        let gone = [Put(start_with_entry()), Expire, PutAt(EXPIRED, renew())];
        let next = [Wait(2 * SLACK), Put(kind()), Put(step())];
        scripts.add(rule, gone.into_iter().chain(next));
    }

    let rule = "two_hundred_years_do_not_overflow";
    let long = Duration::from_hours(200 * 365 * 24);
    let mut writes = [start(), renew()];
    for write in &mut writes {
        (write.lease, write.expiry) = (Lease::For(long), Expiry::In(long));
    }
    scripts.add(rule, writes.map(Put));
}

/// A scan gives at least the rows that it is asked for.
fn scans(scripts: &mut Scripts) {
    let rule = "a_scan_gives_each_row_with_its_times_and_a_preview";
    let writes = [start(), step(), step(), complete()].map(Put);
    scripts.add(rule, writes.into_iter().chain([Walk(Scan::All)]));
    for kind in [start, start_with_entry, complete] {
        for head in [0, Row::PREVIEW - 1, 3 * Row::PREVIEW].map(noise) {
            scripts.add(rule, [Put(with_head(head, kind())), Walk(Scan::All)]);
        }
    }

    let rule = "a_scan_gives_no_expired_row";
    for scan in [Scan::All, Scan::Leased] {
        scripts.add(rule, [Put(start_with_entry()), Expire, Walk(scan)]);
    }

    let rule = "a_scan_finds_every_row_that_is_leased_queued_or_due";
    let (queue, hour) = (rand::random::<u64>() | (1 << 63), Duration::from_hours(1));
    let place = |queue, delay| Some(Queued { queue, delay });
    let (soon, later) = (place(Queue(queue), SLACK), place(Queue(queue), hour));
    let (elsewhere, live) = (place(Queue(!queue), SLACK), Lease::For(hour));
    let (queued, leased) = (Walk(Scan::Queued), Walk(Scan::Leased));
    let due = [Wait(2 * SLACK), Walk(Scan::Due(Queue(queue)))];
    let found = [queued.clone(), leased];
    for writes in [
        &[put(start, ENDED, soon)][..],
        &[put(start, ENDED, None), put(step, Lease::Keep, soon)],
        &[put(start, ENDED, later), put(step, Lease::Keep, soon)],
        &[put(start, ENDED, elsewhere), put(take_over, ENDED, soon)],
        &[put(start, live, soon), put(renew, ENDED, soon)],
    ] {
        scripts.add(rule, [writes, &due, &found].concat());
    }
    scripts.add(rule, [&[put(start, ENDED, later)][..], &found].concat());
    let writes = [Put(free()), put(start, live, elsewhere)];
    scripts.add(rule, [writes, found].concat());
    let unleased = put(complete, Lease::None, soon);
    scripts.add(rule, [put(start, live, soon), unleased, queued]);
}

fn put(kind: Kind, lease: Lease, queue: Option<Queued>) -> Action {
    Put(Write {
        lease,
        queue,
        ..kind()
    })
}
