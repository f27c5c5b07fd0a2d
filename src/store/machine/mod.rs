//! Every rule of the [`Store`](super::Store) contract and of an operator's writes, as one pure function.
//!
//! A backend reads a key's [`Row`], calls [`apply`], and writes the result unless the key changed
//! in between. Only [`Outcome::Acquired`] lets a handler start.

pub(crate) mod layout;
mod operation;
mod row;
pub(crate) mod steps;
mod text;

pub(crate) use operation::{Operation, Outcome, Resolution};
pub(crate) use row::{Micros, Row, Step, StoredRecord, Unreadable, to_micros, to_time};

use super::{
    Claim, Forget, KeyState, Owner, StepEntry, StoreError,
    record::{ERASED, ERASED_RESPONSE},
};
use row::after;

/// The row to write, if it changed, and the answer to give once that is done.
pub(crate) type Transition<'a> = (Option<Row<'a>>, Outcome);

pub(crate) fn apply<'a>(
    found: Result<Row<'a>, Unreadable>,
    operation: &'a Operation,
    now: Micros,
) -> Result<Transition<'a>, StoreError> {
    let row = match (found, operation) {
        (Ok(row), _) if row.expires_at > now => row,
        (Ok(_expired), _) => Row::default(),
        (Err(_), Operation::Forget(_, Forget::Always)) => {
            return Ok((Some(Row::default()), Outcome::Applied));
        }
        (Err(unreadable), _) => return Err(unreadable.into()),
    };
    Ok(match operation {
        Operation::Claim(claim) => acquire(row, claim, now),
        Operation::Renew(claim) => renew(row, claim, now),
        Operation::Complete(claim, response) => complete(row, claim, response, now),
        Operation::Release(claim) => release(row, claim, now),
        Operation::RecordStep(claim, step) => record_step(row, claim, step, now),
        Operation::Suspend(claim) => suspend(row, claim, now),
        Operation::Forget(_, when) => forget(row, *when, now),
        Operation::Resolve(resolution) => resolve(row, resolution, now),
        Operation::Erase(_) => erase(row),
        Operation::WriteText(_, text, life) => (
            Some(text::write(row, text, after(now, *life))),
            Outcome::Applied,
        ),
        Operation::ReadText(_) => (
            None,
            text::read(&row).map_or(Outcome::Ignored, Outcome::Text),
        ),
    })
}

fn acquire<'a>(mut row: Row<'a>, claim: &'a Claim, now: Micros) -> Transition<'a> {
    let (owner, state) = (Some(claim.owner()), row.state(now));
    let record = match row.record {
        _ if state == Some(KeyState::Completed) => return (None, blocked(&row, now)),
        _ if row.settled.contains(&claim.owner()) => return (None, Outcome::Ignored),
        None => {
            row.steps = claim.is_resumable().then(Vec::new);
            StoredRecord::first(claim, now)
        }
        Some(record) if record.owner == owner => record,
        Some(record) if may_take_over(&row, &record, claim, now) => StoredRecord {
            attempt: record.attempt.saturating_add(1),
            owner,
            previous_owner: record.owner,
            ..record
        },
        Some(_) => return (None, blocked(&row, now)),
    };
    row.record = Some(record);
    row.start_lease(claim, now);
    let acquired = Outcome::Acquired(record.attempt, row.step_entries());
    (Some(row), acquired)
}

fn may_take_over(row: &Row<'_>, record: &StoredRecord<'_>, claim: &Claim, now: Micros) -> bool {
    // Steps and a plain rerun know nothing of each other's work. And providers forget keys too.
    let is_safe = match row.steps {
        Some(_) => claim.is_resumable() && now < after(record.claimed_at, claim.ttl()),
        None => !claim.is_resumable(),
    };
    is_safe
        && claim.takes_over()
        && row.state(now) == Some(KeyState::Abandoned)
        && record.fingerprint == *claim.fingerprint()
}

fn renew<'a>(mut row: Row<'a>, claim: &Claim, now: Micros) -> Transition<'a> {
    if row.holder() != Some(claim.owner()) {
        return (None, blocked(&row, now));
    }
    row.start_lease(claim, now);
    (Some(row), Outcome::Applied)
}

fn complete<'a>(
    mut row: Row<'a>,
    claim: &'a Claim,
    response: &'a [u8],
    now: Micros,
) -> Transition<'a> {
    // The handler has run, so its response is kept even if the record has expired or was lost.
    let record = row.record.unwrap_or(StoredRecord::first(claim, now));
    let is_owner = record.owner == Some(claim.owner());
    if record.response.is_some() && is_owner {
        return (None, Outcome::Applied);
    }
    if !row.settle(claim.owner()) {
        return (None, Outcome::Ignored);
    }
    if !is_owner {
        return (Some(row), Outcome::Ignored);
    }
    row.steps = row.steps.or_else(|| claim.is_resumable().then(Vec::new));
    completed(row, record, response, after(now, claim.ttl()))
}

