//! What a bare conditional write would get wrong.

use super::*;
use crate::{admin::resolve, record::Forget};

fn committed_response() -> StepEntry {
    StepEntry::new(Bytes::new(), RESPONSE)
}

// A transaction's commit adds an entry and changes no version.

#[tokio::test(start_paused = true)]
async fn a_takeover_does_not_rerun_a_request_that_commits_meanwhile() {
    let link = Link::default();
    link.abandoned(Kind::Transaction).await;
    link.inject(Fault::Commit(committed_response()));
    let retry = link.try_to(&claim(Kind::Transaction), Action::Claim).await;
    let Ok(Outcome::Refused(Some(record))) = retry else {
        panic!("it was taken over");
    };
    assert_eq!(record.response(), Some(&RESPONSE));
}

#[tokio::test(start_paused = true)]
async fn a_resumption_knows_a_step_that_commits_meanwhile() {
    let link = Link::default();
    link.abandoned(Kind::Resumable).await;
    link.inject(Fault::Commit(step("order")));
    let resumed = link.acquire(&claim(Kind::Resumable)).await;
    assert_eq!(resumed, Some((2, vec![step("order")])));
}

#[tokio::test(start_paused = true)]
async fn an_operator_spares_a_request_that_commits_meanwhile() {
    for resolves in [false, true] {
        let link = Link::default();
        link.abandoned(Kind::Transaction).await;
        let seen = link.entry().await.unwrap();
        link.inject(Fault::Commit(committed_response()));
        let changed = if resolves {
            resolve(&link, &seen, vec![1]).await
        } else {
            (link.forget(&key().storage_key(), Forget::If(KeyState::Abandoned))).await
        };
        assert!(!changed.unwrap());
        let record = link.entry().await.unwrap().record;
        assert_eq!(record.response(), Some(&RESPONSE));
    }
}

/// In SQL the statement that clears cannot see an entry that commits while it waits.
#[tokio::test(start_paused = true)]
async fn erasing_counts_a_response_that_commits_meanwhile() {
    let link = Link::default();
    link.started(Kind::Transaction).await;
    link.inject(Fault::CopyLate);
    assert!(link.erase(&key().storage_key()).await.unwrap());
    let (_, write) = link.state.lock().late.take().unwrap();
    assert_eq!((write.clears, write.entries_seen), (true, Some(0)));
}

#[tokio::test(start_paused = true)]
async fn an_owner_that_lost_the_reply_to_its_commit_finds_its_response() {
    let link = Link::default();
    let owner = link.started(Kind::Transaction).await;
    link.inject(Fault::Commit(committed_response()));
    let Ok(Outcome::Refused(Some(record))) = link.try_to(&owner, Action::Suspend(vec![])).await
    else {
        panic!("it was suspended");
    };
    assert_eq!(record.response(), Some(&RESPONSE));
    assert_eq!(link.row().await.unwrap().0.entries, 0);
    assert_eq!(link.state().await, Some((KeyState::Completed, 1)));
}

// Only attempt 1 with no steps releases to free.

#[tokio::test(start_paused = true)]
async fn releasing_a_first_attempt_frees_its_key_unless_it_has_a_step() {
    let link = Link::default();
    let first = link.started(Kind::Resumable).await;
    assert!(link.applies(&first, Action::Release).await);
    assert_eq!(link.state().await, None);

    let second = link.started(Kind::Resumable).await;
    link.inject(Fault::Commit(step("order")));
    assert!(link.applies(&second, Action::Release).await);
    let resumed = link.acquire(&claim(Kind::Resumable)).await;
    assert_eq!(resumed, Some((2, vec![step("order")])));
}

#[tokio::test(start_paused = true)]
async fn releasing_a_takeover_gives_the_key_back_with_its_lease_lapsed() {
    let link = Link::default();
    let frozen = link.abandoned(Kind::Plain).await;
    let successor = link.started(Kind::Plain).await;
    assert!(!link.applies(&frozen, Action::Renew).await);
    assert!(link.applies(&successor, Action::Release).await);
    assert_eq!(link.state().await, Some((KeyState::Abandoned, 1)));
    assert!(link.applies(&frozen, Action::Complete(RESPONSE)).await);
}

#[tokio::test(start_paused = true)]
async fn an_owner_does_not_get_its_key_back_after_a_step_that_it_missed() {
    let link = Link::default();
    let frozen = link.abandoned(Kind::Resumable).await;
    let successor = link.started(Kind::Resumable).await;
    let start = || Action::RecordSteps(vec![step(">mail")]);
    assert!(link.applies(&successor, start()).await);
    assert!(link.applies(&successor, Action::Release).await);
    assert!(!link.applies(&frozen, start()).await);
    assert_eq!(link.state().await, Some((KeyState::Abandoned, 2)));
}

