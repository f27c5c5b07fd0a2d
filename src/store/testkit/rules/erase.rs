//! Removing a record's contents while its key stays used.

use super::{
    admin::{AdminKit, STATES},
    expiry::MEDIUM,
    race::{duel, rounds},
    *,
};
use crate::store::Record;

pub(in super::super) const RULES: &[&Rule<dyn Administered>] = rules![
    erasing_leaves_an_erased_record_in_each_state,
    erasing_takes_the_key_from_its_owner,
    erasing_never_creates_a_record,
    no_response_survives_a_race_with_erasing,
];

pub(in super::super) const TIMED_RULES: &[&Rule<dyn Administered>] =
    rules![an_erased_record_keeps_its_expiry];

pub(in super::super) const STEP_RULES: &[&Rule<dyn Administered>] = rules![
    erasing_removes_the_steps_in_each_state,
    no_step_survives_a_race_with_erasing,
];

impl AdminKit {
    async fn erase(&self) -> Verdict<bool> {
        let key = self.key.storage_key();
        self.call("erase".into(), || self.store.erase(&key)).await
    }

    async fn is_erased(&self) -> Verdict {
        self.finds(&self.successor(), Record::erased(1)).await?;
        same(self.entry().await?.record, Record::erased(1))
    }
}

async fn erasing_leaves_an_erased_record_in_each_state(kit: AdminKit) -> Verdict {
    for state in STATES {
        let kit = kit.at_new_key();
        kit.fill(state).await?;
        for _ in 0..2 {
            same(kit.erase().await?, true)?;
            kit.is_erased().await?;
        }
    }
    Ok(())
}

async fn erasing_takes_the_key_from_its_owner(kit: AdminKit) -> Verdict {
    let first = kit.acquired(kit.owner(), 1).await?;
    kit.erase().await?;
    kit.cannot_renew(&first).await?;
    kit.cannot_complete(&first).await?;
    kit.release(&first).await?;
    kit.finds(&first, Record::erased(1)).await
}

async fn erasing_never_creates_a_record(kit: AdminKit) -> Verdict {
    same(kit.erase().await?, false)?;
    kit.release(&kit.acquired(kit.owner(), 1).await?).await?;
    same(kit.erase().await?, false)?;
    kit.is_new().await
}

async fn no_response_survives_a_race_with_erasing(kit: AdminKit) -> Verdict {
    for (round, kit) in rounds(&kit).into_iter().enumerate() {
        let (first, owner, operator) = (
            kit.acquired(kit.owner(), 1).await?,
            kit.clone(),
            kit.clone(),
        );
        let complete = async move { owner.complete(&first, RESPONSE).await };
        duel(round, async move { operator.erase().await }, complete).await?;
        kit.is_erased().await?;
    }
    Ok(())
}

async fn an_erased_record_keeps_its_expiry(kit: AdminKit) -> Verdict {
    let first = kit.acquired(kit.timed_owner(LONG_LEASE, MEDIUM), 1).await?;
    let written = Written::by(kit.completes(&first)).await?;
    kit.erase().await?;
    kit.lasts(written, MEDIUM, Record::is_erased).await
}

async fn erasing_removes_the_steps_in_each_state(kit: AdminKit) -> Verdict {
    for state in STATES {
        let kit = kit.at_new_key();
        kit.fill_with(state, &["a", "b"].map(step)).await?;
        same(kit.erase().await?, true)?;
        kit.finds(&kit.resumer(), Record::erased(1)).await?;
        kit.shows_steps(None).await?;
    }
    Ok(())
}

async fn no_step_survives_a_race_with_erasing(kit: AdminKit) -> Verdict {
    for (round, kit) in rounds(&kit).into_iter().enumerate() {
        let (first, owner, operator) = (kit.interrupted(&[]).await?, kit.clone(), kit.clone());
        let record = async move { owner.record_step(&first, &step("raced")).await };
        duel(round, async move { operator.erase().await }, record).await?;
        kit.is_erased().await?;
        same_steps(kit.entry().await?.steps.as_deref(), None)?;
    }
    Ok(())
}
