//! A resumable record and its steps.

use bytes::Bytes;

use super::*;
use crate::store::{OnAbandoned, Ownership, StepEntry};

pub(in super::super) const RULES: &[&Rule] = rules![
    a_takeover_gets_the_steps_of_every_earlier_attempt,
    a_repeated_claim_gets_the_steps_so_far,
    only_the_owner_can_record_a_step,
    a_step_needs_a_resumable_record,
    a_step_leaves_the_lease_as_it_is,
    a_repeated_step_is_held_and_changes_nothing,
    another_value_for_a_recorded_step_is_refused,
    a_late_step_leaves_the_response_alone,
    an_ordinary_claim_never_takes_over_a_resumable_record,
    a_resumable_claim_never_takes_over_an_ordinary_record,
    a_resumable_takeover_follows_the_rules_of_any_other,
    releasing_a_record_without_steps_frees_the_key,
    releasing_a_record_with_steps_suspends_it,
    releasing_a_takeover_keeps_every_step,
    steps_with_binary_names_and_values_are_kept_apart,
    a_step_of_over_a_mebibyte_comes_back_unchanged,
    a_record_holds_two_hundred_steps,
];

/// Records the steps under one attempt, and expects them all under the next.
async fn round_trip(kit: &Kit, steps: &[StepEntry]) -> Verdict {
    kit.interrupted(steps).await?;
    kit.resumes(&kit.resumer(), 2, steps).await
}

async fn a_takeover_gets_the_steps_of_every_earlier_attempt(kit: Kit) -> Verdict {
    kit.at_new_key().interrupted(&[step("other")]).await?;
    let steps = ["a", "b", "c"].map(step);
    for (done, next) in steps.iter().enumerate() {
        let owner = kit.lapsing_resumer();
        kit.resumes(&owner, done as u32 + 1, &steps[..done]).await?;
        kit.records(&owner, next).await?;
        kit.renews(&owner).await?;
    }
    kit.resumes(&kit.resumer(), 4, &steps).await
}

async fn a_repeated_claim_gets_the_steps_so_far(kit: Kit) -> Verdict {
    let steps = [step("a")];
    let first = kit.interrupted(&steps).await?;
    kit.resumes(&first, 1, &steps).await?;
    kit.resumes(&kit.resumer(), 2, &steps).await
}

async fn only_the_owner_can_record_a_step(kit: Kit) -> Verdict {
    let steps = [step("a")];
    let first = kit.interrupted(&steps).await?;
    kit.cannot_record(&kit.resumer(), &step("b")).await?;
    kit.resumes(&kit.lapsing_resumer(), 2, &steps).await?;
    kit.cannot_record(&first, &step("b")).await?;
    // A name that the record has must not tell a former owner that it still holds the key.
    kit.cannot_record(&first, &step("a")).await?;
    kit.resumes(&kit.resumer(), 3, &steps).await
}

async fn a_step_needs_a_resumable_record(kit: Kit) -> Verdict {
    kit.cannot_record(&kit.resumer(), &step("a")).await?;
    let first = kit.acquired(kit.lapsing_owner(), 1).await?;
    kit.cannot_record(&first, &step("a")).await?;
    kit.acquires(&kit.successor(), 2).await
}

async fn a_step_leaves_the_lease_as_it_is(kit: Kit) -> Verdict {
    let lapsed = kit.interrupted(&[]).await?;
    let live = lapsed.clone().with_lease(LONG_LEASE);
    kit.records(&live, &step("a")).await?;
    kit.holds(abandoned(1)).await?;
    kit.renews(&live).await?;
    kit.records(&lapsed, &step("b")).await?;
    kit.holds(running(1)).await
}

async fn a_repeated_step_is_held_and_changes_nothing(kit: Kit) -> Verdict {
    let (steps, second) = ([step("a")], kit.lapsing_resumer());
    let first = kit.interrupted(&steps).await?;
    kit.records(&first, &steps[0]).await?;
    kit.resumes(&second, 2, &steps).await?;
    kit.records(&second, &steps[0]).await?;
    kit.resumes(&kit.resumer(), 3, &steps).await
}

/// A late copy of its claim gives the first owner the key back, but not the steps that it missed.
async fn another_value_for_a_recorded_step_is_refused(kit: Kit) -> Verdict {
    let (steps, second) = ([step("a")], kit.lapsing_resumer());
    let first = kit.interrupted(&[]).await?;
    kit.resumes(&second, 2, &[]).await?;
    kit.records(&second, &steps[0]).await?;
    kit.resumes(&first, 3, &steps).await?;
    let changed = StepEntry::new(step("a").name, OTHER_RESPONSE);
    kit.cannot_record(&first, &changed).await?;
    kit.resumes(&kit.resumer(), 4, &steps).await
}

