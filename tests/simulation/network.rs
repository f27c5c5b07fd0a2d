//! Carries store calls from the processes to the one store, badly.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::{Arc, mpsc},
};

use rand::{RngExt, seq::IndexedRandom};
use tokio::{runtime::Runtime, time::advance};
use tower_idempotency::{
    MemoryStore,
    store::{Bytes, ClaimOutcome, KeyState, Owner, Ownership, StorageKey},
};

use crate::{
    backing::Backing,
    flawed::{Flaw, FlawedStore},
    history::{Acquisition, History, Life, Log},
    link::{Caller, Link, Message, Operation, Outcome},
    plan::{Fault, Millis, Plan, Rng, STORM, ms, trouble},
    world::paused_runtime,
};

/// A bug put in on purpose, which the simulation should catch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Sabotage {
    None,
    Store(Flaw),
    /// Only each owner's first completion is carried, as if the engine did not retry.
    NoCompletionRetry,
    NoReleaseRetry,
    NoRenewal,
    OneScope,
    OneFingerprint,
    /// A transaction commits though its attempt has lost the key.
    NoCommitFence,
    /// The response is stored before its transaction commits.
    StageCompletes,
    /// A step's transaction commits its writes though its statement's check fails.
    NoStepFence,
}

enum Packet {
    /// With the caller that waits, and how long the reply will take.
    Call(Message, Option<Caller>, Millis),
    /// Its reply is replaced by an error.
    Doomed(Message, Caller),
    Reply(Caller, Outcome),
}

pub(crate) struct Network {
    store: Arc<dyn Backing>,
    sabotage: Sabotage,
    /// The store's own clock, and how far it has been advanced.
    runtime: Runtime,
    clock: Millis,
    outbox: mpsc::Sender<(Message, Caller)>,
    inbox: mpsc::Receiver<(Message, Caller)>,
    /// By time of arrival, then by order of sending.
    in_flight: BTreeMap<(Millis, usize), Packet>,
    posted: usize,
    /// How long the store takes for each call, one at a time, and when it is next free.
    service_time: Millis,
    busy_until: Millis,
    outages: BTreeMap<Life, Millis>,
    /// Tokens are random, so the trace numbers them in order of appearance.
    owners: Vec<Owner>,
    tried_to_settle: HashSet<Owner>,
    found_running: HashSet<Owner>,
    /// The owners whose transactions have committed, or no longer can.
    ended_transactions: HashSet<Owner>,
    /// The name of each step that the store has accepted.
    recorded: BTreeMap<StorageKey, BTreeSet<Bytes>>,
}

