//! The far end of the network: applies each call that arrives, and locks rows as a fence does.

use std::{
    collections::HashSet,
    time::{Duration, SystemTime},
};

use tower_idempotency::store::{FencedEntry, Holder, Purpose, Version, Write, Written};

use crate::{
    history::History,
    link::{Call, Message, Outcome},
    plan::{Plan, Rng},
    sabotage::Sabotage,
    table::Table,
    witness::Witness,
};

/// A transaction that has passed the fence.
struct Open {
    entry: FencedEntry,
    /// When the database ends it for being idle.
    until: SystemTime,
}

/// How a call reaches the store.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Arrival {
    /// Its caller gets the answer, so a write waits for the replica.
    Answered,
    Unanswered,
    /// The store lets no work start just then.
    WhileFull,
}

pub(crate) struct Database {
    table: Table,
    pub(crate) witness: Witness,
    sabotage: Sabotage,
    conflicts_have_times: bool,
    open: Vec<Open>,
    /// The holders whose transactions have committed, or no longer can. Each has only one.
    ended: HashSet<Holder>,
}

impl Database {
    pub(crate) fn new(plan: &Plan, sabotage: Sabotage) -> Self {
        Self {
            table: Table::new(sabotage),
            witness: Witness::default(),
            sabotage,
            conflicts_have_times: plan.conflicts_have_times,
            open: Vec::new(),
            ended: HashSet::new(),
        }
    }

    pub(crate) fn has_open_transactions(&self) -> bool {
        !self.open.is_empty()
    }

    pub(crate) fn end_idle_transactions(&mut self, now: SystemTime) {
        let idle = self.open.extract_if(.., |open| open.until <= now);
        self.ended.extend(idle.map(|open| open.entry.holder));
    }

    pub(crate) fn fail_over(&mut self, rng: &mut Rng, history: &mut History) {
        self.end_idle_transactions(history.clock() + Duration::from_hours(24));
        for key in self.table.fail_over(rng) {
            self.witness.set_back(key, history);
        }
    }

    /// Notes the rows that are live now.
    pub(crate) fn take_stock(&self, history: &mut History) {
        let (now, rows) = (history.clock(), self.table.rows.iter());
        let live = rows.filter(|(_, row)| row.times.expires > now);
        history.rows_left = live.map(|(key, row)| (*key, row.clone())).collect();
    }

    /// `None` if the call has to wait for a transaction.
    pub(crate) fn apply(
        &mut self,
        message: &Message,
        arrival: Arrival,
        history: &mut History,
    ) -> Option<Outcome> {
        let (key, now) = (&message.key, history.clock());
        if self.table.expire(key, now) {
            self.witness.expired(*key);
        }
        let before = self.table.rows.get(key).cloned();
        let outcome = match &message.call {
            Call::Read => Outcome::Read(self.table.read(key, now)),
            Call::Write(expected, write) => {
                self.write(message, *expected, write, arrival, history)?
            }
            Call::Stage(entry) => self.stage(entry, now),
            Call::Commit(entry, _) => match self.end(entry.holder) {
                Some(_) if self.sabotage == Sabotage::FenceCommitsAtOnce => Outcome::Committed,
                Some(open) => {
                    self.table.add(&open.entry);
                    Outcome::Committed
                }
                None => Outcome::Failed,
            },
            Call::RollBack(holder) => {
                self.end(*holder);
                Outcome::RolledBack
            }
            Call::ReadEntry(id) => {
                Outcome::Entry(before.as_ref().and_then(|row| row.entry(*id).cloned()))
            }
        };
        Some(self.witness.observe(message, before, outcome, history))
    }

    fn write(
        &mut self,
        Message { key, .. }: &Message,
        expected: Option<Version>,
        write: &Write,
        arrival: Arrival,
        history: &mut History,
    ) -> Option<Outcome> {
        let now = history.clock();
        let is_as_expected = self.table.is_at(key, expected, now);
        let holder = self.table.rows.get(key).and_then(|row| row.holder);
        if is_as_expected
            && (write.holder != holder || write.entries_seen.is_some())
            && self.open.iter().any(|open| open.entry.key == *key)
            && self.sabotage != Sabotage::FenceTakesNoLock
        {
            history.saw("write waits for a transaction");
            return None;
        }
        if !(is_as_expected && self.table.has_entries_for(key, write)) {
            let mut row = self.table.conflict(key, now);
            match &mut row {
                Some(row)
                    if row.version == write.version
                        && self.sabotage == Sabotage::AcknowledgesItsOwnCopy =>
                {
                    return Some(Outcome::Written(Written::Yes));
                }
                Some(row) if !self.conflicts_have_times => row.times = None,
                _ => {}
            }
            return Some(Outcome::Written(Written::Conflict(row)));
        }
        if arrival == Arrival::WhileFull && write.purpose.starts_work() {
            return Some(Outcome::Refused);
        }
        self.table.write(*key, write, now);
        if arrival != Arrival::Unanswered && write.purpose != Purpose::Renew {
            self.table.replicate(key);
        }
        Some(Outcome::Written(Written::Yes))
    }

    fn stage(&mut self, entry: &FencedEntry, now: SystemTime) -> Outcome {
        // A copy that arrives after the transaction's end finds its connection closed.
        if self.ended.contains(&entry.holder) {
            return Outcome::Failed;
        }
        if self.open.iter().all(|it| it.entry.holder != entry.holder) {
            if !self.table.admits(entry) {
                self.ended.insert(entry.holder);
                return Outcome::FencedOut;
            }
            if self.sabotage == Sabotage::FenceCommitsAtOnce {
                self.table.add(entry);
            }
            let (entry, until) = (entry.clone(), now + entry.max_idle);
            self.open.push(Open { entry, until });
        }
        Outcome::Staged
    }

    fn end(&mut self, holder: Holder) -> Option<Open> {
        self.ended.insert(holder);
        let is_its = |open: &mut Open| open.entry.holder == holder;
        self.open.extract_if(.., is_its).next()
    }
}
