//! An operator's answer for an abandoned record.

use std::time::Duration;

use bytes::Bytes;
use tokio::time::sleep;

use super::{
    admin::AdminKit,
    expiry::{MEDIUM, SHORT},
    race::{duel, rounds},
    *,
};
use crate::store::{Claim, ClaimOutcome, Entry, Forget, KeyState, Ownership, Record};

pub(in super::super) const RULES: &[&Rule<dyn Administered>] = rules![
    resolving_completes_an_abandoned_record,
    resolving_takes_the_key_from_its_owner,
    resolving_spares_a_record_that_is_no_longer_abandoned,
    resolving_never_creates_a_record,
    resolving_spares_another_request,
    resolving_spares_a_later_attempt,
    resolving_spares_a_later_claim,
    only_one_of_two_racing_resolutions_is_stored,
    a_resolution_and_a_completion_have_exactly_one_winner,
    a_resolution_and_a_renewal_have_exactly_one_winner,
    a_resolution_and_a_takeover_have_exactly_one_winner,
];

pub(in super::super) const TIMED_RULES: &[&Rule<dyn Administered>] =
    rules![a_resolved_record_expires_one_ttl_after_the_resolution];

pub(in super::super) const STEP_RULES: &[&Rule<dyn Administered>] = rules![
    resolving_keeps_the_steps,
    resolving_completes_a_suspended_record,
    resolving_spares_a_record_that_has_gained_a_step,
    a_resolution_and_a_step_have_exactly_one_winner,
    a_resolution_and_a_resumable_completion_have_exactly_one_winner,
];

const ANSWER: Bytes = Bytes::from_static(b"the operator's answer\0\xff");

fn resolved(attempt: u32) -> Record {
    Record::completed(fingerprint(), attempt, ANSWER)
}

impl AdminKit {
    async fn resolve_with(&self, seen: &Entry, response: Bytes) -> Verdict<bool> {
        let call = format!("complete_abandoned({:?})", seen.record);
        let resolve = || self.store.complete_abandoned(seen, response.clone());
        self.call(call, resolve).await
    }

    async fn resolve(&self, seen: &Entry) -> Verdict<bool> {
        self.resolve_with(seen, ANSWER).await
    }

    /// Leaves the key abandoned, and gives its owner and its entry.
    async fn abandon(&self) -> Verdict<(Claim, Entry)> {
        let first = self.acquired(self.lapsing_owner(), 1).await?;
        Ok((first, self.entry().await?))
    }

    /// Races a resolution against `rival`, which says whether it won and then leaves `record`.
    async fn has_one_winner(
        &self,
        round: usize,
        rival: impl Future<Output = Verdict<bool>> + Send + 'static,
        record: Record,
    ) -> Verdict {
        let (operator, seen) = (self.clone(), self.entry().await?);
        match duel(round, async move { operator.resolve(&seen).await }, rival).await? {
            (true, false) => self.holds(resolved(1)).await,
            (false, true) => self.holds(record).await,
            (true, true) => Err("both won".into()),
            (false, false) => Err("neither won".into()),
        }
    }
}

async fn complete(kit: AdminKit, owner: Claim) -> Verdict<bool> {
    Ok(kit.complete(&owner, RESPONSE).await? == Ownership::Held)
}

async fn resolving_completes_an_abandoned_record(kit: AdminKit) -> Verdict {
    kit.abandon().await?;
    let second = kit.successor().with_lease(Duration::ZERO);
    kit.acquires(&second, 2).await?;
    same(kit.resolve(&kit.entry().await?).await?, true)?;
    kit.finds(&kit.successor(), resolved(2)).await?;
    same(kit.entry().await?.record, resolved(2))
}

async fn resolving_takes_the_key_from_its_owner(kit: AdminKit) -> Verdict {
    let (first, seen) = kit.abandon().await?;
    same(kit.resolve(&seen).await?, true)?;
    kit.cannot_renew(&first).await?;
    kit.cannot_complete(&first).await?;
    kit.release(&first).await?;
    kit.finds(&first, resolved(1)).await
}

async fn resolving_spares_a_record_that_is_no_longer_abandoned(kit: AdminKit) -> Verdict {
    for state in [KeyState::Running, KeyState::Completed] {
        let kit = kit.at_new_key();
        let (first, seen) = kit.abandon().await?;
        let record = kit.bring_to(state, first).await?;
        same(kit.resolve(&seen).await?, false)?;
        same(kit.resolve(&kit.entry().await?).await?, false)?;
        kit.holds(record).await?;
    }
    Ok(())
}

async fn resolving_never_creates_a_record(kit: AdminKit) -> Verdict {
    let (first, seen) = kit.abandon().await?;
    kit.release(&first).await?;
    same(kit.resolve(&seen).await?, false)?;
    kit.is_new().await
}

async fn resolving_spares_another_request(kit: AdminKit) -> Verdict {
    let (_, mut seen) = kit.abandon().await?;
    seen.record = Record::abandoned(other_fingerprint(), 1);
    same(kit.resolve(&seen).await?, false)?;
    kit.holds(abandoned(1)).await
}

