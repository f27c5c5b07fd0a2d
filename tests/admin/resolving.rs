use std::time::{Duration, Instant};

use futures_util::future::join_all;
use tower_idempotency::{
    ErrorCode,
    store::{Forget, KeyState},
};

use crate::{key::*, listing::assert_near, overtaken::Rival};

pub(crate) async fn resolving_completes_the_latest_attempt_for_one_ttl(key: Key) {
    key.abandon().await;
    key.abandon().await;
    // So that a TTL from the claim would show.
    tokio::time::sleep(3 * SLACK).await;
    let sent = Instant::now();
    assert!(key.resolve(&key.entry().await, 1).await);
    let (row, _) = key.store.read(&key.id()).await.unwrap().unwrap();
    let (entry, now) = (key.entry().await, row.times.unwrap().now);
    assert_near(entry.expires_at, now + TTL, sent.elapsed() + SLACK);
    assert_eq!(
        (entry.record.state(), entry.record.attempt()),
        (KeyState::Completed, 2)
    );
    assert_eq!(key.redeliver().await, Ok(By::Operator(1)));
}

pub(crate) async fn resolving_takes_the_key_from_its_owner_and_keeps_the_steps(key: Key) {
    for rival in [Rival::Completion, Rival::Release] {
        for key in [key.another(), key.another().resumable()] {
            let owner = key.abandon().await;
            assert!(key.resolve(&key.entry().await, 1).await);
            rival.act(key.clone(), owner).await;
            assert_eq!(key.redeliver().await, Ok(By::Operator(1)), "{rival:?}");
        }
    }
    let key = key.resumable();
    let owner = key.abandon().await;
    assert!(key.resolve(&key.entry().await, 1).await);
    assert!(!owner.step("late").await);
    assert_eq!(steps(&key.entry().await).as_deref(), Some("a b"));
}

pub(crate) async fn an_owners_renewals_leave_a_resolved_record_as_it_is(key: Key) {
    let _owner = key.start_on(key.jobs().lock_timeout(SLACK)).await;
    // A renewal may come first.
    while !key.resolve(&key.entry().await, 1).await {
        key.set_lease(Duration::ZERO).await;
    }
    tokio::time::sleep(2 * SLACK).await;
    assert_eq!(key.redeliver().await, Ok(By::Operator(1)));
    let (row, _) = key.store.read(&key.id()).await.unwrap().unwrap();
    assert_eq!(row.times.unwrap().lease_ends, None);
}

pub(crate) async fn resolving_completes_a_suspended_record(key: Key) {
    let key = key.resumable();
    let owner = key.start().await;
    assert!(owner.step("a").await);
    owner.fail().await;
    let listed = key
        .list(&key.in_namespace().with_state(KeyState::Abandoned))
        .await;
    assert!(key.resolve(&listed[0], 1).await);
    assert_eq!(key.redeliver().await, Ok(By::Operator(1)));
}

pub(crate) async fn resolving_spares_a_record_that_is_not_abandoned(key: Key) {
    for (key, state) in key.in_each_state().await {
        let seen = key.entry().await;
        assert_eq!(key.resolve(&seen, 1).await, state == KeyState::Abandoned);
        assert_eq!(
            key.entry().await.record == seen.record,
            state != KeyState::Abandoned
        );
    }
}

pub(crate) async fn resolving_spares_a_record_that_has_changed(key: Key) {
    let (ordinary, resumable) = (&key, &key.another().resumable());
    for (key, rival, answer) in [
        (ordinary, Rival::Completion, Ok(By::Owner)),
        (resumable, Rival::Completion, Ok(By::Owner)),
        (ordinary, Rival::Resolution, Ok(By::Operator(2))),
        (ordinary, Rival::Renewal, Err(ErrorCode::RequestInProgress)),
        (ordinary, Rival::Takeover, Err(ErrorCode::RequestInProgress)),
        (ordinary, Rival::Release, Ok(By::Redelivery(1))),
        (ordinary, Rival::LaterAttempt, Ok(By::Redelivery(3))),
        (ordinary, Rival::LaterClaim, Ok(By::Redelivery(2))),
        (resumable, Rival::Step, Ok(By::Redelivery(2))),
    ] {
        let key = key.another();
        let (owner, seen) = (key.abandon().await, key.entry().await);
        // It changes while the first resolution is on its way, and so before the second.
        assert!(
            !key.overtaken_by(rival, owner).resolve(&seen, 1).await,
            "{rival:?}"
        );
        assert!(!key.resolve(&seen, 1).await, "{rival:?}");
        assert_eq!(key.redeliver().await, answer, "{rival:?}");
    }

    let mut key = key.another();
    key.abandon().await;
    let mut seen = key.entry().await;
    key.forget(Forget::Always).await;
    key.payload = "another request, as if it had been claimed at the same time";
    key.abandon().await;
    seen.claimed_at = key.entry().await.claimed_at;
    assert!(!key.resolve(&seen, 1).await);
}

pub(crate) async fn only_one_of_many_racing_resolutions_is_stored(key: Key) {
    key.abandon().await;
    let seen = key.entry().await;
    let won = join_all((0..8).map(|operator| key.resolve(&seen, operator))).await;
    let winners: Vec<_> = (0..8).filter(|&it| won[usize::from(it)]).collect();
    let [winner] = winners.try_into().unwrap();
    assert_eq!(key.redeliver().await, Ok(By::Operator(winner)));
}
