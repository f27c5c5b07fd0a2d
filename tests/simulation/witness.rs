//! Tells from each call and its outcome what has happened to a key. It never decodes a record, so it
//! does not share the layer's mistakes.

use std::{
    collections::{HashMap, HashSet},
    hash::Hash,
    time::SystemTime,
};

use tower_idempotency::store::{
    Bytes, Holder, Lease, Purpose, StorageKey, Version, Write, Written,
};

use crate::{
    history::{Acquisition, Era, History, Intervention, Life},
    link::{Call, Effect, Message, Outcome},
    operation::Operation,
    operator::Deed,
    table::Stored,
};

/// What is known of a row at one version.
#[derive(Clone, Default)]
struct Facts {
    /// Its holder, or else the last that it had.
    owner: Option<Holder>,
    /// The entries that the store has accepted since an operator last cleared them.
    recorded: Vec<Bytes>,
    /// Who freed the key, and when.
    freed: Option<(Life, SystemTime)>,
    deed: Option<Deed>,
}

#[derive(Default)]
pub(crate) struct Witness {
    facts: HashMap<Version, Facts>,
    /// The holder in each write that was sent, since the next may expect one that never lands.
    writers: HashMap<Version, Holder>,
    eras: HashMap<StorageKey, Era>,
    /// When a write of each life's last reached each key.
    met_at: HashMap<StorageKey, HashMap<Life, SystemTime>>,
    /// The same, as it stood when the key last lost its row, by expiry or in a failover.
    met_before_gone: HashMap<StorageKey, HashMap<Life, SystemTime>>,
    found_running: HashSet<Holder>,
    names: HashMap<StorageKey, String>,
    /// Both are random, so the trace numbers them in order of appearance.
    holders: HashMap<Holder, usize>,
    versions: HashMap<Version, usize>,
}

impl Witness {
    pub(crate) fn sent(&mut self, message: &Message) {
        if let Call::Write(_, write) = &message.call {
            self.writers
                .extend(write.holder.map(|it| (write.version, it)));
        }
    }

    pub(crate) fn expired(&mut self, key: StorageKey) {
        *self.eras.entry(key).or_default() += 1;
        self.gone(key);
    }

    pub(crate) fn set_back(&mut self, key: StorageKey, history: &mut History) {
        history.saw("failover loses a write");
        let name = self.names.get(&key).map_or("", String::as_str);
        history.note(format_args!("the replica lacks a write of {name}"));
        self.gone(key);
    }

    fn gone(&mut self, key: StorageKey) {
        self.met_before_gone.insert(key, self.met_at[&key].clone());
    }

    /// `before` is the row that the call met. Returns the outcome, which now names any acquisition.
    pub(crate) fn observe(
        &mut self,
        message: &Message,
        before: Option<Stored>,
        outcome: Outcome,
        history: &mut History,
    ) -> Outcome {
        if history.trace.is_some() {
            let (label, outcome) = (self.label(message), self.describe(&outcome));
            history.note(format_args!("{label} -> {outcome}"));
        }
        if let Call::Write(..) = message.call {
            let met_at = self.met_at.entry(message.key).or_default();
            met_at.insert(message.life, history.clock());
        }
        match (&message.call, &outcome, &before) {
            (Call::Write(_, write), Outcome::Written(Written::Yes), _) => {
                self.written(message, write, before.as_ref(), history);
                if write.purpose.starts_work() {
                    return Outcome::Acquired(history.acquisitions.len() - 1);
                }
            }
            (Call::Write(expected, write), Outcome::Written(_), Some(row)) => {
                let situation = self.conflict(message, *expected, write, row, history.clock());
                situation.into_iter().for_each(|it| history.saw(it));
            }
            (_, Outcome::Refused, _) => history.saw("claim refused by a full store"),
            (Call::Stage(entry), Outcome::Staged, _) => history.fenced.push(entry.holder),
            (_, Outcome::FencedOut, _) => history.saw("transaction lost its key"),
            (Call::Commit(entry, effect), Outcome::Committed, _) => {
                match *effect {
                    Effect::OfRun => {
                        let request = history.run_of(entry.holder).unwrap().request;
                        history.commits.push(request);
                    }
                    Effect::Order(order) => history.shop.orders.push(order),
                }
                if let Some(facts) = before.and_then(|row| self.facts.get_mut(&row.version)) {
                    facts.recorded.push(entry.bytes.clone());
                }
            }
            _ => {}
        }
        outcome
    }

