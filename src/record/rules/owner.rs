//! What an attempt may do with its key.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;

use super::change::{Change, Decision, refused};
use crate::{
    record::{
        claim::{CENTURY, Claim, Kind},
        contents::{KeyState, Previous, Record, State},
        envelope::Envelopes,
        found::{Found, Source},
        layout::Unreadable,
        operation::{Inherited, Outcome},
        step::StepEntry,
    },
    store::{Lease, Purpose},
};

const LAPSED: Lease = Lease::For(Duration::ZERO);

pub(super) fn claim(
    found: &Found,
    record: Option<&Arc<Record>>,
    claim: &Claim,
) -> Result<Decision, Unreadable> {
    if claim.is_unattended() && found.source == Source::Memory {
        return Ok(Decision::Read);
    }
    let Some(record) = record else {
        let mut first = claim.first_record();
        // A resumer starts nothing. To it the key counts as busy.
        if claim.is_unattended() {
            return Ok(refused(Some(&Arc::new(first))));
        }
        if first.is_resumable {
            first.oversight().claimed_here();
        }
        let request = claim.kept_request();
        first.keeps_request = request.is_some();
        let start = request
            .iter()
            .fold(leased(first, claim, Purpose::Start), Change::appending);
        return Ok(start.then(Outcome::Acquired(1, Inherited::default())));
    };
    let is_own = is_held_by(record, claim);
    if !is_own && !may_take_over(record, claim) {
        return Ok(refused(Some(record)));
    }
    let Some(mut steps) = found.steps.clone() else {
        return Ok(Decision::Read);
    };
    let is_encrypted_now = record.fingerprint != *claim.fingerprint();
    let mut next = Record::clone(record);
    if is_encrypted_now {
        // Whoever can write to the store could have planted a request in clear.
        steps.retain(|entry| !entry.is_request());
        steps = encrypted(steps, record, claim)?;
        next.keeps_request = false;
        next.fingerprint = *claim.fingerprint();
        next.key_id = next.fingerprint.key_id();
    }
    let request = (!next.keeps_request)
        .then(|| claim.kept_request())
        .flatten();
    next.keeps_request |= request.is_some();
    steps.extend(request.clone());
    if !is_own {
        next.previous = Some(Previous {
            // What an owner in clear went on to write would not open.
            owner: record.holder().filter(|_| !is_encrypted_now),
            entries: steps.len(),
        });
        (next.state, next.owner) = (State::Running, claim.owner());
        (next.attempt, next.ttl) = (record.attempt.saturating_add(1), claim.ttl());
        next.has_failed = false;
        if next.is_resumable {
            next.oversight().claimed_here();
        }
        let first_host = record.route.as_ref().and_then(|route| route.host);
        next.route = (claim.route_to_store()).map(|route| route.or_at(first_host));
    }
    let attempt = next.attempt;
    let mut take_over = leased(next, claim, Purpose::TakeOver).unless_entries_were_added(found);
    if is_encrypted_now {
        take_over = steps.iter().fold(take_over.clearing(), Change::appending);
    } else if let Some(request) = &request {
        take_over = take_over.appending(request);
    }
    let age = (found.began().zip(found.times)).map_or(CENTURY, |(began, times)| {
        times.now.duration_since(began).unwrap_or_default()
    });
    steps.retain(|entry| !entry.is_request());
    let inherited = Inherited {
        steps,
        age,
        lacks_starts: record.lacks_starts(),
        is_given_up: record.is_given_up(),
    };
    Ok(take_over.then(Outcome::Acquired(attempt, inherited)))
}

/// The steps of a record in clear, under the claim's key.
fn encrypted(
    steps: Vec<StepEntry>,
    record: &Record,
    claim: &Claim,
) -> Result<Vec<StepEntry>, Unreadable> {
    let clear = Envelopes::new(*claim.storage_key(), record, None);
    let again = |StepEntry { name, value }| {
        let payload = clear.open(&name, &value).or(Err(Unreadable::Damaged))?;
        let value = Envelopes::of_claim(claim).wrap(&name, payload.into());
        Ok(StepEntry { name, value })
    };
    steps.into_iter().map(again).collect()
}