#[tokio::test(start_paused = true)]
async fn an_owner_that_got_a_later_attempt_back_only_suspends_it() {
    let link = Link::default();
    link.abandoned(Kind::Plain).await;
    let second = link.abandoned(Kind::Plain).await;
    let third = link.started(Kind::Plain).await;
    assert!(link.applies(&third, Action::Release).await);
    assert!(link.applies(&second, Action::Release).await);
    assert_eq!(link.state().await, Some((KeyState::Abandoned, 2)));
}

// Only `Written::Yes` acknowledges.

#[tokio::test(start_paused = true)]
async fn an_attempt_that_finds_its_own_write_writes_again() {
    let (link, owner) = (Link::default(), claim(Kind::Resumable));
    let actions = [
        Action::Claim,
        Action::RecordSteps(vec![step("charge")]),
        Action::Complete(RESPONSE),
    ];
    for (done, action) in actions.into_iter().enumerate() {
        link.inject(Fault::Resend);
        let outcome = link.try_to(&owner, action).await.unwrap();
        assert!(!matches!(outcome, Outcome::Refused(_)));
        assert_eq!(link.state.lock().acknowledged, done + 1);
    }
    assert_eq!(link.entry().await.unwrap().steps.unwrap(), [step("charge")]);
    assert_eq!(link.state().await, Some((KeyState::Completed, 1)));
}

#[tokio::test(start_paused = true)]
async fn an_operator_that_finds_its_own_write_writes_again() {
    let (link, key) = (Link::default(), &key().storage_key());
    link.abandoned(Kind::Plain).await;
    let seen = link.entry().await.unwrap();
    link.inject(Fault::Resend);
    assert!(resolve(&link, &seen, vec![1]).await.unwrap());
    link.inject(Fault::Resend);
    assert!(link.erase(key).await.unwrap());
    link.inject(Fault::Resend);
    assert!(link.forget(key, Forget::Always).await.unwrap());
    assert_eq!(link.state.lock().acknowledged, 4);
}

#[tokio::test(start_paused = true)]
async fn a_release_whose_key_was_claimed_again_still_has_a_write_acknowledged() {
    let link = Link::default();
    let (owner, next) = (link.started(Kind::Plain).await, claim(Kind::Plain));
    for (claim, action) in [(&owner, Action::Release), (&next, Action::Claim)] {
        link.inject(Fault::LoseReply);
        assert!(link.try_to(claim, action).await.is_err());
    }
    let before = link.row().await.unwrap().0;
    assert!(!link.applies(&owner, Action::Release).await);
    assert_eq!(link.state.lock().acknowledged, 2);
    let after = link.row().await.unwrap().0;
    assert_eq!((after.head, after.times), (before.head, before.times));
}

#[tokio::test(start_paused = true)]
async fn a_repeated_completion_keeps_its_expiry() {
    let link = Link::default();
    let owner = link.started(Kind::Plain).await;
    link.inject(Fault::LoseReply);
    assert!((link.try_to(&owner, Action::Complete(RESPONSE)).await).is_err());
    let expires_at = link.entry().await.unwrap().expires_at;
    pass(LEASE).await;
    assert!(link.applies(&owner, Action::Complete(RESPONSE)).await);
    assert_eq!(link.entry().await.unwrap().expires_at, expires_at);
}

// An owner's write is retried while the record names that owner.

#[tokio::test(start_paused = true)]
async fn an_owners_own_renewal_defeats_neither_its_completion_nor_its_lapse() {
    let endings = [
        (Action::Complete(RESPONSE), KeyState::Completed),
        (Action::Suspend(vec![]), KeyState::Abandoned),
    ];
    for (ending, state) in endings {
        let link = Link::default();
        let owner = link.started(Kind::Plain).await;
        // The first lands unseen, and the second is still on its way.
        for fault in [Fault::LoseReply, Fault::Delay] {
            link.inject(fault);
            assert!(link.try_to(&owner, Action::Renew).await.is_err());
        }
        assert!(link.applies(&owner, ending).await);
        assert!(!link.deliver().await);
        assert!(!link.applies(&owner, Action::Renew).await);
        assert_eq!(link.state().await, Some((state, 1)));
    }
}

#[tokio::test(start_paused = true)]
async fn a_completion_overwrites_a_key_that_is_free_or_absent() {
    for is_forgotten in [false, true] {
        let link = Link::default();
        let owner = link.started(Kind::Plain).await;
        if is_forgotten {
            assert!((link.forget(&key().storage_key(), Forget::Always).await).unwrap());
        } else {
            pass(LEASE + KEEP).await;
        }
        assert!(!link.applies(&owner, Action::Renew).await);
        assert!(link.applies(&owner, Action::Complete(RESPONSE)).await);
        assert_eq!(link.state().await, Some((KeyState::Completed, 1)));
    }
}

