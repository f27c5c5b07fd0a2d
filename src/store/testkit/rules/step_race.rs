//! A step is one atomic write, whatever it races.

use std::slice;

use futures_util::future::try_join_all;

use super::{
    race::{RACERS, claim, duel, race, racers, release, renew, rounds, start, winner},
    *,
};
use crate::store::{Claim, ClaimOutcome, Ownership, Record, StepEntry};

pub(in super::super) const RULES: &[&Rule] = rules![
    racing_steps_of_one_owner_are_all_recorded,
    racing_copies_of_one_step_are_recorded_once,
    only_one_of_many_racing_resumable_claims_acquires,
    a_step_racing_a_takeover_is_refused_or_given_to_the_successor,
    a_step_racing_its_owners_release_is_refused_or_kept,
    a_step_racing_its_owners_suspend_is_refused_or_kept,
    a_step_and_a_renewal_that_race_both_take_effect,
    a_suspend_racing_a_takeover_leaves_the_successor_its_key,
];

async fn record(kit: Kit, claim: Claim) -> Verdict<Ownership> {
    kit.record_step(&claim, &step("raced")).await
}

async fn suspend(kit: Kit, claim: Claim) -> Verdict<Option<Record>> {
    kit.suspend(&claim).await
}

/// What the record must have after [`record`] got this answer.
fn kept(answer: Ownership) -> Vec<StepEntry> {
    Vec::from_iter((answer == Ownership::Held).then(|| step("raced")))
}

async fn racing_steps_of_one_owner_are_all_recorded(kit: Kit) -> Verdict {
    let steps: Vec<_> = (0..RACERS).map(|n| step(&n.to_string())).collect();
    for kit in rounds(&kit) {
        let (first, mut writes) = (kit.interrupted(&[]).await?, Vec::new());
        for step in steps.clone() {
            let (kit, first) = (kit.clone(), first.clone());
            writes.push(start(async move { kit.records(&first, &step).await }));
        }
        try_join_all(writes).await?;
        kit.resumes(&kit.resumer(), 2, &steps).await?;
    }
    Ok(())
}

async fn racing_copies_of_one_step_are_recorded_once(kit: Kit) -> Verdict {
    for kit in rounds(&kit) {
        let copies = vec![kit.interrupted(&[]).await?; 3];
        same(race(&kit, &copies, record).await?, vec![Ownership::Held; 3])?;
        (kit.resumes(&kit.resumer(), 2, &kept(Ownership::Held))).await?;
    }
    Ok(())
}

async fn only_one_of_many_racing_resumable_claims_acquires(kit: Kit) -> Verdict {
    for kit in rounds(&kit) {
        for (attempt, steps) in [(1, vec![]), (2, vec![step("a")])] {
            let claims = racers(|| kit.resumer());
            let outcomes = race(&kit, &claims, claim).await?;
            let winner = winner(&claims, &outcomes, &ClaimOutcome::resumable(attempt, steps))?;
            let held = ClaimOutcome::held(running(attempt));
            let refused = outcomes.iter().filter(|outcome| **outcome == held);
            same(refused.count(), RACERS - 1)?;
            kit.records(&winner, &step("a")).await?;
            kit.suspends(&winner).await?;
        }
    }
    Ok(())
}

async fn a_step_racing_a_takeover_is_refused_or_given_to_the_successor(kit: Kit) -> Verdict {
    for (round, kit) in rounds(&kit).into_iter().enumerate() {
        let recording = record(kit.clone(), kit.interrupted(&[]).await?);
        let taking_over = claim(kit.clone(), kit.lapsing_resumer());
        let (answer, takeover) = duel(round, recording, taking_over).await?;
        same(takeover, ClaimOutcome::resumable(2, kept(answer)))?;
        kit.resumes(&kit.resumer(), 3, &kept(answer)).await?;
    }
    Ok(())
}

async fn a_step_racing_its_owners_release_is_refused_or_kept(kit: Kit) -> Verdict {
    for (round, kit) in rounds(&kit).into_iter().enumerate() {
        let first = kit.interrupted(&[]).await?;
        let recording = record(kit.clone(), first.clone());
        let (answer, ()) = duel(round, recording, release(kit.clone(), first)).await?;
        let attempt = if answer == Ownership::Held { 2 } else { 1 };
        kit.resumes(&kit.resumer(), attempt, &kept(answer)).await?;
    }
    Ok(())
}

async fn a_step_racing_its_owners_suspend_is_refused_or_kept(kit: Kit) -> Verdict {
    for (round, kit) in rounds(&kit).into_iter().enumerate() {
        let first = kit.interrupted(&[]).await?;
        let recording = record(kit.clone(), first.clone());
        let (answer, _) = duel(round, recording, suspend(kit.clone(), first.clone())).await?;
        kit.is_settled(&first).await?;
        kit.resumes(&kit.resumer(), 2, &kept(answer)).await?;
    }
    Ok(())
}

async fn a_step_and_a_renewal_that_race_both_take_effect(kit: Kit) -> Verdict {
    for (round, kit) in rounds(&kit).into_iter().enumerate() {
        let first = kit.interrupted(&[]).await?.with_lease(LONG_LEASE);
        let recording = record(kit.clone(), first.clone());
        let answers = duel(round, recording, renew(kit.clone(), first.clone())).await?;
        same(answers, (Ownership::Held, Ownership::Held))?;
        kit.holds(running(1)).await?;
        kit.resumes(&first, 1, &kept(Ownership::Held)).await?;
    }
    Ok(())
}

async fn a_suspend_racing_a_takeover_leaves_the_successor_its_key(kit: Kit) -> Verdict {
    for (round, kit) in rounds(&kit).into_iter().enumerate() {
        let (done, second) = (step("a"), kit.resumer());
        let first = kit.interrupted(slice::from_ref(&done)).await?;
        let suspending = suspend(kit.clone(), first);
        let (_, takeover) = duel(round, suspending, claim(kit.clone(), second.clone())).await?;
        same(takeover, ClaimOutcome::resumable(2, vec![done]))?;
        kit.holds(running(2)).await?;
        kit.renews(&second).await?;
    }
    Ok(())
}
