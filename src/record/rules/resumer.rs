//! What a resumer notes around its attempt, so that a key which keeps failing is tried less and less,
//! and in the end is left to an operator.

use std::{sync::Arc, time::Duration};

use super::change::{Change, Decision, refused};
use crate::{
    record::{
        contents::{KeyState, Record, State},
        found::Found,
        operation::{Outcome, Try},
    },
    store::{Lease, Purpose},
};

/// After this many tries in a row that did not end, the request itself may be what kills its process.
const MOST_UNENDED: u32 = 5;
const MOST_OVERDUE: u32 = 10;
const LONGEST_PAUSE: Duration = Duration::from_hours(1);

/// It is `Applied` unless the key was not due. One that it holds is `Refused` with the held record.
pub(super) fn note(found: &Found, record: Option<&Arc<Record>>, event: Try) -> Decision {
    let Some(record) = record.filter(|it| it.keeps_request && it.state != State::Held) else {
        return refused(None);
    };
    let mut next = Record::clone(record);
    if record.is_due() && matches!(event, Try::Begins { .. }) {
        next.oversight().is_due = false;
    }
    let (tries, is_left) = (&mut next.tries, record.state() == KeyState::Abandoned);
    let lease = match event {
        Try::Begins {
            after,
            resume_within,
        } => {
            let pause = after.max(Duration::from_millis(tries.pause_millis));
            let waited = (found.times).and_then(|it| it.now.duration_since(it.lease_ends?).ok());
            if !is_left || found.step_count() == 0 || (waited < Some(pause) && !record.is_due()) {
                return refused(None);
            }
            if tries.unended >= MOST_UNENDED {
                return hold(found, next);
            }
            tries.begun = tries.begun.saturating_add(1);
            tries.unended += 1;
            let pause = after
                .saturating_mul(1 << tries.begun.min(20))
                // An undo may repeat only for `resume_within`, and must get several tries in that time.
                .min(resume_within / 8)
                .min(LONGEST_PAUSE);
            tries.pause_millis = pause.as_millis() as u64;
            // The pause counts from now, so no other resumer tries meanwhile.
            Lease::For(Duration::ZERO)
        }
        Try::Ends { was_overdue } => {
            tries.unended = 0;
            tries.overdue = tries.overdue.saturating_add(was_overdue.into());
            if tries.overdue >= MOST_OVERDUE && is_left {
                return hold(found, next);
            }
            Lease::Keep
        }
        Try::WentAstray => return hold(found, next),
    };
    Change::to(next, Purpose::Other)
        .lease(lease)
        .then(Outcome::Applied)
}

fn hold(found: &Found, mut record: Record) -> Decision {
    (record.state, record.previous) = (State::Held, None);
    let held = Arc::new(record);
    Change::to(Arc::clone(&held), Purpose::Other)
        .lease(Lease::For(Duration::ZERO))
        .unless_entries_were_added(found)
        .then(Outcome::Refused(Some(held)))
}
