//! Steps last exactly as long as their record, and a record resumes for one TTL.

use std::time::Duration;

use tokio::time::sleep;

use super::{
    expiry::{MEDIUM, SHORT},
    *,
};
use crate::store::Ownership;

pub(in super::super) const RULES: &[&Rule] = rules![
    a_record_resumes_only_within_one_ttl_of_its_first_claim,
    a_suspended_record_expires_one_ttl_after_the_suspension,
    a_repeated_suspend_does_not_extend_the_record,
    a_step_does_not_extend_the_record,
    renew_keeps_the_steps_past_their_first_expiry,
    an_expired_record_leaves_no_steps_to_the_next_request,
];

async fn a_record_resumes_only_within_one_ttl_of_its_first_claim(kit: Kit) -> Verdict {
    let written = Written::by(kit.resumes(&kit.lapsing_resumer(), 1, &[])).await?;
    // A takeover half-way must not start the window again.
    sleep(SHORT).await;
    kit.resumes(&kit.lapsing_resumer(), 2, &[]).await?;
    written.outlive(MEDIUM).await;
    let late = kit.timed_resumer(LONG_LEASE, MEDIUM);
    kit.finds(&late, abandoned(2)).await?;
    kit.resumes(&kit.resumer(), 3, &[]).await
}

async fn a_suspended_record_expires_one_ttl_after_the_suspension(kit: Kit) -> Verdict {
    let first = kit.timed_resumer(LONG_LEASE, MEDIUM);
    kit.resumes(&first, 1, &[]).await?;
    sleep(SHORT).await;
    let written = Written::by(kit.suspends(&first)).await?;
    kit.lasts(written, MEDIUM, |_| true).await
}

async fn a_repeated_suspend_does_not_extend_the_record(kit: Kit) -> Verdict {
    let first = kit.timed_resumer(LONG_LEASE, MEDIUM);
    kit.resumes(&first, 1, &[]).await?;
    let written = Written::by(kit.suspends(&first)).await?;
    sleep(SHORT).await;
    kit.suspend(&first).await?;
    kit.lasts(written, MEDIUM, |_| true).await
}

async fn a_step_does_not_extend_the_record(kit: Kit) -> Verdict {
    let first = kit.timed_resumer(Duration::ZERO, MEDIUM);
    let written = Written::by(kit.resumes(&first, 1, &[])).await?;
    sleep(SHORT).await;
    kit.record_step(&first, &step("a")).await?;
    kit.lasts(written, MEDIUM, |_| true).await
}

async fn renew_keeps_the_steps_past_their_first_expiry(kit: Kit) -> Verdict {
    let (first, steps) = (kit.timed_resumer(SHORT, SHORT), [step("a")]);
    let written = Written::by(kit.resumes(&first, 1, &[])).await?;
    let recorded = kit.record_step(&first, &steps[0]).await?;
    let first = first.with_lease(LONG_LEASE);
    if [recorded, kit.renew(&first).await?] != [Ownership::Held; 2] {
        return ensure(!written.is_within(MEDIUM), "the owner lost its key");
    }
    written.outlive(MEDIUM + SHORT).await;
    kit.resumes(&first, 1, &steps).await
}

async fn an_expired_record_leaves_no_steps_to_the_next_request(kit: Kit) -> Verdict {
    for is_completed in [false, true] {
        let kit = kit.at_new_key();
        let first = kit.timed_resumer(LONG_LEASE, Duration::from_millis(1));
        kit.resumes(&first, 1, &[]).await?;
        kit.records(&first, &step("old")).await?;
        let written = if is_completed {
            Written::by(kit.completes(&first)).await?
        } else {
            Written::by(kit.suspends(&first)).await?
        };
        written.outlive(first.ttl()).await;
        kit.cannot_record(&first, &step("late")).await?;
        kit.starts_without_steps().await?;
    }
    Ok(())
}