async fn resolving_spares_a_later_attempt(kit: AdminKit) -> Verdict {
    let (_, seen) = kit.abandon().await?;
    let second = kit.successor().with_lease(Duration::ZERO);
    kit.acquires(&second, 2).await?;
    same(kit.resolve(&seen).await?, false)?;
    kit.holds(abandoned(2)).await
}

async fn resolving_spares_a_later_claim(kit: AdminKit) -> Verdict {
    let (_, seen) = kit.abandon().await?;
    kit.forget(Forget::Always).await?;
    sleep(2 * SLACK).await;
    kit.abandon().await?;
    same(kit.resolve(&seen).await?, false)?;
    kit.holds(abandoned(1)).await
}

async fn a_resolved_record_expires_one_ttl_after_the_resolution(kit: AdminKit) -> Verdict {
    // The lease is not zero, so that a store cannot take the time since the claim for the TTL.
    let claimed = Written::by(kit.acquires(&kit.timed_owner(SHORT, MEDIUM), 1)).await?;
    claimed.outlive(MEDIUM).await;
    let written = Written::by(async {
        let seen = kit.get().await?.ok_or("the record was not found")?;
        same(kit.resolve(&seen).await?, true)
    });
    match written.await {
        Ok(written) => kit.lasts(written, MEDIUM, |_| true).await,
        Err(fault) => ensure(!claimed.is_within(SHORT + MEDIUM), fault),
    }
}

async fn only_one_of_two_racing_resolutions_is_stored(kit: AdminKit) -> Verdict {
    for (round, kit) in rounds(&kit).into_iter().enumerate() {
        let ((_, seen), other) = (kit.abandon().await?, kit.clone());
        let resolving = async move { other.resolve_with(&seen, RESPONSE).await };
        kit.has_one_winner(round, resolving, completed(1)).await?;
    }
    Ok(())
}

async fn a_resolution_and_a_completion_have_exactly_one_winner(kit: AdminKit) -> Verdict {
    for (round, kit) in rounds(&kit).into_iter().enumerate() {
        let completing = complete(kit.clone(), kit.abandon().await?.0);
        kit.has_one_winner(round, completing, completed(1)).await?;
    }
    Ok(())
}

async fn a_resolution_and_a_renewal_have_exactly_one_winner(kit: AdminKit) -> Verdict {
    for (round, kit) in rounds(&kit).into_iter().enumerate() {
        let (first, owner) = (kit.abandon().await?.0.with_lease(LONG_LEASE), kit.clone());
        let renewing = async move { Ok(owner.renew(&first).await? == Ownership::Held) };
        kit.has_one_winner(round, renewing, running(1)).await?;
    }
    Ok(())
}

async fn a_resolution_and_a_takeover_have_exactly_one_winner(kit: AdminKit) -> Verdict {
    for (round, kit) in rounds(&kit).into_iter().enumerate() {
        kit.abandon().await?;
        let (second, retry) = (kit.successor(), kit.clone());
        let claiming = async move { Ok(retry.claim(&second).await? == ClaimOutcome::acquired(2)) };
        kit.has_one_winner(round, claiming, running(2)).await?;
    }
    Ok(())
}

async fn resolving_keeps_the_steps(kit: AdminKit) -> Verdict {
    let steps = ["a", "b"].map(step);
    let first = kit.interrupted(&steps).await?;
    same(kit.resolve(&kit.entry().await?).await?, true)?;
    kit.cannot_record(&first, &step("late")).await?;
    same(kit.suspend(&first).await?, Some(resolved(1)))?;
    kit.finds(&kit.resumer(), resolved(1)).await?;
    kit.shows_steps(Some(&steps)).await
}

async fn resolving_completes_a_suspended_record(kit: AdminKit) -> Verdict {
    let first = kit.resumer();
    kit.resumes(&first, 1, &[]).await?;
    kit.suspends(&first).await?;
    same(kit.resolve(&kit.entry().await?).await?, true)?;
    kit.cannot_complete(&first).await?;
    kit.finds(&kit.resumer(), resolved(1)).await
}

async fn resolving_spares_a_record_that_has_gained_a_step(kit: AdminKit) -> Verdict {
    let first = kit.interrupted(&[step("a")]).await?;
    let seen = kit.entry().await?;
    kit.records(&first, &step("b")).await?;
    same(kit.resolve(&seen).await?, false)?;
    kit.holds(abandoned(1)).await
}

async fn a_resolution_and_a_step_have_exactly_one_winner(kit: AdminKit) -> Verdict {
    for (round, kit) in rounds(&kit).into_iter().enumerate() {
        let (first, owner) = (kit.interrupted(&[]).await?, kit.clone());
        let recording =
            async move { Ok(owner.record_step(&first, &step("a")).await? == Ownership::Held) };
        kit.has_one_winner(round, recording, abandoned(1)).await?;
    }
    Ok(())
}

async fn a_resolution_and_a_resumable_completion_have_exactly_one_winner(kit: AdminKit) -> Verdict {
    for (round, kit) in rounds(&kit).into_iter().enumerate() {
        let completing = complete(kit.clone(), kit.interrupted(&[step("a")]).await?);
        kit.has_one_winner(round, completing, completed(1)).await?;
    }
    Ok(())
}
