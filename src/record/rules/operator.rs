//! What an operator may do with a key. Each takes it from its holder, whose transaction may be
//! committing, so each states how many entries it saw.

use std::{sync::Arc, time::Duration};

use super::change::{Change, Decision, refused};
use crate::record::{
    claim::CENTURY,
    contents::{KeyState, Record, State},
    fingerprint::Fingerprint,
    found::{Found, Source},
    layout::Unreadable,
    operation::{Command, Forget, Order, Outcome, Resolution, Seen},
    route::Route,
};
use crate::store::{Lease, Purpose};

pub(super) fn resolve(
    found: &Found,
    record: Option<&Arc<Record>>,
    resolution: &Resolution,
) -> Decision {
    let Some(record) = record else {
        return refused(None);
    };
    if record.owner == resolution.owner && record.response().is_some() {
        return Change::ended(record, record.state.clone()).then(Outcome::Applied);
    }
    if Seen::of(found) != Some(resolution.seen) || record.state() != KeyState::Abandoned {
        return refused(Some(record));
    }
    let mut resolved = Record {
        owner: resolution.owner,
        ..Record::clone(record)
    };
    if let Some((intervention, times)) = resolution.intervention.as_ref().zip(found.times) {
        resolved.oversight().note(intervention, times.now);
    }
    let done = Change::ended(&resolved, State::Done(resolution.response.clone()));
    match &found.steps {
        _ if !record.keeps_request => done,
        Some(entries) => done.without_request(entries),
        None => return Decision::Read,
    }
    .expires_in(record.ttl.clamp(Duration::from_millis(1), CENTURY))
    .unless_entries_were_added(found)
    .then(Outcome::Applied)
}

/// It resets no clock: the record keeps its age and its expiry.
pub(super) fn intervene(found: &Found, record: Option<&Arc<Record>>, order: &Order) -> Decision {
    let Some(record) = record else {
        return refused(None);
    };
    let intervention = &order.intervention;
    if (record.interventions().iter()).any(|it| it.token == intervention.token) {
        return (Change::to(Arc::clone(record), Purpose::Other).lease(Lease::Keep))
            .then(Outcome::Applied);
    }
    let (Some(entries), Some(times)) = (&found.steps, found.times) else {
        return Decision::Read;
    };
    if Seen::of(found) != Some(order.seen) {
        return refused(Some(record));
    }
    let mut next = Record::clone(record);
    // Under another owner, no late write of the last attempt's can land.
    (next.owner, next.previous) = (intervention.owner(), None);
    next.oversight().note(intervention, times.now);
    if let Command::Resume | Command::GiveUp = order.command {
        (next.state, next.has_failed) = (State::Suspended, false);
        (
            next.tries.unended,
            next.tries.overdue,
            next.tries.pause_millis,
        ) = (0, 0, 0);
        next.oversight().is_due = true;
        next.oversight().is_given_up |= matches!(order.command, Command::GiveUp);
    } else {
        next.state = State::Held;
    }
    let change = Change::to(next, Purpose::Other).lease(Lease::For(Duration::ZERO));
    match &order.command {
        Command::Amend {
            entry,
            replaces_last: true,
        } => {
            let mut kept = entries.clone();
            if let Some(last) = kept.iter().rposition(|it| !it.is_request()) {
                kept.remove(last);
            }
            (kept.iter().fold(change.clearing(), Change::appending)).appending(entry)
        }
        Command::Amend { entry, .. } => change.appending(entry),
        _ => change,
    }
    .unless_entries_were_added(found)
    .then(Outcome::Applied)
}

pub(super) fn erase(found: &Found, record: Option<&Arc<Record>>) -> Decision {
    let Some(record) = record else {
        return refused(None);
    };
    let erased = Record {
        fingerprint: Fingerprint::NONE,
        key_id: None,
        route: record.route.clone().and_then(Route::erased),
        is_resumable: false,
        oversight: None,
        ..Record::clone(record)
    };
    Change::ended(&erased, State::Erased)
        .clearing()
        .unless_entries_were_added(found)
        .then(Outcome::Applied)
}

/// `first` is the record that the operator's first read gave. After a conflict the key may hold a later
/// attempt of it, or the record of its next request, which must stay.
pub(super) fn forget(
    found: &Found,
    when: Forget,
    first: Option<&Record>,
) -> Result<Decision, Unreadable> {
    let may_free = match &found.record {
        Ok(Some(record)) => {
            first.is_some_and(|it| it.owner == record.owner || it.attempt < record.attempt)
                && when.allows(Some(record.state()))
                && match when {
                    Forget::If(_) => record.has_ended() || found.step_count() == 0,
                    Forget::IfUnchanged(seen) => Seen::of(found) == Some(seen),
                    Forget::Always => true,
                }
        }
        Ok(None) => found.source == Source::OwnWrite,
        Err(_) if when.allows(None) => true,
        Err(unreadable) => return Err(*unreadable),
    };
    Ok(if may_free {
        (Change::free().unless_entries_were_added(found)).then(Outcome::Applied)
    } else {
        refused(None)
    })
}
