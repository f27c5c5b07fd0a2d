//! Runs the rules against a store: decide, write on the condition that nothing has changed, and
//! decide again if something has.

use super::{
    claim::Claim,
    found::{Found, Source},
    old::RouteNames,
    operation::{Action, Operation, Outcome},
    rules::{Decision, decide},
};
use crate::store::{Purpose, StorageKey, Store, StoreError, Written};

/// Each conflict is another's write, so only a broken store could keep a caller this long.
const MOST_ROUNDS: usize = 100;

/// A claim expects a new key, and any other action what the attempt last wrote. So neither starts
/// with a read.
pub(crate) fn apply_as_owner<'a>(
    store: &'a dyn Store,
    claim: &'a Claim,
    action: &'a Action,
) -> impl Future<Output = Result<Outcome, StoreError>> + Send + 'a {
    let expected = match action {
        Action::Claim => Found::absent(Source::Memory),
        _ => claim.remembered(),
    };
    let operation = Operation::Owner(claim, action);
    apply(store, claim.storage_key(), expected, operation)
}

pub(crate) async fn apply(
    store: &(impl Store + ?Sized),
    key: &StorageKey,
    mut found: Found,
    operation: Operation<'_>,
) -> Result<Outcome, StoreError> {
    let claim = match operation {
        Operation::Owner(claim, _) => Some(claim),
        _ => None,
    };
    for _ in 0..MOST_ROUNDS {
        let (mut write, written, outcome) = match decide(&found, operation)? {
            Decision::Answer(outcome) => return Ok(outcome),
            Decision::Read => {
                found = Box::pin(read(store, key, &RouteNames::default())).await?;
                continue;
            }
            Decision::Write(change, outcome) => {
                let (write, written) = change.finish(&found);
                (write, written, outcome)
            }
        };
        if let Some(claim) = claim {
            write.caller = Some(claim.key().clone());
            match write.purpose {
                // If it goes unanswered, a release must cancel it.
                Purpose::Start | Purpose::TakeOver => claim.remember(found.clone()),
                // It may land though its answer comes too late, and so must the next one.
                Purpose::Renew => claim.remember(written.clone()),
                // A claim that landed unseen is the attempt's own from here on.
                Purpose::Free if claim.holds(&found) => claim.remember(found.clone()),
                _ => {}
            }
        }
        let answer = store.write(key, found.version, &write).await;
        if let (Some(claim), Ok(answer)) = (claim, &answer)
            && matches!(write.purpose, Purpose::Other | Purpose::Free)
        {
            claim.set_crowded_out(*answer != Written::Yes);
        }
        match answer {
            Ok(Written::Yes) => {
                if let Some(claim) = claim.filter(|claim| claim.holds(&written)) {
                    claim.remember(written);
                }
                return Ok(outcome);
            }
            Ok(Written::Conflict(Some(row))) if row.version == write.version => {
                found = Found::in_row(Some(row), Source::OwnWrite);
            }
            Ok(Written::Conflict(row)) => found = Found::in_row(row, Source::Conflict),
            // Even if this write did nothing, an earlier copy of the claim has landed.
            Err(error) if claim.is_some_and(|claim| claim.holds(&found)) => {
                return Err(error.in_doubt());
            }
            Err(error) => return Err(error),
        }
    }
    Err(StoreError::unavailable("every write met a conflict"))
}

/// All that a key holds.
pub(crate) async fn read(
    store: &(impl Store + ?Sized),
    key: &StorageKey,
    routes: &RouteNames,
) -> Result<Found, StoreError> {
    let found = match store.read(key).await? {
        Some((row, entries)) => Found::with_entries(row, entries),
        None => Found::absent(Source::Read),
    };
    found.with_route(store, routes).await
}
