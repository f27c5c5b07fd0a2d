//! Suspending a key, also late or twice.

use super::{late::is_powerless, *};

pub(in super::super) const RULES: &[&Rule] = rules![
    suspend_lapses_the_lease_and_keeps_the_steps_and_the_attempt,
    suspend_keeps_a_record_without_steps,
    a_suspended_owner_is_settled,
    a_suspended_owner_stays_settled_when_a_takeover_is_undone,
    another_owners_suspend_gives_the_record_and_leaves_it,
    a_suspend_that_overtakes_its_claim_settles_the_owner,
    a_repeated_suspend_leaves_the_successor_its_key,
];

async fn suspend_lapses_the_lease_and_keeps_the_steps_and_the_attempt(kit: Kit) -> Verdict {
    let (steps, second) = (["a", "b"].map(step), kit.resumer());
    let first = kit.interrupted(&steps[..1]).await?;
    kit.resumes(&second, 2, &steps[..1]).await?;
    kit.records(&second, &steps[1]).await?;
    kit.suspends(&second).await?;
    kit.holds(abandoned(2)).await?;
    // Unlike a release, it does not hand the key back.
    kit.cannot_record(&first, &step("late")).await?;
    kit.resumes(&kit.resumer(), 3, &steps).await
}

async fn suspend_keeps_a_record_without_steps(kit: Kit) -> Verdict {
    let first = kit.resumer();
    kit.resumes(&first, 1, &[]).await?;
    kit.suspends(&first).await?;
    kit.finds(&kit.successor(), abandoned(1)).await?;
    kit.resumes(&kit.resumer(), 2, &[]).await
}

async fn a_suspended_owner_is_settled(kit: Kit) -> Verdict {
    let steps = [step("a")];
    let first = kit.interrupted(&steps).await?.with_lease(LONG_LEASE);
    kit.suspends(&first).await?;
    kit.cannot_record(&first, &step("late")).await?;
    is_powerless(&kit, &first).await?;
    kit.resumes(&kit.resumer(), 2, &steps).await
}

async fn a_suspended_owner_stays_settled_when_a_takeover_is_undone(kit: Kit) -> Verdict {
    let (steps, second) = ([step("a")], kit.resumer());
    let first = kit.interrupted(&steps).await?.with_lease(LONG_LEASE);
    kit.suspends(&first).await?;
    kit.resumes(&second, 2, &steps).await?;
    kit.release(&second).await?;
    kit.cannot_record(&first, &step("late")).await?;
    is_powerless(&kit, &first).await?;
    kit.resumes(&kit.resumer(), 2, &steps).await
}

async fn another_owners_suspend_gives_the_record_and_leaves_it(kit: Kit) -> Verdict {
    let (first, second) = (kit.interrupted(&[]).await?, kit.resumer());
    same(kit.suspend(&kit.resumer()).await?, Some(abandoned(1)))?;
    kit.resumes(&second, 2, &[]).await?;
    same(kit.suspend(&first).await?, Some(running(2)))?;
    kit.is_settled(&first).await?;
    kit.holds(running(2)).await?;
    kit.completes(&second).await?;
    for late in [&first, &second] {
        same(kit.suspend(late).await?, Some(completed(2)))?;
    }
    kit.holds(completed(2)).await
}

async fn a_suspend_that_overtakes_its_claim_settles_the_owner(kit: Kit) -> Verdict {
    let late = kit.resumer();
    same(kit.suspend(&late).await?, None)?;
    is_powerless(&kit, &late).await?;
    kit.is_new().await
}

async fn a_repeated_suspend_leaves_the_successor_its_key(kit: Kit) -> Verdict {
    let (first, second) = (kit.interrupted(&[]).await?, kit.resumer());
    kit.suspends(&first).await?;
    same(kit.suspend(&first).await?, Some(abandoned(1)))?;
    kit.resumes(&second, 2, &[]).await?;
    same(kit.suspend(&first).await?, Some(running(2)))?;
    kit.holds(running(2)).await?;
    kit.records(&second, &step("a")).await
}
