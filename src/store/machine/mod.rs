//! Every rule of the [`Store`](super::Store) contract and of `forget`, as one pure function.
//!
//! A backend reads a key's [`Row`], calls [`apply`], and writes the result unless the key changed
//! in between. Only [`Outcome::Acquired`] lets a handler start.

pub(crate) mod layout;
mod operation;
mod row;

pub(crate) use operation::{Operation, Outcome, store_by_apply};
pub(crate) use row::{Micros, Row, StoredRecord, Unreadable, to_micros, to_time};

use super::{Claim, Forget, KeyState, StoreError};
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
        Operation::Forget(_, when) => forget(row, *when, now),
    })
}

fn acquire<'a>(mut row: Row<'a>, claim: &'a Claim, now: Micros) -> Transition<'a> {
    let (owner, state) = (Some(claim.owner()), row.state(now));
    let may_take_over = claim.takes_over() && state == Some(KeyState::Abandoned);
    let record = match row.record {
        _ if state == Some(KeyState::Completed) => return (None, blocked(&row, now)),
        _ if row.settled.contains(&claim.owner()) => return (None, Outcome::Ignored),
        None => StoredRecord::first(claim, now),
        Some(record) if record.owner == owner => record,
        Some(record) if may_take_over && record.fingerprint == *claim.fingerprint() => {
            StoredRecord {
                attempt: record.attempt.saturating_add(1),
                owner,
                previous_owner: record.owner,
                ..record
            }
        }
        Some(_) => return (None, blocked(&row, now)),
    };
    row.record = Some(record);
    row.start_lease(claim, now);
    (Some(row), Outcome::Acquired(record.attempt))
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
    let completed = Row {
        record: Some(StoredRecord {
            previous_owner: None,
            response: Some(response),
            ..record
        }),
        expires_at: after(now, claim.ttl()),
        ..Row::default()
    };
    (Some(completed), Outcome::Applied)
}

fn release<'a>(mut row: Row<'a>, claim: &Claim, now: Micros) -> Transition<'a> {
    let held = row.record.filter(|_| row.holder() == Some(claim.owner()));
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
        row.expires_at = row.expires_at.max(after(now, claim.ttl()));
    }
    (Some(row), Outcome::Applied)
}

fn forget(mut row: Row<'_>, when: Forget, now: Micros) -> Transition<'_> {
    let state = row.state(now);
    if state.is_none() || !when.allows(state) {
        return (None, Outcome::Ignored);
    }
    row.record = None;
    (Some(row), Outcome::Applied)
}

fn blocked(row: &Row<'_>, now: Micros) -> Outcome {
    row.live_record(now)
        .map_or(Outcome::Ignored, Outcome::Found)
}
