use tower_idempotency::{
    ErrorCode, job,
    store::{Forget, KeyState, StoreAdmin, StoreErrorKind},
};

use crate::{key::*, overtaken::Rival};

pub(crate) async fn a_forgotten_key_is_new_and_has_no_steps(bystander: Key) {
    bystander.fill(KeyState::Completed).await;
    for when in [Forget::IfUnchanged, |_| Forget::Always] {
        for (key, _) in bystander.in_each_state().await {
            let when = when(key.entry().await.seen());
            assert!(key.forget(when).await);
            assert!(!key.forget(when).await);
            let key = key.resumable();
            assert!(key.is_new().await);
            assert_eq!(steps(&key.entry().await).as_deref(), Some(""));
        }
    }
    assert_eq!(bystander.redeliver().await, Ok(By::Owner));
}

pub(crate) async fn forgetting_by_state_spares_half_done_work(key: Key) {
    for (key, state) in key.in_each_state().await {
        let is_half_done = key.is_resumable && state != KeyState::Completed;
        assert_eq!(key.forget(Forget::If(state)).await, !is_half_done);
    }
}

pub(crate) async fn forgetting_spares_a_record_that_gained_a_step_since_it_was_read(key: Key) {
    let key = key.resumable();
    let owner = key.abandon().await;
    let seen = key.entry().await.seen();
    assert!(owner.step("c").await);
    assert_eq!(key.entry().await.record.state(), KeyState::Abandoned);
    for when in [Forget::IfUnchanged(seen), Forget::If(KeyState::Abandoned)] {
        assert!(!key.forget(when).await);
    }
    assert_eq!(key.entry().await.steps.unwrap().len(), 6);
}

pub(crate) async fn forgetting_spares_a_record_in_another_state(key: Key) {
    for (key, state) in key.in_each_state().await {
        let before = key.entry().await;
        for other in STATES.into_iter().filter(|other| *other != state) {
            assert!(!key.forget(Forget::If(other)).await);
        }
        assert_eq!(key.entry().await.record, before.record);
    }
}

pub(crate) async fn forgetting_an_abandoned_key_spares_what_comes_meanwhile(key: Key) {
    for (rival, answer) in [
        (Rival::Completion, Ok(By::Owner)),
        (Rival::Resolution, Ok(By::Operator(2))),
        (Rival::Renewal, Err(ErrorCode::RequestInProgress)),
        (Rival::Takeover, Err(ErrorCode::RequestInProgress)),
        (Rival::LaterClaim, Ok(By::Redelivery(2))),
    ] {
        let key = key.another();
        let operator = key.overtaken_by(rival, key.abandon().await);
        assert!(
            !operator.forget(Forget::If(KeyState::Abandoned)).await,
            "{rival:?}"
        );
        assert_eq!(key.redeliver().await, answer, "{rival:?}");
    }
}

pub(crate) async fn an_unreadable_record_is_left_alone_until_it_is_forgotten(key: Key) {
    let damages: [fn(&[u8]) -> _; 3] = [
        |_| Vec::new(),
        |head| head[..head.len() / 2].to_vec(),
        |head| [&[200], &head[1..]].concat(),
    ];
    for damage in damages {
        let key = key.another().resumable();
        let (store, id) = (&key.store, &key.id());
        let (owner, seen) = (key.abandon().await, key.entry().await);
        key.rewrite(|write| write.head = damage(&write.head).into())
            .await;
        let version = async || store.read(id).await.unwrap().unwrap().0.version;
        let damaged = version().await;

        for error in [
            store.get(id).await.map(drop),
            store.erase(id).await.map(drop),
            store
                .forget(id, Forget::If(KeyState::Abandoned))
                .await
                .map(drop),
            job::resolve(store, &seen, &()).await.map(drop),
        ] {
            assert_eq!(error.unwrap_err().kind(), StoreErrorKind::Unreadable);
        }
        let mut unreadable = Vec::new();
        key.walk(&key.in_namespace(), async |page| {
            unreadable.extend(page.unreadable)
        })
        .await;
        assert!(unreadable.contains(id));
        assert_eq!(key.redeliver().await, Err(ErrorCode::StoreUnavailable));
        assert!(!owner.step("c").await);
        owner.complete().await;
        assert_eq!(version().await, damaged);

        assert!(key.forget(Forget::Always).await);
        assert!(key.is_new().await);
    }
}