fn completed<'a>(
    row: Row<'a>,
    record: StoredRecord<'a>,
    response: &'a [u8],
    expires_at: Micros,
) -> Transition<'a> {
    let completed = Row {
        record: Some(StoredRecord {
            previous_owner: None,
            response: Some(response),
            ..record
        }),
        steps: row.steps,
        expires_at,
        ..Row::default()
    };
    (Some(completed), Outcome::Applied)
}

fn release<'a>(mut row: Row<'a>, claim: &Claim, now: Micros) -> Transition<'a> {
    let held = row.record.filter(|_| row.holder() == Some(claim.owner()));
    let has_steps = row.steps.as_ref().is_some_and(|steps| !steps.is_empty());
    if has_steps && held.is_some_and(|record| record.attempt == 1) {
        return suspend(row, claim, now);
    }
    if !row.settle(claim.owner()) {
        return (None, Outcome::Ignored);
    }
    if let Some(record) = held {
        // An undone takeover leaves the key abandoned: the earlier attempt's outcome is unknown.
        row.record = (record.attempt > 1).then(|| StoredRecord {
            attempt: record.attempt - 1,
            owner: (record.previous_owner).filter(|owner| !row.settled.contains(owner)),
            previous_owner: None,
            ..record
        });
        let unused_lease = row.lease_ends_at.saturating_sub(now).max(0);
        row.lease_ends_at -= unused_lease;
        row.expires_at -= unused_lease;
    }
    if row.record.is_none() {
        row.remove_record();
        row.expires_at = row.expires_at.max(after(now, claim.ttl()));
    }
    (Some(row), Outcome::Applied)
}

fn record_step<'a>(
    mut row: Row<'a>,
    claim: &Claim,
    step: &'a StepEntry,
    now: Micros,
) -> Transition<'a> {
    let is_holder = row.holder() == Some(claim.owner());
    let Some(steps) = row.steps.as_mut().filter(|_| is_holder) else {
        return (None, blocked(&row, now));
    };
    let (name, value) = (&step.name[..], &step.value[..]);
    match steps.iter().find(|recorded| recorded.name == name) {
        Some(recorded) if recorded.value == value => (None, Outcome::Applied),
        // Another attempt recorded it, and then a late copy of this owner's claim took the key back.
        Some(_) => (None, blocked(&row, now)),
        None => {
            steps.push(Step { name, value });
            (Some(row), Outcome::Applied)
        }
    }
}

fn suspend<'a>(mut row: Row<'a>, claim: &Claim, now: Micros) -> Transition<'a> {
    let Some(record) = row.record.filter(|_| row.holder() == Some(claim.owner())) else {
        // For any other owner it only settles, as a release does.
        let found = blocked(&row, now);
        return (release(row, claim, now).0, found);
    };
    row.settle(claim.owner());
    row.record = Some(StoredRecord {
        // A step's transaction checks this field, and not the settled owners.
        owner: Some(claim.owner().retired()),
        previous_owner: None,
        ..record
    });
    (row.lease_ends_at, row.expires_at) = (now, after(now, claim.ttl()));
    (Some(row), Outcome::Applied)
}

fn resolve<'a>(row: Row<'a>, seen: &'a Resolution, now: Micros) -> Transition<'a> {
    let Some(record) = row.record else {
        return (None, Outcome::Ignored);
    };
    let owner = Some(seen.owner);
    if record.owner == owner {
        return (None, Outcome::Applied);
    }
    let is_as_seen = (record.fingerprint, record.attempt, record.claimed_at)
        == (seen.fingerprint, seen.attempt, to_micros(seen.claimed_at))
        && row.steps.as_ref().map(Vec::len) == seen.steps;
    if !is_as_seen || row.state(now) != Some(KeyState::Abandoned) {
        return (None, Outcome::Ignored);
    }
    let ttl = row.expires_at.saturating_sub(row.lease_ends_at);
    completed(
        row,
        StoredRecord { owner, ..record },
        &seen.response,
        now.saturating_add(ttl),
    )
}

fn erase(mut row: Row<'_>) -> Transition<'_> {
    let Some(record) = row.record else {
        return (None, Outcome::Ignored);
    };
    let erased = StoredRecord {
        fingerprint: ERASED,
        owner: (record.owner.map(Owner::retired)).map(Owner::without_target),
        ..record
    };
    let expires_at = row.expires_at;
    row.steps = None;
    completed(row, erased, ERASED_RESPONSE, expires_at)
}

fn forget(mut row: Row<'_>, when: Forget, now: Micros) -> Transition<'_> {
    let state = row.state(now);
    if state.is_none() || !when.allows(state) {
        return (None, Outcome::Ignored);
    }
    row.remove_record();
    (Some(row), Outcome::Applied)
}

fn blocked(row: &Row<'_>, now: Micros) -> Outcome {
    row.live_record(now)
        .map_or(Outcome::Ignored, Outcome::Found)
}