async fn a_late_step_leaves_the_response_alone(kit: Kit) -> Verdict {
    let first = kit.interrupted(&[step("a")]).await?;
    kit.completes(&first).await?;
    kit.cannot_record(&first, &step("b")).await?;
    same(kit.complete(&first, OTHER_RESPONSE).await?, Ownership::Held)?;
    kit.finds(&kit.resumer(), completed(1)).await
}

async fn an_ordinary_claim_never_takes_over_a_resumable_record(kit: Kit) -> Verdict {
    let first = kit.interrupted(&[]).await?;
    kit.finds(&kit.successor(), abandoned(1)).await?;
    kit.records(&first, &step("a")).await?;
    kit.finds(&kit.successor(), abandoned(1)).await
}

async fn a_resumable_claim_never_takes_over_an_ordinary_record(kit: Kit) -> Verdict {
    kit.acquires(&kit.lapsing_owner(), 1).await?;
    kit.finds(&kit.resumer(), abandoned(1)).await?;
    kit.acquires(&kit.successor(), 2).await
}

async fn a_resumable_takeover_follows_the_rules_of_any_other(kit: Kit) -> Verdict {
    let first = kit.interrupted(&[step("a")]).await?;
    kit.finds(&kit.owner().resumable(), abandoned(1)).await?;
    let other_request = kit.owner_with(other_fingerprint()).resumable();
    let other_request = other_request.with_on_abandoned(OnAbandoned::Rerun);
    kit.finds(&other_request, abandoned(1)).await?;
    kit.renews(&first.with_lease(LONG_LEASE)).await?;
    kit.finds(&kit.resumer(), running(1)).await
}

async fn releasing_a_record_without_steps_frees_the_key(kit: Kit) -> Verdict {
    let first = kit.interrupted(&[]).await?;
    kit.release(&first).await?;
    kit.cannot_record(&first, &step("a")).await?;
    kit.is_new().await
}

async fn releasing_a_record_with_steps_suspends_it(kit: Kit) -> Verdict {
    let steps = [step("a")];
    let first = kit.interrupted(&steps).await?.with_lease(LONG_LEASE);
    kit.renews(&first).await?;
    kit.release(&first).await?;
    kit.holds(abandoned(1)).await?;
    kit.cannot_record(&first, &step("b")).await?;
    late::is_powerless(&kit, &first).await?;
    kit.resumes(&kit.resumer(), 2, &steps).await
}

async fn releasing_a_takeover_keeps_every_step(kit: Kit) -> Verdict {
    let (steps, second) = (["a", "b", "c"].map(step), kit.resumer());
    let first = kit.interrupted(&steps[..1]).await?;
    kit.resumes(&second, 2, &steps[..1]).await?;
    kit.records(&second, &steps[1]).await?;
    kit.release(&second).await?;
    kit.cannot_record(&second, &step("late")).await?;
    kit.records(&first, &steps[2]).await?;
    kit.resumes(&kit.resumer(), 2, &steps).await
}

async fn steps_with_binary_names_and_values_are_kept_apart(kit: Kit) -> Verdict {
    let every_byte: Bytes = (0..=255).collect();
    let almost: Bytes = (0..255).chain([0]).collect();
    let short: [&[u8]; 9] = [
        b"", b"a", b"A", b"a ", b"a\0", b"a\0b", b"\xfe", b"\xff", b"'%_\\",
    ];
    let names = short.map(Bytes::from_static).into_iter();
    let values = [Bytes::new(), every_byte.clone(), Bytes::from_static(b"007")];
    let steps: Vec<_> = (names.chain([every_byte, almost]))
        .zip(values.into_iter().cycle())
        .map(|(name, value)| StepEntry::new(name, value))
        .collect();
    round_trip(&kit, &steps).await
}

async fn a_step_of_over_a_mebibyte_comes_back_unchanged(kit: Kit) -> Verdict {
    let large = StepEntry::new("large".into(), data::over_a_mebibyte());
    round_trip(&kit, &[step("a"), large, step("z")]).await
}

/// A handler may have 100 steps, and a `once` step writes two entries.
async fn a_record_holds_two_hundred_steps(kit: Kit) -> Verdict {
    let steps: Vec<_> = (0..200).map(|n| step(&n.to_string())).collect();
    round_trip(&kit, &steps).await
}
