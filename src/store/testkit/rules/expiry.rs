//! Leases and records end when they should, and no sooner.
//!
//! Any step may be delayed past a short lease or TTL, so a rule sets the short time in its last
//! write, or gives up when it can no longer prove that the record was there.

use std::time::Duration;

use tokio::time::sleep;

use super::*;
use crate::store::{ClaimOutcome, KeyState, OnAbandoned, Ownership, Record};

pub(in super::super) const RULES: &[&Rule] = rules![
    a_lease_lapses_on_time_and_leaves_the_record,
    a_renewed_lease_counts_from_the_renewal,
    an_abandoned_record_expires_one_ttl_after_its_lease,
    renew_sets_the_expiry_to_one_ttl_after_the_lease,
    renew_keeps_the_record_past_its_first_expiry,
    a_repeated_claim_keeps_the_record_past_its_first_expiry,
    a_takeover_keeps_the_record_past_its_first_expiry,
    a_response_expires_after_one_ttl_however_often_it_is_replayed,
    the_ttl_counts_from_the_completion,
    late_operations_do_not_extend_a_response,
    other_owners_do_not_extend_a_record,
    an_expired_response_leaves_nothing_to_the_next_request,
    renew_cannot_revive_an_expired_record,
    complete_writes_over_an_expired_record,
    release_settles_its_owner_on_an_expired_record,
    a_settled_owner_is_remembered_for_a_ttl_without_a_record,
    a_settled_owner_is_remembered_as_long_as_the_record_lives,
];

pub(super) const SHORT: Duration = Duration::from_secs(1);
/// Long enough to tell a write at its start from one half-way through.
pub(super) const MEDIUM: Duration = Duration::from_secs(2);

fn is_running(record: &Record) -> bool {
    record.state() == KeyState::Running
}

async fn a_lease_lapses_on_time_and_leaves_the_record(kit: Kit) -> Verdict {
    let written = Written::by(kit.acquires(&kit.timed_owner(SHORT, LONG_TTL), 1)).await?;
    kit.lasts(written, SHORT, is_running).await?;
    kit.holds(abandoned(1)).await
}

async fn a_renewed_lease_counts_from_the_renewal(kit: Kit) -> Verdict {
    let first = kit.acquired(kit.timed_owner(MEDIUM, LONG_TTL), 1).await?;
    sleep(SHORT).await;
    let written = Written::by(kit.renews(&first)).await?;
    kit.lasts(written, MEDIUM, is_running).await
}

async fn an_abandoned_record_expires_one_ttl_after_its_lease(kit: Kit) -> Verdict {
    let written = Written::by(kit.acquires(&kit.timed_owner(SHORT, SHORT), 1)).await?;
    kit.lasts(written, SHORT + SHORT, |_| true).await
}

async fn renew_sets_the_expiry_to_one_ttl_after_the_lease(kit: Kit) -> Verdict {
    let first = kit.acquired(kit.timed_owner(LONG_LEASE, SHORT), 1).await?;
    let written = Written::by(kit.renews(&first.with_lease(SHORT))).await?;
    kit.lasts(written, SHORT + SHORT, |_| true).await
}

async fn renew_keeps_the_record_past_its_first_expiry(kit: Kit) -> Verdict {
    let first = kit.timed_owner(SHORT, SHORT);
    let written = Written::by(kit.acquires(&first, 1)).await?;
    if kit.renew(&first.with_lease(LONG_LEASE)).await? == Ownership::Lost {
        return ensure(!written.is_within(MEDIUM), "the owner could not renew");
    }
    written.outlive(MEDIUM).await;
    kit.holds(running(1)).await
}

async fn a_repeated_claim_keeps_the_record_past_its_first_expiry(kit: Kit) -> Verdict {
    let first = kit.timed_owner(Duration::ZERO, SHORT);
    let written = Written::by(kit.acquires(&first, 1)).await?;
    kit.acquires(&first.with_lease(LONG_LEASE), 1).await?;
    written.outlive(SHORT).await;
    kit.holds(running(1)).await
}

async fn a_takeover_keeps_the_record_past_its_first_expiry(kit: Kit) -> Verdict {
    let first = kit.timed_owner(Duration::ZERO, SHORT);
    let written = Written::by(kit.acquires(&first, 1)).await?;
    let ClaimOutcome::Acquired { attempt, .. } = kit.claim(&kit.successor()).await? else {
        return Err("the lapsed lease was not taken over".into());
    };
    written.outlive(SHORT).await;
    kit.holds(running(attempt)).await
}