    fn written(
        &mut self,
        message: &Message,
        write: &Write,
        before: Option<&Stored>,
        history: &mut History,
    ) {
        let (key, now) = (message.key, history.clock());
        let old = before.map_or_else(Facts::default, |row| self.facts[&row.version].clone());
        if let (Some(owner), Lease::For(lease)) = (write.holder, write.lease) {
            let ends = history.lease_ends.entry(owner).or_insert(now);
            *ends = (now + lease).max(*ends);
        }
        let era = self.eras.entry(key).or_default();
        let mut facts = Facts {
            owner: write.holder.or(old.owner),
            recorded: [&old.recorded[..], &write.appends].concat(),
            freed: (write.purpose == Purpose::Free).then_some((message.life, now)),
            deed: Deed::of(write),
        };
        match (facts.deed, Operation::of(write), write.holder) {
            (Some(deed), ..) => {
                if old.deed != facts.deed {
                    history.interventions.push(Intervention {
                        key,
                        deed,
                        at: history.now,
                        era: *era,
                        had_lapsed: before.is_some_and(|row| row.has_lapsed(now)),
                        acquisitions: history.acquisitions.len(),
                    });
                    *era += Era::from(deed == Deed::Forget);
                }
                if write.clears {
                    facts.recorded.clear();
                }
            }
            (_, Operation::Claim, Some(owner)) => {
                if self.found_running.contains(&owner) {
                    history.saw("waiter acquires the key");
                }
                let met_at = (self.met_before_gone.get(&key)).and_then(|it| it.get(&message.life));
                let is_takeover = write.purpose == Purpose::TakeOver;
                history.acquisitions.push(Acquisition {
                    key,
                    era: *era,
                    life: message.life,
                    owner,
                    taken_from: old.owner.filter(|old| is_takeover && *old != owner),
                    outlived_its_row: met_at.is_some_and(|at| *at > message.sent_at),
                    recorded: old.recorded,
                });
            }
            (_, Operation::Renew, _) => history.saw("lease renewed"),
            (_, Operation::Suspend, _) => history.saw("key suspended"),
            (_, Operation::Release, Some(_)) if write.holder == old.owner => {
                history.saw("takeover cancelled");
            }
            (_, Operation::Release, Some(_)) => history.saw("takeover undone"),
            _ => {}
        }
        self.facts.insert(write.version, facts);
    }

    /// The situation, if the conflict is one.
    fn conflict(
        &mut self,
        message: &Message,
        expected: Option<Version>,
        write: &Write,
        row: &Stored,
        now: SystemTime,
    ) -> Option<&'static str> {
        let facts = &self.facts[&row.version];
        let writer = expected.and_then(|version| self.writers.get(&version).copied());
        let is_own = writer.is_none() || writer == facts.owner;
        let is_released = |(life, at)| life == message.life && at > message.sent_at;
        Some(match (Operation::of(write), write.holder) {
            _ if row.version == write.version => "write meets its own copy",
            (Operation::Suspend, _) if expected == Some(row.version) => {
                "commit found after its reply was lost"
            }
            _ if expected == Some(row.version) => "commit defeats a write",
            (Operation::Claim, _) if facts.freed.is_some_and(is_released) => {
                "claim arrives after its release"
            }
            (Operation::Claim, Some(owner)) if row.holder.is_some() && !row.has_lapsed(now) => {
                self.found_running.insert(owner);
                return None;
            }
            (Operation::Claim, Some(owner))
                if self.found_running.contains(&owner)
                    && row.times.lease_ends.is_none()
                    && facts.freed.is_none() =>
            {
                "waiter finds the response"
            }
            (Operation::Complete, _) if is_own && row.holder.is_some() => {
                "completion meets its own renewal"
            }
            _ if is_own => return None,
            (Operation::Renew, _) => "renewal refused",
            (Operation::Complete, _) => "completion refused",
            (Operation::Step, _) => "step refused",
            _ => return None,
        })
    }

    pub(crate) fn label(&mut self, message: &Message) -> String {
        let mut by = |holder| format!("by owner {}", number(&mut self.holders, holder));
        let call = match &message.call {
            Call::Read => "read".into(),
            Call::ReadEntry(_) => "read of an entry".into(),
            Call::Stage(entry) => format!("stage {}", by(entry.holder)),
            Call::Commit(entry, _) => format!("commit {}", by(entry.holder)),
            Call::RollBack(holder) => format!("rollback {}", by(*holder)),
            Call::Write(expected, write) => {
                if let Some(key) = &write.caller {
                    let name = format!("{} {}", key.caller().value(), key.key());
                    self.names.insert(message.key, name);
                }
                let holder = write.holder.map(|it| number(&mut self.holders, it));
                let expected = expected.map(|it| number(&mut self.versions, it));
                let version = number(&mut self.versions, write.version);
                let (operation, seen) = (Operation::of(write), write.entries_seen);
                let what = Deed::of(write).map_or(format!("{operation:?}"), |it| format!("{it:?}"));
                format!(
                    "{what} from version {expected:?} to {version}, owner {holder:?}, saw {seen:?}"
                )
            }
        };
        let name = self.names.get(&message.key).map_or("", String::as_str);
        format!("life {}: {name}: {call}", message.life)
    }

    fn describe(&mut self, outcome: &Outcome) -> String {
        match outcome {
            Outcome::Read(Some((row, _))) | Outcome::Written(Written::Conflict(Some(row))) => {
                let version = number(&mut self.versions, row.version);
                format!("finds version {version} with {} entries", row.entries)
            }
            Outcome::Entry(entry) => format!("finds it: {}", entry.is_some()),
            outcome => format!("{outcome:?}"),
        }
    }
}

fn number<T: Eq + Hash>(numbers: &mut HashMap<T, usize>, token: T) -> usize {
    let next = numbers.len();
    *numbers.entry(token).or_insert(next)
}