fn may_take_over(record: &Record, claim: &Claim) -> bool {
    claim.takes_over()
        && record.state() == KeyState::Abandoned
        && record.state != State::Held
        && [claim.fingerprint(), claim.unkeyed_fingerprint()].contains(&&record.fingerprint)
        && !claim.is_for_another_host(record)
        // Steps and a plain rerun know nothing of each other's work.
        && record.is_resumable == claim.is_resumable()
        // An encrypting route's resumer takes no record in clear, whose request anyone could have made up.
        && (!claim.is_unattended() || record.keeps_request && record.fingerprint == *claim.fingerprint())
}

/// A lease that has lapsed can be renewed too, until another attempt takes over.
pub(super) fn renew(record: Option<&Arc<Record>>, claim: &Claim) -> Decision {
    match record {
        Some(own) if is_held_by(own, claim) => {
            leased(Arc::clone(own), claim, Purpose::Renew).then(Outcome::Applied)
        }
        _ => refused(record),
    }
}

pub(super) fn record_steps(
    record: Option<&Arc<Record>>,
    claim: &Claim,
    steps: &[StepEntry],
) -> Decision {
    let Some(own) = record.filter(|record| is_held_by(record, claim)) else {
        return refused(record);
    };
    let (next, missing) = with_steps(own, steps);
    let change = Change::to(next, Purpose::Other).lease(Lease::Keep);
    (missing.iter().fold(change, Change::appending)).then(Outcome::Applied)
}

/// The record once it has its owner's `steps`, and those that it lacks. An attempt makes one such
/// write at a time and uses no name twice, so the last entry that landed tells.
fn with_steps<'a>(own: &Record, steps: &'a [StepEntry]) -> (Record, &'a [StepEntry]) {
    let owner = own.owner.0.to_be_bytes();
    let last = own.last_step.strip_prefix(&owner);
    let landed = steps.iter().position(|step| last == Some(&step.name[..]));
    let mut next = own.clone();
    if let Some(step) = steps.last() {
        next.last_step = [&owner[..], &step.name].concat().into();
    }
    (next, &steps[landed.map_or(0, |index| index + 1)..])
}

pub(super) fn complete(
    found: &Found,
    record: Option<&Arc<Record>>,
    claim: &Claim,
    response: &Bytes,
) -> Decision {
    let done = |own: &Record| Change::ended(own, State::Done(response.clone()));
    let change = match record {
        // The handler has run, so its response is kept even if the record has gone.
        None => done(&claim.first_record()).expires_in(claim.ttl()),
        Some(own) if is_held_by(own, claim) && own.keeps_request => {
            let is_current = found.source != Source::Memory || !claim.has_fenced();
            let Some(entries) = found.steps.as_deref().filter(|_| is_current) else {
                return Decision::Read;
            };
            done(own).expires_in(claim.ttl()).without_request(entries)
        }
        Some(own) if is_held_by(own, claim) => done(own).expires_in(claim.ttl()),
        Some(own) if is_done_by(own, claim) => done_again(found, own, claim),
        Some(_) => return refused(record),
    };
    change.then(record.map_or(Outcome::Restored, |_| Outcome::Applied))
}

/// It only moves the entry. If that has been lost, so have the writes that committed with it, and if
/// an operator has freed the key, that stays free.
pub(super) fn fold(
    found: &Found,
    record: Option<&Arc<Record>>,
    claim: &Claim,
    response: &Bytes,
) -> Decision {
    let change = match record {
        Some(own) if is_held_by(own, claim) && found.source == Source::Memory => {
            folded(own, response, claim)
        }
        Some(own) if is_done_by(own, claim) => done_again(found, own, claim),
        _ => return refused(record),
    };
    change.then(Outcome::Applied)
}

/// Writes an owner's response again, or folds it if it is still an entry.
fn done_again(found: &Found, own: &Record, claim: &Claim) -> Change {
    match own.response() {
        Some(response) if found.entries > 0 && !own.is_resumable => folded(own, response, claim),
        _ => Change::ended(own, own.state.clone()),
    }
}

fn folded(own: &Record, response: &Bytes, claim: &Claim) -> Change {
    Change::ended(own, State::Done(response.clone()))
        .expires_in(claim.ttl())
        .in_place_of_its_entry()
}

