use tower_idempotency::{
    ErrorCode,
    store::{Caller, Filter, KeyState, StoreAdmin},
};

use crate::{key::*, listing::assert_near, overtaken::Rival};

impl Key {
    async fn assert_is_erased(&self) {
        assert_eq!(self.redeliver().await, Err(ErrorCode::ResponseErased));
        let entry = self.entry().await;
        assert!(entry.record.is_erased() && entry.steps.is_none());
        assert_eq!(entry.record.state(), KeyState::Completed);
        let (row, entries) = self.store.read(&self.id()).await.unwrap().unwrap();
        assert!(entries.is_empty() && !String::from_utf8_lossy(&row.head).contains("Owner"));
    }
}

pub(crate) async fn erasing_leaves_only_a_used_key_and_its_expiry(key: Key) {
    let keys = key.in_each_state().await;
    // So that a new expiry would show.
    tokio::time::sleep(2 * SLACK).await;
    for (key, _) in keys {
        let before = key.entry().await;
        for _ in 0..2 {
            assert!(key.erase().await);
            key.assert_is_erased().await;
        }
        let after = key.entry().await;
        assert_near(after.expires_at, before.expires_at, SLACK);
        assert_ne!(after.record.fingerprint(), before.record.fingerprint());
        assert_eq!(after.record.attempt(), 1);
    }
}

pub(crate) async fn erasing_takes_the_key_from_its_owner(key: Key) {
    for rival in [Rival::Completion, Rival::Release] {
        for key in [key.another(), key.another().resumable()] {
            let owner = key.start().await;
            assert!(key.erase().await);
            rival.act(key.clone(), owner).await;
            key.assert_is_erased().await;
        }
    }
    let key = key.resumable();
    let owner = key.start_on(key.jobs().lock_timeout(SLACK)).await;
    assert!(key.erase().await);
    assert!(!owner.step("late").await);
    // Time for a renewal.
    tokio::time::sleep(SLACK).await;
    key.assert_is_erased().await;
}

pub(crate) async fn erasing_never_makes_a_record(key: Key) {
    assert!(!key.erase().await);
    let operator = key.overtaken_by(Rival::Release, key.abandon().await);
    assert!(!operator.erase().await);
    assert!(!key.erase().await);
    assert!(key.is_new().await);
}

pub(crate) async fn nothing_that_comes_meanwhile_survives_erasing(key: Key) {
    for rival in [
        Rival::Completion,
        Rival::Step,
        Rival::Takeover,
        Rival::Resolution,
    ] {
        let key = key.another().resumable();
        assert!(key.overtaken_by(rival, key.abandon().await).erase().await);
        key.assert_is_erased().await;
    }
}

pub(crate) async fn erasing_all_counts_what_matches_and_spares_the_rest(key: Key) {
    let (leaver, stayer) = (unique(), unique());
    for (user, name) in [(&leaver, "a"), (&leaver, "b"), (&stayer, "a")] {
        key.complete_as(&key.namespace, Caller::User(user), name)
            .await;
    }
    let filter = Filter::new().with_caller(Caller::User(&leaver));
    assert_eq!(key.store.erase_all(&filter).await.unwrap(), 2);
    assert_eq!(key.store.erase_all(&filter).await.unwrap(), 0);
    let entries = key.list(&key.in_namespace()).await;
    assert_eq!(entries.len(), 3);
    for entry in entries {
        assert_eq!(
            entry.record.is_erased(),
            entry.key.caller().value() == leaver
        );
    }
}
