//! Carries store calls from the processes to the one store, badly.

use std::{
    collections::{BTreeMap, HashSet},
    sync::{Arc, mpsc},
};

use rand::{RngExt, seq::IndexedRandom};
use tower_idempotency::store::{Owner, Ownership};

use crate::{
    database::Database,
    history::{History, Life, Log},
    link::{Caller, Link, Message, Operation, Outcome},
    plan::{Fault, Millis, Plan, Rng, STORM, trouble},
    sabotage::Sabotage,
};

enum Packet {
    /// With the caller that waits, and how long the reply will take.
    Call(Message, Option<Caller>, Millis),
    /// Its reply is replaced by an error.
    Doomed(Message, Caller),
    Reply(Caller, Outcome),
}

pub(crate) struct Network {
    database: Database,
    sabotage: Sabotage,
    outbox: mpsc::Sender<(Message, Caller)>,
    inbox: mpsc::Receiver<(Message, Caller)>,
    /// By time of arrival, then by order of sending.
    in_flight: BTreeMap<(Millis, usize), Packet>,
    posted: usize,
    /// How long the store takes for each call, one at a time, and when it is next free.
    service_time: Millis,
    busy_until: Millis,
    outages: BTreeMap<Life, Millis>,
    tried_to_settle: HashSet<Owner>,
}

impl Network {
    pub(crate) fn new(sabotage: Sabotage, service_time: Millis) -> Self {
        let (outbox, inbox) = mpsc::channel();
        Self {
            database: Database::new(sabotage),
            sabotage,
            outbox,
            inbox,
            in_flight: BTreeMap::new(),
            posted: 0,
            service_time,
            busy_until: 0,
            outages: BTreeMap::new(),
            tried_to_settle: HashSet::new(),
        }
    }

    pub(crate) fn link(&self, life: Life, log: Log) -> Link {
        let (outbox, statements) = (self.outbox.clone(), Arc::default());
        Link {
            life,
            log,
            outbox,
            statements,
        }
    }

    pub(crate) fn cut(&mut self, life: Life, until: Millis) {
        self.outages.insert(life, until);
    }

    /// Drops what a dying process's destructors sent, since a real crash runs none.
    pub(crate) fn forget_unsent(&mut self) {
        self.inbox.try_iter().for_each(drop);
    }

    pub(crate) fn is_quiet(&self) -> bool {
        self.in_flight.is_empty()
    }

    /// Takes the calls made since the last step, and delivers whatever is due.
    pub(crate) fn step(&mut self, plan: &Plan, rng: &mut Rng, history: &mut History) {
        while let Ok((message, caller)) = self.inbox.try_recv() {
            let now = history.now;
            let fault = if self
                .outages
                .get(&message.life)
                .is_some_and(|until| now < *until)
            {
                Some(Fault::Fails)
            } else if now < STORM && rng.random_bool(plan.fault_rate) {
                plan.faults.choose(rng).copied()
            } else {
                None
            };
            self.accept(message, caller, fault, rng, history);
        }
        let now = history.now;
        while let Some(due) = self
            .in_flight
            .first_entry()
            .filter(|due| due.key().0 <= now)
        {
            match due.remove() {
                Packet::Call(message, caller, delay) => {
                    let outcome = self.database.apply(&message, history);
                    if let Some(caller) = caller {
                        self.post(now + delay, Packet::Reply(caller, outcome));
                    }
                }
                Packet::Doomed(message, caller) => {
                    self.database.apply(&message, history);
                    self.post(now, Packet::Reply(caller, Outcome::Failed));
                }
                Packet::Reply(caller, outcome) => drop(caller.send(outcome)),
            }
        }
    }

    fn accept(
        &mut self,
        message: Message,
        caller: Caller,
        fault: Option<Fault>,
        rng: &mut Rng,
        history: &mut History,
    ) {
        let now = history.now;
        let (soon, late) = (now + rng.random_range(0..2) * 50, now + trouble(rng));
        if let Some(outcome) = self.swallow(&message, history) {
            return self.post(soon, Packet::Reply(caller, outcome));
        }
        let Some(fault) = fault else {
            if self.service_time == 0 {
                return self.post(soon, Packet::Call(message, Some(caller), 0));
            }
            self.busy_until = self.busy_until.max(now) + self.service_time;
            let wait = self.busy_until - now;
            history.longest_wait_in_store = history.longest_wait_in_store.max(wait);
            if matches!(message.operation, Operation::Claim) {
                history.claim_waits.insert(message.claim.owner(), wait);
            }
            return self.post(self.busy_until, Packet::Call(message, Some(caller), 0));
        };
        history.troubled.push(message.life);
        history.saw(match fault {
            Fault::Fails | Fault::Vanishes => "call never arrives",
            Fault::ArrivesLate | Fault::FailsThenArrives => "call arrives late",
            Fault::ArrivesTwice => "call arrives twice",
            Fault::ReplyLost | Fault::ReplyFails | Fault::ReplyLate => "reply lost or late",
        });
        let label = self.database.label(&message);
        history.note(format_args!("{label} meets {fault:?}"));
        match fault {
            Fault::Fails => self.post(soon, Packet::Reply(caller, Outcome::Failed)),
            Fault::Vanishes => {}
            Fault::ArrivesLate => self.post(late, Packet::Call(message, Some(caller), 0)),
            Fault::FailsThenArrives => {
                self.post(soon, Packet::Reply(caller, Outcome::Failed));
                self.post(late, Packet::Call(message, None, 0));
            }
            Fault::ArrivesTwice => {
                // The caller hears of the first copy or, as when a driver resends, of the second.
                let (first, second, again) = match rng.random() {
                    true => (Some(caller), None, late),
                    false => (None, Some(caller), soon + 100),
                };
                self.post(soon, Packet::Call(message.clone(), first, 0));
                self.post(again, Packet::Call(message, second, 0));
            }
            Fault::ReplyLost => self.post(soon, Packet::Call(message, None, 0)),
            Fault::ReplyFails => self.post(soon, Packet::Doomed(message, caller)),
            Fault::ReplyLate => self.post(soon, Packet::Call(message, Some(caller), late - now)),
        }
    }

    /// The false success that the sabotage gives in place of carrying `message`.
    fn swallow(&mut self, message: &Message, history: &mut History) -> Option<Outcome> {
        let mut is_retry = || !self.tried_to_settle.insert(message.claim.owner());
        let (sabotage, outcome) = match message.operation {
            Operation::Complete(_) if is_retry() => {
                history.saw("completion retried");
                (
                    Sabotage::NoCompletionRetry,
                    Outcome::Written(Ownership::Held),
                )
            }
            Operation::Release if is_retry() => {
                history.saw("release retried");
                (Sabotage::NoReleaseRetry, Outcome::Released)
            }
            Operation::Renew => (Sabotage::NoRenewal, Outcome::Written(Ownership::Held)),
            _ => return None,
        };
        (self.sabotage == sabotage).then_some(outcome)
    }

    fn post(&mut self, arrival: Millis, packet: Packet) {
        self.posted += 1;
        self.in_flight.insert((arrival, self.posted), packet);
    }
}
