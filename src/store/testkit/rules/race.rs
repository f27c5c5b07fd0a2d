//! Each operation is one atomic step.

use std::{iter, time::Duration};

use futures_util::future::try_join_all;

use super::*;
use crate::store::{Claim, ClaimOutcome, Ownership, Record, Store};

pub(in super::super) const RULES: &[&Rule] = rules![
    only_one_of_many_racing_claims_acquires,
    only_one_of_many_racing_claims_acquires_a_released_key,
    only_one_of_many_racing_claims_acquires_an_expired_key,
    only_one_of_many_racing_takeovers_acquires,
    only_one_of_many_racing_completions_is_stored,
    racing_copies_of_one_operation_act_once,
    racing_releases_all_settle_their_owners,
    a_claim_racing_its_release_leaves_no_record,
    a_takeover_and_a_renewal_never_both_win,
    a_takeover_and_a_completion_never_both_win,
    a_release_racing_a_takeover_leaves_the_successor_its_key,
    a_renewal_racing_a_completion_leaves_the_response,
];

pub(super) const RACERS: usize = 8;
const ROUNDS: usize = 8;

/// Starts `step` at once, on a task of its own.
pub(super) fn start<T: Send + 'static>(
    step: impl Future<Output = Verdict<T>> + Send + 'static,
) -> impl Future<Output = Verdict<T>> {
    let task = tokio::spawn(step);
    async { task.await.map_err(|panic| panic.to_string())? }
}

/// A new key for each round of a race.
pub(super) fn rounds<S: Store + ?Sized>(kit: &Kit<S>) -> Vec<Kit<S>> {
    (0..ROUNDS).map(|_| kit.at_new_key()).collect()
}

/// Runs two steps at once. Which starts first alternates with the `round`.
pub(super) async fn duel<A: Send + 'static, B: Send + 'static>(
    round: usize,
    a: impl Future<Output = Verdict<A>> + Send + 'static,
    b: impl Future<Output = Verdict<B>> + Send + 'static,
) -> Verdict<(A, B)> {
    let (a, b) = if round.is_multiple_of(2) {
        (start(a), start(b))
    } else {
        let b = start(b);
        (start(a), b)
    };
    Ok((a.await?, b.await?))
}

pub(super) async fn race<T: Send + 'static, F: Future<Output = Verdict<T>> + Send + 'static>(
    kit: &Kit,
    claims: &[Claim],
    step: fn(Kit, Claim) -> F,
) -> Verdict<Vec<T>> {
    let mut racers = Vec::new();
    for claim in claims {
        racers.push(start(step(kit.clone(), claim.clone())));
    }
    try_join_all(racers).await
}

pub(super) fn racers(claim: impl FnMut() -> Claim) -> Vec<Claim> {
    iter::repeat_with(claim).take(RACERS).collect()
}

pub(super) async fn claim(kit: Kit, claim: Claim) -> Verdict<ClaimOutcome> {
    kit.claim(&claim).await
}

pub(super) async fn renew(kit: Kit, claim: Claim) -> Verdict<Ownership> {
    kit.renew(&claim).await
}

/// The response is the owner's token, so that it shows who wrote it.
async fn complete(kit: Kit, claim: Claim) -> Verdict<Ownership> {
    (kit.complete(&claim, claim.owner().as_bytes().to_vec().into())).await
}

fn completed_by(claim: &Claim) -> Record {
    Record::completed(fingerprint(), 1, claim.owner().as_bytes().to_vec().into())
}

pub(super) async fn release(kit: Kit, claim: Claim) -> Verdict {
    kit.release(&claim).await
}

/// The claim of the one racer that got `won`.
pub(super) fn winner<T: PartialEq>(claims: &[Claim], answers: &[T], won: &T) -> Verdict<Claim> {
    let winners = iter::zip(claims, answers).filter(|(_, answer)| *answer == won);
    match winners.collect::<Vec<_>>()[..] {
        [(claim, _)] => Ok(claim.clone()),
        ref all => Err(format!("{} of {RACERS} racers won, not 1", all.len())),
    }
}

async fn one_acquires(kit: &Kit, attempt: u32) -> Verdict {
    let claims = racers(|| kit.successor());
    let outcomes = race(kit, &claims, claim).await?;
    let acquired = ClaimOutcome::acquired(attempt);
    let winner = winner(&claims, &outcomes, &acquired)?;
    for outcome in outcomes.into_iter().filter(|outcome| *outcome != acquired) {
        same(outcome, ClaimOutcome::held(running(attempt)))?;
    }
    kit.renews(&winner).await
}

async fn only_one_of_many_racing_claims_acquires(kit: Kit) -> Verdict {
    for kit in rounds(&kit) {
        one_acquires(&kit, 1).await?;
    }
    Ok(())
}

async fn only_one_of_many_racing_claims_acquires_a_released_key(kit: Kit) -> Verdict {
    for kit in rounds(&kit) {
        kit.release(&kit.owner()).await?;
        one_acquires(&kit, 1).await?;
    }
    Ok(())
}

