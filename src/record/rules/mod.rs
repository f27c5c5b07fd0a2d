//! Every rule of a record's life, as one pure function.
//!
//! It looks at what a key was found to hold, and says what to write on the condition that the key
//! is still so. Only `Outcome::Acquired` lets work start.
//!
//! An operation that finds its own write makes it again: what can be read may not have reached the
//! store's replicas, so only [`Written::Yes`](crate::store::Written::Yes) acknowledges anything.

mod change;
mod operator;
mod owner;
mod resumer;
#[cfg(test)]
mod tests;

pub(super) use change::Decision;

use super::{
    contents::{READER, State},
    found::Found,
    layout::Unreadable,
    operation::{Action, Operation},
};

pub(super) fn decide(found: &Found, operation: Operation<'_>) -> Result<Decision, Unreadable> {
    if found.is_partial() {
        return Ok(Decision::Read);
    }
    let record = || found.record.as_ref().map(Option::as_ref).map_err(|it| *it);
    let decision = match operation {
        Operation::Owner(claim, action) => match action {
            Action::Claim => owner::claim(found, record()?, claim)?,
            Action::Renew => owner::renew(record()?, claim),
            Action::RecordSteps(steps) => owner::record_steps(record()?, claim, steps),
            Action::Complete(response) => owner::complete(found, record()?, claim, response),
            Action::Fold(response) => owner::fold(found, record()?, claim, response),
            Action::Release => owner::release(found, record()?, claim),
            Action::Suspend(steps) => {
                owner::give_up(found, record()?, claim, State::Suspended, steps)
            }
            Action::Hold(steps) => owner::give_up(found, record()?, claim, State::Held, steps),
            Action::Fail(steps) => owner::fail(found, record()?, claim, steps),
        },
        Operation::Resolve(resolution) => operator::resolve(found, record()?, resolution),
        Operation::Intervene(order) => operator::intervene(found, record()?, order),
        Operation::Resumer(event) => resumer::note(found, record()?, event),
        Operation::Erase => operator::erase(found, record()?),
        Operation::Forget(when, first) => return operator::forget(found, when, first),
    };
    match (&decision, record()?) {
        (Decision::Write(..), Some(record)) if record.least_reader > READER => {
            Err(Unreadable::Newer)
        }
        // An old record keeps its route elsewhere, and only a read fetches that.
        (Decision::Write(..), _) if found.is_old && found.source.is_conflict() => {
            Ok(Decision::Read)
        }
        _ => Ok(decision),
    }
}