async fn a_response_expires_after_one_ttl_however_often_it_is_replayed(kit: Kit) -> Verdict {
    let first = kit.acquired(kit.timed_owner(LONG_LEASE, SHORT), 1).await?;
    let written = Written::by(kit.completes(&first)).await?;
    kit.lasts(written, SHORT, |_| true).await
}

async fn the_ttl_counts_from_the_completion(kit: Kit) -> Verdict {
    let first = kit.timed_owner(Duration::ZERO, MEDIUM);
    kit.acquires(&first, 1).await?;
    sleep(SHORT).await;
    let written = Written::by(kit.completes(&first)).await?;
    kit.lasts(written, MEDIUM, |_| true).await
}

async fn late_operations_do_not_extend_a_response(kit: Kit) -> Verdict {
    let first = kit.acquired(kit.timed_owner(LONG_LEASE, MEDIUM), 1).await?;
    let written = Written::by(kit.completes(&first)).await?;
    sleep(SHORT).await;
    kit.complete(&first, RESPONSE).await?;
    kit.renew(&first).await?;
    kit.claim(&first).await?;
    kit.release(&first).await?;
    if !written.is_within(MEDIUM) {
        return Ok(());
    }
    kit.lasts(written, MEDIUM, |_| true).await
}

async fn other_owners_do_not_extend_a_record(kit: Kit) -> Verdict {
    let first = kit.timed_owner(Duration::ZERO, MEDIUM);
    let written = Written::by(kit.acquires(&first, 1)).await?;
    kit.renew(&kit.owner()).await?;
    kit.release(&kit.owner()).await?;
    kit.complete(&kit.owner(), RESPONSE).await?;
    if !written.is_within(MEDIUM) {
        return Ok(());
    }
    kit.lasts(written, MEDIUM, |_| true).await
}

async fn an_expired_response_leaves_nothing_to_the_next_request(kit: Kit) -> Verdict {
    kit.acquires(&kit.lapsing_owner(), 1).await?;
    let second = kit.timed_owner(LONG_LEASE, SHORT);
    let second = second.with_on_abandoned(OnAbandoned::Rerun);
    kit.acquires(&second, 2).await?;
    let written = Written::by(kit.completes(&second)).await?;
    written.outlive(SHORT).await;
    let next = kit.acquired(kit.owner_with(other_fingerprint()), 1).await?;
    kit.cannot_complete(&second).await?;
    kit.holds(Record::running(other_fingerprint(), 1)).await?;
    kit.release(&next).await?;
    kit.is_new().await
}

async fn renew_cannot_revive_an_expired_record(kit: Kit) -> Verdict {
    let first = kit.timed_owner(Duration::ZERO, SHORT);
    let written = Written::by(kit.acquires(&first, 1)).await?;
    written.outlive(SHORT).await;
    kit.cannot_renew(&first.with_lease(LONG_LEASE)).await?;
    kit.acquires(&kit.successor(), 1).await
}

async fn complete_writes_over_an_expired_record(kit: Kit) -> Verdict {
    let first = kit.timed_owner(Duration::ZERO, SHORT);
    let written = Written::by(kit.acquires(&first, 1)).await?;
    written.outlive(SHORT).await;
    kit.completes(&kit.owner_with(other_fingerprint())).await?;
    (kit.holds(Record::completed(other_fingerprint(), 1, RESPONSE))).await
}

async fn release_settles_its_owner_on_an_expired_record(kit: Kit) -> Verdict {
    let first = kit.timed_owner(Duration::ZERO, SHORT);
    let written = Written::by(kit.acquires(&first, 1)).await?;
    written.outlive(SHORT).await;
    let late = kit.owner();
    kit.release(&late).await?;
    kit.is_settled(&late).await?;
    kit.is_new().await
}

async fn a_settled_owner_is_remembered_for_a_ttl_without_a_record(kit: Kit) -> Verdict {
    let released = kit.acquired(kit.lapsing_owner(), 1).await?;
    kit.release(&released).await?;
    let written = Written::by(kit.release(&kit.timed_owner(SHORT, SHORT))).await?;
    written.outlive(MEDIUM).await;
    kit.is_settled(&released).await
}

async fn a_settled_owner_is_remembered_as_long_as_the_record_lives(kit: Kit) -> Verdict {
    kit.acquires(&kit.owner(), 1).await?;
    let late = kit.timed_owner(Duration::ZERO, SHORT);
    let written = Written::by(kit.release(&late)).await?;
    written.outlive(SHORT).await;
    kit.is_settled(&late).await?;
    kit.holds(running(1)).await
}
