//! A plain store that is correct but for one chosen flaw.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use tokio::{task::yield_now, time::Instant};
use tower_idempotency::store::{
    Bytes, Caller, Claim, ClaimOutcome, Owner, Ownership, Record, SETTLED_OWNERS_KEPT, ScopedKey,
    StepEntry, StorageKey, Store, StoreError, async_trait,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flaw {
    None,
    ClaimNotAtomic,
    RenewNotAtomic,
    CompleteNotAtomic,
    ReleaseNotAtomic,
    RenewIgnoresOwner,
    CompleteIgnoresOwner,
    ReleaseIgnoresOwner,
    NoExpiry,
    LeaseNeverLapses,
    RecordExpiresWithLease,
    ReplayExtendsTtl,
    RepeatedCompleteExtendsTtl,
    TtlCountsFromClaim,
    RenewKeepsExpiry,
    AlwaysTakesOver,
    TakeoverIgnoresFingerprint,
    RepeatedClaimIsRefused,
    ReleaseDeletesTakeover,
    ReleaseForgetsPreviousOwner,
    ReleaseNeedsRecord,
    RemembersOneSettledOwner,
    CompleteNeedsRecord,
    ResponseIsText,
    ResponseCutAt64Kib,
    KeyEndsAtNul,
    IgnoresScope,
    UnreadableIsAbsent,
    RenewFails,
    RenewHangs,
    RenewPanics,
    StepIgnoresOwner,
    StepIgnoresSettling,
    StepNotAtomic,
    StepRenewsLease,
    StepExtendsExpiry,
    RepeatedStepReplaces,
    RepeatedStepIsAdded,
    ChangedStepIsHeld,
    /// Both that and `StepIgnoresOwner`.
    StepIsUnchecked,
    OrdinaryRecordTakesSteps,
    StepNameIsText,
    StepCutAt64Kib,
    KeepsOneHundredSteps,
    TakeoverLeavesOutSteps,
    RepeatedClaimLeavesOutSteps,
    OrdinaryClaimResumes,
    ResumableClaimReruns,
    NoResumeWindow,
    TakeoverRestartsWindow,
    ReleaseDropsSteps,
    StepsOutliveRecord,
    SuspendIgnoresOwner,
    SuspendNotAtomic,
    SuspendKeepsLease,
    SuspendKeepsExpiry,
    SuspendDoesNotSettle,
    SuspendHidesRecord,
    RepeatedSuspendExtendsTtl,
}

#[derive(Clone)]
struct Row {
    /// The first claim, for the key and the fingerprint.
    first: Claim,
    claimed: Instant,
    expires: Instant,
    damaged: bool,
    /// One for each attempt; the last holds the key. Empty while there is no record.
    owners: Vec<Owner>,
    settled: Vec<Owner>,
    lease_ends: Instant,
    response: Option<Bytes>,
    steps: Vec<StepEntry>,
}

impl Row {
    fn vacant(claim: &Claim) -> Self {
        let now = Instant::now();
        Self {
            first: claim.clone(),
            claimed: now,
            expires: now,
            damaged: false,
            owners: Vec::new(),
            settled: Vec::new(),
            lease_ends: now,
            response: None,
            steps: Vec::new(),
        }
    }

    fn record(&self) -> Option<Record> {
        let (fingerprint, attempt) = (*self.first.fingerprint(), self.owners.len() as u32);
        (attempt > 0).then(|| match &self.response {
            Some(response) => Record::completed(fingerprint, attempt, response.clone()),
            None if self.lease_ends > Instant::now() => Record::running(fingerprint, attempt),
            None => Record::abandoned(fingerprint, attempt),
        })
    }

    fn is_held_by(&self, claim: &Claim) -> bool {
        self.owners.last() == Some(&claim.owner())
    }

    fn is_settled(&self, claim: &Claim) -> bool {
        self.settled.contains(&claim.owner())
    }

    fn is_open(&self) -> bool {
        !self.owners.is_empty() && self.response.is_none()
    }

    fn give_to(&mut self, claim: &Claim) {
        if self.owners.is_empty() {
            (self.first, self.claimed) = (claim.clone(), Instant::now());
        }
        self.owners.push(claim.owner());
    }
}

#[derive(Clone)]
pub(crate) struct FlawedStore {
    flaw: Flaw,
    rows: Arc<Mutex<BTreeMap<StorageKey, Row>>>,
}

impl FlawedStore {
    pub(crate) fn new(flaw: Flaw) -> Self {
        let rows = Arc::default();
        Self { flaw, rows }
    }

    pub(crate) fn damage(&self, key: StorageKey) {
        self.rows.lock().unwrap().get_mut(&key).unwrap().damaged = true;
    }

    /// The steps that the store really has, whatever it would tell a claim.
    #[allow(dead_code, reason = "only the simulation asks")]
    pub(crate) fn steps(&self, claim: &Claim) -> Vec<StepEntry> {
        let rows = self.rows.lock().unwrap();
        (rows.get(&self.locate(claim.key()))).map_or_else(Vec::new, |row| row.steps.clone())
    }

    fn has(&self, flaw: Flaw) -> bool {
        self.flaw == flaw
    }

    fn locate(&self, key: &ScopedKey) -> StorageKey {
        let (mut caller, mut text) = (key.caller(), key.key());
        match self.flaw {
            Flaw::IgnoresScope => caller = Caller::Global,
            Flaw::KeyEndsAtNul => text = text.split('\0').next().unwrap(),
            _ => {}
        }
        ScopedKey::new(key.namespace(), caller, text).storage_key()
    }

    /// Applies `change` in one step, or with a pause after the read if the flaw is `not_atomic`.
    async fn update<T>(
        &self,
        claim: &Claim,
        not_atomic: Flaw,
        change: impl FnOnce(&mut Row) -> T,
    ) -> Result<T, StoreError> {
        let key = self.locate(claim.key());
        let read = |rows: &BTreeMap<_, Row>| {
            let live = |row: &&Row| row.expires > Instant::now() || self.has(Flaw::NoExpiry);
            let seen = |row: &&Row| !(row.damaged && self.has(Flaw::UnreadableIsAbsent));
            let row = rows.get(&key).filter(live).filter(seen);
            let stale = rows
                .get(&key)
                .filter(|_| self.has(Flaw::StepsOutliveRecord));
            row.cloned().unwrap_or_else(|| Row {
                steps: stale.map_or_else(Vec::new, |row| row.steps.clone()),
                ..Row::vacant(claim)
            })
        };
        let mut stale = None;
        if self.has(not_atomic) {
            stale = Some(read(&self.rows.lock().unwrap()));
            yield_now().await;
        }
        let mut rows = self.rows.lock().unwrap();
        let mut row = stale.unwrap_or_else(|| read(&rows));
        if row.damaged {
            return Err(StoreError::unreadable("damaged on purpose"));
        }
        let answer = change(&mut row);
        rows.insert(key, row);
        Ok(answer)
    }

    fn start_lease(&self, row: &mut Row, claim: &Claim) {
        row.lease_ends = Instant::now() + claim.lease();
        row.expires = row.lease_ends + claim.ttl();
        match self.flaw {
            Flaw::LeaseNeverLapses if !claim.lease().is_zero() => row.lease_ends = row.expires,
            Flaw::RecordExpiresWithLease => row.expires = row.lease_ends,
            _ => {}
        }
    }

    fn settle(&self, row: &mut Row, claim: &Claim) {
        if row.settled.len() == SETTLED_OWNERS_KEPT
            || self.has(Flaw::RemembersOneSettledOwner) && !row.settled.is_empty()
        {
            row.settled.remove(0);
        }
        row.settled.push(claim.owner());
    }

    fn may_take_over(&self, row: &Row, claim: &Claim) -> bool {
        let same_request = row.first.fingerprint() == claim.fingerprint();
        let is_recent = Instant::now() < row.claimed + claim.ttl();
        let is_same_kind = match (row.first.is_resumable(), claim.is_resumable()) {
            (false, false) => true,
            (true, true) => is_recent || self.has(Flaw::NoResumeWindow),
            (true, false) => self.has(Flaw::OrdinaryClaimResumes),
            (false, true) => self.has(Flaw::ResumableClaimReruns),
        };
        row.lease_ends <= Instant::now()
            && is_same_kind
            && (claim.takes_over() || self.has(Flaw::AlwaysTakesOver))
            && (same_request || self.has(Flaw::TakeoverIgnoresFingerprint))
    }

    /// Ends the lease of an owner that held the key, and keeps the record.
    fn lapse(&self, row: &mut Row, claim: &Claim) {
        if !self.has(Flaw::SuspendKeepsLease) {
            row.lease_ends = Instant::now();
        }
        if !self.has(Flaw::SuspendKeepsExpiry) {
            row.expires = Instant::now() + claim.ttl();
        }
    }
}

#[async_trait]
impl Store for FlawedStore {
    async fn claim(&self, claim: &Claim) -> Result<ClaimOutcome, StoreError> {
        self.update(claim, Flaw::ClaimNotAtomic, |row| {
            let is_repeat = row.is_held_by(claim);
            match row.record() {
                Some(record) if row.response.is_some() => {
                    if self.has(Flaw::ReplayExtendsTtl) {
                        row.expires = Instant::now() + row.first.ttl();
                    }
                    return ClaimOutcome::held(record);
                }
                _ if row.is_settled(claim) => return ClaimOutcome::settled(),
                _ if row.is_held_by(claim) && !self.has(Flaw::RepeatedClaimIsRefused) => {}
                Some(record) if !self.may_take_over(row, claim) => {
                    return ClaimOutcome::held(record);
                }
                _ => row.give_to(claim),
            }
            self.start_lease(row, claim);
            if self.has(Flaw::TakeoverRestartsWindow) {
                row.claimed = Instant::now();
            }
            let attempt = row.owners.len() as u32;
            let steps = match self.flaw {
                _ if !claim.is_resumable() => return ClaimOutcome::acquired(attempt),
                Flaw::TakeoverLeavesOutSteps if !is_repeat => Vec::new(),
                Flaw::RepeatedClaimLeavesOutSteps if is_repeat => Vec::new(),
                _ => row.steps.clone(),
            };
            ClaimOutcome::resumable(attempt, steps)
        })
        .await
    }

    async fn renew(&self, claim: &Claim) -> Result<Ownership, StoreError> {
        match self.flaw {
            Flaw::RenewFails => return Err(StoreError::unavailable("failed on purpose")),
            Flaw::RenewHangs => std::future::pending().await,
            Flaw::RenewPanics => std::panic::resume_unwind(Box::new("panicked on purpose")),
            _ => {}
        }
        self.update(claim, Flaw::RenewNotAtomic, |row| {
            let anyone = self.has(Flaw::RenewIgnoresOwner) && !row.owners.is_empty();
            let owns = row.is_held_by(claim) || anyone;
            if !owns || row.is_settled(claim) || row.response.is_some() {
                return Ownership::Lost;
            }
            let expires = row.expires;
            self.start_lease(row, claim);
            if self.has(Flaw::RenewKeepsExpiry) {
                row.expires = expires;
            }
            Ownership::Held
        })
        .await
    }

    async fn complete(&self, claim: &Claim, response: Bytes) -> Result<Ownership, StoreError> {
        let response = match self.flaw {
            Flaw::ResponseIsText => as_text(&response),
            Flaw::ResponseCutAt64Kib => response.slice(..response.len().min(64 << 10)),
            _ => response,
        };
        self.update(claim, Flaw::CompleteNotAtomic, |row| {
            if row.response.is_some() && row.is_held_by(claim) {
                if self.has(Flaw::RepeatedCompleteExtendsTtl) {
                    row.expires = Instant::now() + claim.ttl();
                }
                return Ownership::Held;
            }
            if row.is_settled(claim) {
                return Ownership::Lost;
            }
            if row.owners.is_empty() && !self.has(Flaw::CompleteNeedsRecord) {
                row.give_to(claim);
            }
            if !row.is_held_by(claim) && !self.has(Flaw::CompleteIgnoresOwner) {
                self.settle(row, claim);
                return Ownership::Lost;
            }
            row.response = Some(response);
            row.expires = match self.flaw {
                Flaw::TtlCountsFromClaim => row.claimed + claim.ttl(),
                _ => Instant::now() + claim.ttl(),
            };
            Ownership::Held
        })
        .await
    }

    async fn release(&self, claim: &Claim) -> Result<(), StoreError> {
        self.update(claim, Flaw::ReleaseNotAtomic, |row| {
            let ignored = self.has(Flaw::ReleaseNeedsRecord) && row.owners.is_empty();
            if ignored || row.response.is_some() || row.is_settled(claim) {
                return;
            }
            self.settle(row, claim);
            if row.is_held_by(claim) && self.has(Flaw::ReleaseDropsSteps) {
                row.steps.clear();
            }
            if row.owners == [claim.owner()] && !row.steps.is_empty() {
                self.lapse(row, claim);
            } else if row.is_held_by(claim) || self.has(Flaw::ReleaseIgnoresOwner) {
                row.owners.pop();
                row.lease_ends = Instant::now();
                match self.flaw {
                    Flaw::ReleaseDeletesTakeover => row.owners.clear(),
                    Flaw::ReleaseForgetsPreviousOwner => row.owners.fill(claim.owner()),
                    _ => {}
                }
            }
            if row.owners.is_empty() {
                row.expires = row.expires.max(Instant::now() + claim.ttl());
            }
        })
        .await
    }

    fn keeps_steps(&self) -> bool {
        true
    }

    async fn record_step(
        &self,
        claim: &Claim,
        mut step: StepEntry,
    ) -> Result<Ownership, StoreError> {
        match self.flaw {
            Flaw::StepNameIsText => step.name = as_text(&step.name),
            Flaw::StepCutAt64Kib => step.value.truncate(64 << 10),
            _ => {}
        }
        self.update(claim, Flaw::StepNotAtomic, |row| {
            let owns = row.is_held_by(claim)
                || self.has(Flaw::StepIgnoresOwner)
                || self.has(Flaw::StepIsUnchecked);
            let is_settled = row.is_settled(claim) && !self.has(Flaw::StepIgnoresSettling);
            let is_resumable = row.first.is_resumable() || self.has(Flaw::OrdinaryRecordTakesSteps);
            if !(row.is_open() && owns && is_resumable) || is_settled {
                return Ownership::Lost;
            }
            match self.flaw {
                Flaw::StepRenewsLease => self.start_lease(row, claim),
                Flaw::StepExtendsExpiry => {
                    row.expires = Instant::now() + claim.lease() + claim.ttl()
                }
                Flaw::RepeatedStepReplaces => row.steps.retain(|old| old.name != step.name),
                Flaw::KeepsOneHundredSteps => row.steps.truncate(99),
                _ => {}
            }
            let old = row.steps.iter().find(|old| old.name == step.name);
            let compares = !self.has(Flaw::ChangedStepIsHeld) && !self.has(Flaw::StepIsUnchecked);
            if compares && old.is_some_and(|old| *old != step) {
                return Ownership::Lost;
            }
            if old.is_none() || self.has(Flaw::RepeatedStepIsAdded) {
                row.steps.push(step);
            }
            Ownership::Held
        })
        .await
    }

    async fn suspend(&self, claim: &Claim) -> Result<Option<Record>, StoreError> {
        self.update(claim, Flaw::SuspendNotAtomic, |row| {
            let is_repeat = row.is_settled(claim);
            if !is_repeat && !self.has(Flaw::SuspendDoesNotSettle) {
                self.settle(row, claim);
            }
            let owns = row.is_held_by(claim) || self.has(Flaw::SuspendIgnoresOwner);
            if row.is_open() && owns && !is_repeat {
                self.lapse(row, claim);
                return None;
            }
            if row.owners.is_empty() || is_repeat && self.has(Flaw::RepeatedSuspendExtendsTtl) {
                row.expires = row.expires.max(Instant::now() + claim.ttl());
            }
            row.record().filter(|_| !self.has(Flaw::SuspendHidesRecord))
        })
        .await
    }
}

fn as_text(bytes: &[u8]) -> Bytes {
    String::from_utf8_lossy(bytes).into_owned().into()
}