#[tokio::test(start_paused = true)]
async fn folding_does_not_bring_back_a_response_that_was_forgotten() {
    let link = Link::default();
    let owner = link.started(Kind::Transaction).await;
    link.commit(committed_response()).await;
    let completed = Forget::If(KeyState::Completed);
    assert!(link.forget(&key().storage_key(), completed).await.unwrap());
    assert!(!link.applies(&owner, Action::Fold(RESPONSE)).await);
    assert_eq!(link.state().await, None);
}

#[tokio::test(start_paused = true)]
async fn folding_stores_no_response_whose_commit_was_lost() {
    let link = Link::default();
    let owner = link.started(Kind::Transaction).await;
    assert!(!link.applies(&owner, Action::Fold(RESPONSE)).await);
    assert_eq!(link.state().await, Some((KeyState::Running, 1)));
    pass(LEASE + KEEP).await;
    assert!(!link.applies(&owner, Action::Fold(RESPONSE)).await);
    assert_eq!(link.state().await, None);
}

#[tokio::test(start_paused = true)]
async fn folding_moves_a_committed_response_into_the_head() {
    for is_renewed_unseen in [false, true] {
        let link = Link::default();
        let owner = link.started(Kind::Transaction).await;
        link.commit(committed_response()).await;
        if is_renewed_unseen {
            link.tamper(|write| write.version = Version::random()).await;
        }
        assert!(link.applies(&owner, Action::Fold(RESPONSE)).await);
        assert_eq!(link.row().await.unwrap().0.entries, 0);
        assert_eq!(
            link.entry().await.unwrap().record.response(),
            Some(&RESPONSE)
        );
    }
}

// Releasing and forgetting write a free row, and never delete.

#[tokio::test(start_paused = true)]
async fn a_late_copy_of_a_refused_claim_does_not_take_a_key_that_was_freed() {
    for is_forgotten in [false, true] {
        let link = Link::default();
        let owner = link.started(Kind::Plain).await;
        link.inject(Fault::CopyLate);
        assert_eq!(link.acquire(&claim(Kind::Plain)).await, None);
        if is_forgotten {
            assert!((link.forget(&key().storage_key(), Forget::Always).await).unwrap());
        } else {
            assert!(link.applies(&owner, Action::Release).await);
        }
        pass(LEASE).await;
        assert!(!link.deliver().await);
        assert_eq!(link.state().await, None);
    }
}

#[tokio::test(start_paused = true)]
async fn a_release_cancels_a_claim_that_has_yet_to_land() {
    let (absent, free, abandoned) = (Link::default(), Link::default(), Link::default());
    let released = free.started(Kind::Plain).await;
    assert!(free.applies(&released, Action::Release).await);
    abandoned.abandoned(Kind::Plain).await;
    for link in [absent, free, abandoned] {
        let (before, unanswered) = (link.state().await, claim(Kind::Plain));
        link.inject(Fault::Delay);
        assert!(link.try_to(&unanswered, Action::Claim).await.is_err());
        assert!(link.applies(&unanswered, Action::Release).await);
        assert!(!link.deliver().await);
        assert_eq!(link.state().await, before);
    }
}

#[tokio::test(start_paused = true)]
async fn a_release_undoes_a_claim_that_landed_unseen_and_no_other() {
    let (link, unanswered) = (Link::default(), claim(Kind::Plain));
    link.inject(Fault::LoseReply);
    assert!(link.try_to(&unanswered, Action::Claim).await.is_err());
    assert!(link.applies(&unanswered, Action::Release).await);
    link.started(Kind::Plain).await;
    assert!(!link.applies(&unanswered, Action::Release).await);
    assert_eq!(link.state().await, Some((KeyState::Running, 1)));
}

// A free row holds nothing, is short-lived, and gives way.

#[tokio::test(start_paused = true)]
async fn a_free_row_holds_nothing_of_the_request_and_lasts_ten_minutes() {
    let link = Link::default();
    let owner = link.started(Kind::Plain).await;
    assert!(link.applies(&owner, Action::Release).await);
    pass(Duration::from_secs(599)).await;
    assert_eq!(link.row().await.unwrap().0.head, b"\x03free"[..]);
    pass(Duration::from_secs(1)).await;
    assert_eq!(link.row().await, None);
}

#[tokio::test(start_paused = true)]
async fn a_flood_of_releases_does_not_fill_the_store() {
    let store = MemoryStore::new().max_bytes(10_000);
    let terms = Terms {
        ttl: TTL,
        ..Terms::default()
    };
    for number in 0..1000 {
        let key = ScopedKey::new("", Caller::Global, &number.to_string());
        let claim = Claim::new(
            key,
            Fingerprints::of([1; 32]),
            None,
            Origin::Client,
            None,
            terms,
        );
        for action in [Action::Claim, Action::Release] {
            assert!(apply_as_owner(&store, &claim, &action).await.is_ok());
        }
    }
}
