//! What an operator sees of steps, and what forgetting does to them.

use std::time::Duration;

use super::{
    admin::{AdminKit, STATES},
    *,
};
use crate::store::{Forget, KeyState, StepEntry};

pub(in super::super) const RULES: &[&Rule<dyn Administered>] = rules![
    get_and_list_show_the_steps_in_each_state,
    an_entry_has_steps_only_if_its_claim_was_resumable,
    a_forgotten_key_starts_again_with_no_steps,
    a_response_over_an_expired_record_has_none_of_its_steps,
];

impl AdminKit {
    /// Gives the key a resumable record in `state`.
    pub(super) async fn fill_with(&self, state: KeyState, steps: &[StepEntry]) -> Verdict {
        let first = self.interrupted(steps).await?;
        self.bring_to(state, first).await.map(drop)
    }

    pub(super) async fn shows_steps(&self, expected: Option<&[StepEntry]>) -> Verdict {
        let filter = self.in_namespace().with_key(self.key.key());
        let pages = self.pages(&filter, None).await?;
        let mut entries: Vec<_> = pages.into_iter().flat_map(|page| page.entries).collect();
        ensure(!entries.is_empty(), "the record was not listed")?;
        entries.push(self.entry().await?);
        (entries.iter()).try_for_each(|entry| same_steps(entry.steps.as_deref(), expected))
    }
}

async fn get_and_list_show_the_steps_in_each_state(kit: AdminKit) -> Verdict {
    let steps = ["a", "b"].map(step);
    for state in STATES {
        let kit = kit.at_new_key();
        kit.fill_with(state, &steps).await?;
        kit.shows_steps(Some(&steps)).await?;
        same(kit.entry().await?.key.as_bytes(), kit.key.as_bytes())?;
    }
    Ok(())
}

async fn an_entry_has_steps_only_if_its_claim_was_resumable(kit: AdminKit) -> Verdict {
    for state in STATES {
        let (ordinary, resumable) = (kit.at_new_key(), kit.at_new_key());
        ordinary.fill(state).await?;
        ordinary.shows_steps(None).await?;
        resumable.fill_with(state, &[]).await?;
        resumable.shows_steps(Some(&[])).await?;
    }
    Ok(())
}

async fn a_forgotten_key_starts_again_with_no_steps(kit: AdminKit) -> Verdict {
    for state in STATES {
        let kit = kit.at_new_key();
        kit.fill_with(state, &[step("old")]).await?;
        same(kit.forget(Forget::If(state)).await?, true)?;
        kit.starts_without_steps().await?;
        same(kit.forget(Forget::Always).await?, true)?;
        kit.is_new().await?;
        kit.shows_steps(None).await?;
    }
    Ok(())
}

async fn a_response_over_an_expired_record_has_none_of_its_steps(kit: AdminKit) -> Verdict {
    let first = kit.timed_resumer(LONG_LEASE, Duration::from_millis(1));
    kit.resumes(&first, 1, &[]).await?;
    kit.records(&first, &step("old")).await?;
    let written = Written::by(kit.suspends(&first)).await?;
    written.outlive(first.ttl()).await;
    kit.completes(&kit.resumer()).await?;
    kit.shows_steps(Some(&[])).await
}
