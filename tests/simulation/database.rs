//! The far end of the network: applies each call that arrives, and notes what came of it.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    sync::Arc,
};

use tokio::{runtime::Runtime, time::advance};
use tower_idempotency::{
    MemoryStore,
    store::{Bytes, ClaimOutcome, KeyState, Owner, Ownership, StorageKey},
};

use crate::{
    backing::Backing,
    flawed::FlawedStore,
    history::{Acquisition, History},
    link::{Message, Operation, Outcome},
    plan::{Millis, ms},
    sabotage::Sabotage,
    world::paused_runtime,
};

pub(crate) struct Database {
    store: Arc<dyn Backing>,
    sabotage: Sabotage,
    /// The store's own clock, and how far it has been advanced.
    runtime: Runtime,
    clock: Millis,
    /// Tokens are random, so the trace numbers them in order of appearance.
    owners: Vec<Owner>,
    found_running: HashSet<Owner>,
    /// The owners that have ended their own lease.
    lapsed: HashSet<Owner>,
    /// The owners whose transactions have committed, or no longer can.
    ended_transactions: HashSet<Owner>,
    /// The name of each step that the store has accepted.
    recorded: BTreeMap<StorageKey, BTreeSet<Bytes>>,
}

impl Database {
    pub(crate) fn new(sabotage: Sabotage) -> Self {
        let runtime = paused_runtime();
        let store: Arc<dyn Backing> = match sabotage {
            Sabotage::Store(flaw) => Arc::new(FlawedStore::new(flaw)),
            _ => Arc::new(runtime.block_on(async { MemoryStore::new() })),
        };
        Self {
            store,
            sabotage,
            runtime,
            clock: 0,
            owners: Vec::new(),
            found_running: HashSet::new(),
            lapsed: HashSet::new(),
            ended_transactions: HashSet::new(),
            recorded: BTreeMap::new(),
        }
    }

    pub(crate) fn apply(&mut self, message: &Message, history: &mut History) -> Outcome {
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
            (Operation::Renew, Outcome::Written(Ownership::Held)) => {
                history.saw("lease renewed");
                if message.claim.lease().is_zero() {
                    self.lapsed.insert(owner);
                } else if self.lapsed.contains(&owner) {
                    history.renewed_after_lapse.insert(owner);
                }
            }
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

    pub(crate) fn label(&mut self, message: &Message) -> String {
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
