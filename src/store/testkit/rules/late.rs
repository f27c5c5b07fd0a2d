//! Operations that arrive late or twice.

use std::time::Duration;

use super::*;
use crate::store::{Claim, Ownership, SETTLED_OWNERS_KEPT};

pub(in super::super) const RULES: &[&Rule] = rules![
    a_repeated_complete_is_held_and_changes_nothing,
    a_late_claim_or_renew_leaves_the_response_alone,
    a_released_owner_cannot_bring_its_record_back,
    a_release_that_overtakes_its_claim_settles_the_owner,
    a_release_settles_its_owner_while_another_holds_the_key,
    a_lost_complete_settles_its_owner,
    a_settled_owner_stays_settled_under_later_owners,
    a_settled_owner_finds_a_later_response,
    a_repeated_release_undoes_only_one_takeover,
    the_latest_settled_owners_are_all_remembered,
];

/// Sends everything that a settled owner might still have on its way.
pub(super) async fn is_powerless(kit: &Kit, settled: &Claim) -> Verdict {
    kit.is_settled(settled).await?;
    kit.cannot_renew(settled).await?;
    kit.cannot_complete(settled).await?;
    kit.release(settled).await?;
    kit.is_settled(settled).await
}

async fn a_repeated_complete_is_held_and_changes_nothing(kit: Kit) -> Verdict {
    let first = kit.acquired(kit.owner(), 1).await?;
    kit.completes(&first).await?;
    same(kit.complete(&first, OTHER_RESPONSE).await?, Ownership::Held)?;
    kit.holds(completed(1)).await
}

async fn a_late_claim_or_renew_leaves_the_response_alone(kit: Kit) -> Verdict {
    let first = kit.acquired(kit.successor(), 1).await?;
    kit.completes(&first).await?;
    kit.finds(&first, completed(1)).await?;
    kit.cannot_renew(&first).await?;
    kit.cannot_renew(&first.with_lease(Duration::ZERO)).await?;
    kit.holds(completed(1)).await
}

async fn a_released_owner_cannot_bring_its_record_back(kit: Kit) -> Verdict {
    let first = kit.acquired(kit.owner(), 1).await?;
    kit.release(&first).await?;
    is_powerless(&kit, &first).await?;
    kit.is_new().await
}

async fn a_release_that_overtakes_its_claim_settles_the_owner(kit: Kit) -> Verdict {
    let late = kit.owner();
    kit.release(&late).await?;
    is_powerless(&kit, &late).await?;
    kit.is_new().await
}

async fn a_release_settles_its_owner_while_another_holds_the_key(kit: Kit) -> Verdict {
    let first = kit.acquired(kit.lapsing_owner(), 1).await?;
    let late = kit.successor();
    kit.release(&late).await?;
    is_powerless(&kit, &late).await?;
    kit.holds(abandoned(1)).await?;
    kit.release(&first).await?;
    is_powerless(&kit, &late).await?;
    kit.is_new().await
}

async fn a_lost_complete_settles_its_owner(kit: Kit) -> Verdict {
    let first = kit.acquired(kit.lapsing_owner(), 1).await?;
    let second = kit.acquired(kit.successor(), 2).await?;
    kit.cannot_complete(&first).await?;
    kit.release(&second).await?;
    is_powerless(&kit, &first.with_lease(LONG_LEASE)).await?;
    kit.holds(abandoned(1)).await
}

async fn a_settled_owner_stays_settled_under_later_owners(kit: Kit) -> Verdict {
    let released = kit.acquired(kit.successor(), 1).await?;
    kit.release(&released).await?;
    kit.acquires(&kit.lapsing_owner(), 1).await?;
    is_powerless(&kit, &released).await?;
    let successor = kit.acquired(kit.successor(), 2).await?;
    kit.renews(&successor).await?;
    is_powerless(&kit, &released).await?;
    kit.holds(running(2)).await
}

async fn a_settled_owner_finds_a_later_response(kit: Kit) -> Verdict {
    let released = kit.owner();
    kit.release(&released).await?;
    let first = kit.acquired(kit.owner(), 1).await?;
    kit.completes(&first).await?;
    kit.cannot_complete(&released).await?;
    kit.finds(&released, completed(1)).await
}

async fn a_repeated_release_undoes_only_one_takeover(kit: Kit) -> Verdict {
    kit.acquires(&kit.lapsing_owner(), 1).await?;
    let second = kit.acquired(kit.successor(), 2).await?;
    kit.release(&second).await?;
    is_powerless(&kit, &second).await?;
    kit.holds(abandoned(1)).await
}

async fn the_latest_settled_owners_are_all_remembered(kit: Kit) -> Verdict {
    let owners: Vec<_> = (0..SETTLED_OWNERS_KEPT + 3).map(|_| kit.owner()).collect();
    for owner in &owners {
        kit.release(owner).await?;
    }
    let latest = &owners[3..];
    // A repeat must not take a second place in the list.
    kit.release(&latest[1]).await?;
    for owner in latest {
        kit.is_settled(owner).await?;
    }
    kit.is_new().await
}