async fn only_one_of_many_racing_claims_acquires_an_expired_key(kit: Kit) -> Verdict {
    let (rounds, ttl) = (rounds(&kit), Duration::from_millis(1));
    let written = Written::by(async {
        for kit in &rounds {
            (kit.acquires(&kit.timed_owner(Duration::ZERO, ttl), 1)).await?;
        }
        Ok(())
    });
    written.await?.outlive(ttl).await;
    for kit in &rounds {
        one_acquires(kit, 1).await?;
    }
    Ok(())
}

async fn only_one_of_many_racing_takeovers_acquires(kit: Kit) -> Verdict {
    for kit in rounds(&kit) {
        kit.acquires(&kit.lapsing_owner(), 1).await?;
        one_acquires(&kit, 2).await?;
    }
    Ok(())
}

async fn only_one_of_many_racing_completions_is_stored(kit: Kit) -> Verdict {
    for kit in rounds(&kit) {
        let claims = racers(|| kit.owner());
        let answers = race(&kit, &claims, complete).await?;
        let winner = winner(&claims, &answers, &Ownership::Held)?;
        kit.holds(completed_by(&winner)).await?;
    }
    Ok(())
}

async fn racing_copies_of_one_operation_act_once(kit: Kit) -> Verdict {
    for kit in rounds(&kit) {
        let (first, second) = (vec![kit.lapsing_owner(); 3], vec![kit.successor(); 3]);
        for (copies, attempt) in [(&first, 1), (&second, 2)] {
            let acquired = vec![ClaimOutcome::acquired(attempt); 3];
            same(race(&kit, copies, claim).await?, acquired)?;
        }
        race(&kit, &second, release).await?;
        kit.holds(abandoned(1)).await?;
        let answers = race(&kit, &first, complete).await?;
        same(answers, vec![Ownership::Held; 3])?;
    }
    Ok(())
}

async fn racing_releases_all_settle_their_owners(kit: Kit) -> Verdict {
    for kit in rounds(&kit) {
        let claims = racers(|| kit.owner());
        race(&kit, &claims, release).await?;
        for claim in &claims {
            kit.is_settled(claim).await?;
        }
    }
    Ok(())
}

async fn a_claim_racing_its_release_leaves_no_record(kit: Kit) -> Verdict {
    for (round, kit) in rounds(&kit).into_iter().enumerate() {
        let first = kit.owner();
        let claiming = claim(kit.clone(), first.clone());
        duel(round, claiming, release(kit.clone(), first)).await?;
        kit.is_new().await?;
    }
    Ok(())
}

async fn a_takeover_and_a_renewal_never_both_win(kit: Kit) -> Verdict {
    for (round, kit) in rounds(&kit).into_iter().enumerate() {
        let first = kit.acquired(kit.lapsing_owner(), 1).await?;
        let renewing = renew(kit.clone(), first.with_lease(LONG_LEASE));
        match duel(round, renewing, claim(kit.clone(), kit.successor())).await? {
            (Ownership::Held, takeover) => same(takeover, ClaimOutcome::held(running(1)))?,
            (Ownership::Lost, takeover) => same(takeover, ClaimOutcome::acquired(2))?,
        }
    }
    Ok(())
}

async fn a_takeover_and_a_completion_never_both_win(kit: Kit) -> Verdict {
    for (round, kit) in rounds(&kit).into_iter().enumerate() {
        let first = kit.acquired(kit.lapsing_owner(), 1).await?;
        let completing = complete(kit.clone(), first.clone());
        let (written, takeover) =
            duel(round, completing, claim(kit.clone(), kit.successor())).await?;
        let (outcome, record) = match written {
            Ownership::Held => (
                ClaimOutcome::held(completed_by(&first)),
                completed_by(&first),
            ),
            Ownership::Lost => (ClaimOutcome::acquired(2), running(2)),
        };
        same(takeover, outcome)?;
        kit.holds(record).await?;
    }
    Ok(())
}

async fn a_release_racing_a_takeover_leaves_the_successor_its_key(kit: Kit) -> Verdict {
    for (round, kit) in rounds(&kit).into_iter().enumerate() {
        let first = kit.acquired(kit.lapsing_owner(), 1).await?;
        let second = kit.successor();
        let releasing = release(kit.clone(), first);
        duel(round, releasing, claim(kit.clone(), second.clone())).await?;
        kit.renews(&second).await?;
    }
    Ok(())
}

async fn a_renewal_racing_a_completion_leaves_the_response(kit: Kit) -> Verdict {
    for (round, kit) in rounds(&kit).into_iter().enumerate() {
        let first = kit.acquired(kit.owner(), 1).await?;
        let renewing = renew(kit.clone(), first.clone());
        duel(round, renewing, complete(kit.clone(), first.clone())).await?;
        kit.holds(completed_by(&first)).await?;
    }
    Ok(())
}