impl Network {
    pub(crate) fn new(sabotage: Sabotage, service_time: Millis) -> Self {
        let runtime = paused_runtime();
        let store: Arc<dyn Backing> = match sabotage {
            Sabotage::Store(flaw) => Arc::new(FlawedStore::new(flaw)),
            _ => Arc::new(runtime.block_on(async { MemoryStore::new() })),
        };
        let (outbox, inbox) = mpsc::channel();
        Self {
            store,
            sabotage,
            runtime,
            clock: 0,
            outbox,
            inbox,
            in_flight: BTreeMap::new(),
            posted: 0,
            service_time,
            busy_until: 0,
            outages: BTreeMap::new(),
            owners: Vec::new(),
            tried_to_settle: HashSet::new(),
            found_running: HashSet::new(),
            ended_transactions: HashSet::new(),
            recorded: BTreeMap::new(),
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
                    let outcome = self.apply(&message, history);
                    if let Some(caller) = caller {
                        self.post(now + delay, Packet::Reply(caller, outcome));
                    }
                }
                Packet::Doomed(message, caller) => {
                    self.apply(&message, history);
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
            return self.post(self.busy_until, Packet::Call(message, Some(caller), 0));
        };
        history.troubled.push(message.life);
        history.saw(match fault {
            Fault::Fails | Fault::Vanishes => "call never arrives",
            Fault::ArrivesLate | Fault::FailsThenArrives => "call arrives late",
            Fault::ArrivesTwice => "call arrives twice",
            Fault::ReplyLost | Fault::ReplyFails | Fault::ReplyLate => "reply lost or late",
        });
        let label = self.label(&message);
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

    fn apply(&mut self, message: &Message, history: &mut History) -> Outcome {
        let (store, claim) = (&self.store, &message.claim);
        let (sabotage, ended) = (self.sabotage, &mut self.ended_transactions);
        let outcome = self.runtime.block_on(async {
            if history.now > self.clock {
                advance(ms(history.now - self.clock)).await;
            }
            match message.operation.clone() {
                Operation::Claim => store.claim(claim).await.map(Outcome::Claimed),
                Operation::Renew => store.renew(claim).await.map(Outcome::Written),
                Operation::Complete(bytes) => {
                    store.complete(claim, bytes).await.map(Outcome::Written)
                }
                Operation::Release => store.release(claim).await.map(|()| Outcome::Released),
                Operation::Stage(bytes) if sabotage == Sabotage::StageCompletes => {
                    store.complete(claim, bytes).await.map(Outcome::Written)
                }
                // A copy that arrives after the transaction's end finds its connection closed.
                Operation::Stage(_) | Operation::Commit(..) | Operation::CommitStep(..)
                    if ended.contains(&claim.owner()) =>
                {
                    Ok(Outcome::Failed)
                }
                Operation::Stage(_) if sabotage == Sabotage::NoCommitFence => {
                    Ok(Outcome::Written(Ownership::Held))
                }
                Operation::Stage(_) => store.renew(claim).await.map(Outcome::Written),
                Operation::Commit(bytes, run) => {
                    ended.insert(claim.owner());
                    let ownership = store.complete(claim, bytes).await?;
                    if ownership == Ownership::Held || sabotage == Sabotage::NoCommitFence {
                        history.commits.push(history.runs[run].request);
                    }
                    Ok(Outcome::Written(ownership))
                }
                Operation::Abandon => {
                    ended.insert(claim.owner());
                    store.abandon(claim).await.map(Outcome::Abandoned)
                }
                Operation::RecordStep(step) => {
                    store.record_step(claim, step).await.map(Outcome::Written)
                }
                Operation::Suspend => store.suspend(claim).await.map(Outcome::Suspended),
                Operation::CommitStep(step, order) => {
                    ended.insert(claim.owner());
                    let ownership = store.commit_step(claim, step).await?;
                    if ownership == Ownership::Held || sabotage == Sabotage::NoStepFence {
                        history.shop.orders.push(order);
                    }
                    Ok(Outcome::Written(ownership))
                }
                Operation::ReadStep(name) => Ok(Outcome::StepRead(store.step(claim, &name).await)),
            }
        });
        self.clock = history.now;
        let outcome = outcome.unwrap();
        if history.trace.is_some() {
            let label = self.label(message);
            match &outcome {
                Outcome::Claimed(ClaimOutcome::Held(record)) | Outcome::Suspended(Some(record)) => {
                    history.note(format_args!("{label} -> {:?}", record.state()));
                }
                _ => history.note(format_args!("{label} -> {outcome:?}")),
            }
        }
        self.observe(message, &outcome, history);
        outcome
    }

    fn observe(&mut self, message: &Message, outcome: &Outcome, history: &mut History) {
        let (owner, storage_key) = (message.claim.owner(), *message.claim.storage_key());
        match (&message.operation, outcome) {
            (_, &Outcome::Claimed(ClaimOutcome::Acquired { attempt, .. })) => {
                if self.found_running.contains(&owner) {
                    history.saw("waiter acquires the key");
                }
                let scoped = message.claim.key();
                let name = (scoped.caller().value(), scoped.key());
                let mut keys = history.requests.iter().map(|sent| sent.call.key);
                let Some(key) = keys.find(|key| (key.user, key.text) == name) else {
                    return;
                };
                let (life, settled) = (message.life, false);
                let recorded = self.recorded.get(&storage_key).into_iter().flatten();
                history.acquisitions.push(Acquisition {
                    key,
                    life,
                    owner,
                    attempt,
                    recorded: recorded.cloned().collect(),
                    settled,
                });
            }
            (_, Outcome::Claimed(ClaimOutcome::Held(record))) => match record.state() {
                KeyState::Running => drop(self.found_running.insert(owner)),
                KeyState::Completed if self.found_running.contains(&owner) => {
                    history.saw("waiter finds the response");
                }
                _ => {}
            },
            (_, Outcome::Claimed(ClaimOutcome::Settled)) => {
                history.saw("claim arrives after its release")
            }
            (Operation::Renew, Outcome::Written(Ownership::Held)) => history.saw("lease renewed"),
            (Operation::Renew, _) => history.saw("renewal refused"),
            (Operation::Complete(_), Outcome::Written(Ownership::Lost)) => {
                history.saw("completion refused")
            }
            (Operation::Stage(_), Outcome::Written(Ownership::Lost)) => {
                history.saw("transaction lost its key");
            }
            (_, Outcome::Abandoned(Some(record))) if record.response().is_some() => {
                let own = history.acquisitions.iter().find(|it| it.owner == owner);
                if own.is_some_and(|own| own.attempt == record.attempt()) {
                    history.saw("commit found after its reply was lost");
                }
            }
            (
                Operation::RecordStep(step) | Operation::CommitStep(step, _),
                Outcome::Written(Ownership::Held),
            ) => {
                let recorded = self.recorded.entry(storage_key).or_default();
                recorded.insert(step.name.clone());
            }
            (Operation::RecordStep(_), _) => history.saw("step refused"),
            (Operation::CommitStep(..), Outcome::Written(_)) => {
                history.saw("step's transaction lost its key");
            }
            (_, Outcome::Suspended(None)) => history.saw("key suspended"),
            _ => {}
        }
        if let Operation::Complete(_) | Operation::Release = message.operation {
            for acquisition in &mut history.acquisitions {
                acquisition.settled |= acquisition.owner == owner;
            }
        }
    }

    fn label(&mut self, message: &Message) -> String {
        let Message {
            life,
            claim,
            operation,
        } = message;
        if !self.owners.contains(&claim.owner()) {
            self.owners.push(claim.owner());
        }
        let owner = self
            .owners
            .iter()
            .position(|seen| *seen == claim.owner())
            .unwrap();
        let operation = match operation {
            Operation::Claim => "claim",
            Operation::Renew => "renew",
            Operation::Complete(_) => "complete",
            Operation::Release => "release",
            Operation::Stage(_) => "stage",
            Operation::Commit(..) => "commit",
            Operation::Abandon => "abandon",
            Operation::RecordStep(step) => &format!("step {}", step.name.escape_ascii()),
            Operation::Suspend => "suspend",
            Operation::CommitStep(..) => "order's commit",
            Operation::ReadStep(_) => "order's read",
        };
        let (user, key) = (claim.key().caller().value(), claim.key().key());
        format!("life {life}: {operation} of {user} {key} by owner {owner}")
    }
}