pub(super) fn release(found: &Found, record: Option<&Arc<Record>>, claim: &Claim) -> Decision {
    let change = match record {
        None => Change::free(),
        Some(own) if is_held_by(own, claim) => match own.previous {
            None if own.attempt == 1 && own.steps_among(found.entries) == 0 => Change::free(),
            // The earlier attempt's outcome is still unknown, and it may yet complete. It must not
            // get the key back after this one has added a step, which it would not know of.
            Some(previous) if previous.entries == found.entries => {
                let earlier = Record {
                    state: previous.owner.map_or(State::Suspended, |_| State::Running),
                    owner: previous.owner.unwrap_or(own.owner),
                    attempt: own.attempt.saturating_sub(1),
                    ..Record::clone(own)
                };
                lapsed(earlier, claim)
            }
            _ => {
                let state = State::Suspended;
                let suspended = Record {
                    state,
                    ..Record::clone(own)
                };
                lapsed(suspended, claim)
            }
        },
        // A takeover of this record went unanswered. Under a new version it cannot land.
        Some(other) if found.source == Source::Memory => {
            return (Change::to(Arc::clone(other), Purpose::Other).lease(LAPSED))
                .then(Outcome::Applied);
        }
        // An earlier try may have freed the key for this record, and neither write have been
        // acknowledged. A failover would then bring the claim back, with nobody to release it.
        Some(next) if may_be_unacknowledged(found, next) && claim.holds(&claim.remembered()) => {
            let again = Change::to(Arc::clone(next), Purpose::Other).lease(Lease::Keep);
            return again.then(Outcome::Refused(record.cloned()));
        }
        Some(_) => return refused(record),
    };
    match claim.kind() {
        Kind::Plain => change,
        Kind::Resumable | Kind::Transaction => change.unless_entries_were_added(found),
    }
    .then(Outcome::Applied)
}

/// It leaves the record with no holder, so a renewal that is still on its way cannot revive it.
pub(super) fn give_up(
    found: &Found,
    record: Option<&Arc<Record>>,
    claim: &Claim,
    state: State,
    steps: &[StepEntry],
) -> Decision {
    let Some(own) = record.filter(|record| record.owner == claim.owner()) else {
        return refused(record);
    };
    if own.response().is_some() {
        return done_again(found, own, claim).then(Outcome::Refused(record.cloned()));
    }
    if own.state != State::Running && own.state != state {
        return refused(record);
    }
    let (next, missing) = with_steps(own, steps);
    let change = lapsed(Record { state, ..next }, claim);
    let change = missing.iter().fold(change, Change::appending);
    match (&own.state, claim.kind()) {
        // Its commit may be under way, and this waits to see.
        (State::Running, Kind::Transaction) => change.unless_entries_were_added(found),
        _ => change,
    }
    .then(Outcome::Applied)
}

pub(super) fn fail(
    found: &Found,
    record: Option<&Arc<Record>>,
    claim: &Claim,
    steps: &[StepEntry],
) -> Decision {
    let failed = record.map(|record| {
        let has_failed = record.owner == claim.owner();
        Arc::new(Record {
            has_failed,
            ..Record::clone(record)
        })
    });
    give_up(found, failed.as_ref(), claim, State::Held, steps)
}

/// Whether it is a claim whose work need not have started.
fn may_be_unacknowledged(found: &Found, record: &Record) -> bool {
    record.holder().is_some() && record.steps_among(found.entries) == 0 && !found.is_old
}

fn is_held_by(record: &Record, claim: &Claim) -> bool {
    record.holder() == Some(claim.owner())
}

fn is_done_by(record: &Record, claim: &Claim) -> bool {
    record.owner == claim.owner() && record.response().is_some()
}

/// The record outlasts its lease, and is abandoned from then on.
fn leased(record: impl Into<Arc<Record>>, claim: &Claim, purpose: Purpose) -> Change {
    Change::to(record, purpose)
        .lease(Lease::For(claim.lease()))
        .expires_in(claim.lease() + claim.keep_unfinished())
}

fn lapsed(record: Record, claim: &Claim) -> Change {
    let previous = None;
    Change::to(Record { previous, ..record }, Purpose::Other)
        .lease(LAPSED)
        .expires_in(claim.keep_unfinished())
}
