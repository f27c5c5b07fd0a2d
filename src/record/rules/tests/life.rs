//! A record from its claim to its expiry.

use super::*;
use crate::{
    record::{
        Forget, Route,
        contents::{READER, State},
    },
    store::{Holder, StoreErrorKind},
};

#[tokio::test(start_paused = true)]
async fn a_claim_a_renewal_a_step_a_completion_and_a_replay_are_one_call_each() {
    let link = Link::default();
    let owner = link.started(Kind::Resumable).await;
    let actions = [
        Action::Renew,
        Action::RecordSteps(vec![step("charge")]),
        Action::Complete(RESPONSE),
    ];
    for action in actions {
        assert!(link.applies(&owner, action).await);
    }
    assert_eq!(link.acquire(&claim(Kind::Resumable)).await, None);
    assert_eq!(link.state.lock().calls, 5);
}

#[tokio::test(start_paused = true)]
async fn a_record_is_abandoned_after_its_lease_and_gone_after_keep_unfinished() {
    let (link, moment) = (Link::default(), Duration::from_millis(1));
    let owner = link.abandoned(Kind::Plain).await;
    assert_eq!(link.state().await, Some((KeyState::Abandoned, 1)));
    assert!(link.applies(&owner, Action::Renew).await);
    pass(LEASE - moment).await;
    assert_eq!(link.state().await, Some((KeyState::Running, 1)));
    pass(KEEP).await;
    assert_eq!(link.state().await, Some((KeyState::Abandoned, 1)));
    pass(moment).await;
    assert_eq!(link.acquire(&claim(Kind::Plain)).await, Some((1, vec![])));
}

#[tokio::test(start_paused = true)]
async fn a_response_lasts_a_ttl_from_its_completion_however_often_it_replays() {
    let link = Link::default();
    let owner = link.abandoned(Kind::Plain).await;
    assert!(link.applies(&owner, Action::Complete(RESPONSE)).await);
    pass(TTL - Duration::from_millis(1)).await;
    assert_eq!(link.acquire(&claim(Kind::Plain)).await, None);
    pass(Duration::from_millis(1)).await;
    assert_eq!(link.state().await, None);
}

#[tokio::test(start_paused = true)]
async fn only_the_same_request_of_the_same_kind_takes_over_and_only_a_lapsed_lease() {
    for (kind, other_kind) in [
        (Kind::Plain, Kind::Resumable),
        (Kind::Resumable, Kind::Plain),
    ] {
        let link = Link::default();
        link.started(kind).await;
        assert_eq!(link.acquire(&claim(kind)).await, None);
        pass(LEASE).await;
        let others = [
            claim_of(2, kind, OnAbandoned::Rerun),
            claim_of(1, kind, OnAbandoned::Refuse),
            claim(other_kind),
        ];
        for other in others {
            assert_eq!(link.acquire(&other).await, None);
        }
        assert_eq!(link.acquire(&claim(kind)).await, Some((2, vec![])));
    }
}

#[tokio::test(start_paused = true)]
async fn an_owner_that_was_taken_over_changes_nothing() {
    let link = Link::default();
    let frozen = link.abandoned(Kind::Resumable).await;
    link.started(Kind::Resumable).await;
    let contents = async || {
        link.row()
            .await
            .map(|(row, entries)| (row.head, row.times, entries))
    };
    let before = contents().await;
    let actions = [
        Action::Renew,
        Action::RecordSteps(vec![step("charge")]),
        Action::Complete(RESPONSE),
        Action::Fold(RESPONSE),
        Action::Release,
        Action::Suspend(vec![]),
    ];
    for action in actions {
        assert!(!link.applies(&frozen, action).await);
        assert_eq!(contents().await, before);
    }
}

#[tokio::test(start_paused = true)]
async fn a_suspended_record_resumes_at_once_and_tells_its_age() {
    let link = Link::default();
    let first = link.started(Kind::Resumable).await;
    assert!((link.applies(&first, Action::RecordSteps(vec![step("charge")]))).await);
    pass(TTL / 2).await;
    assert!(link.applies(&first, Action::Suspend(vec![])).await);
    assert!(!(link.applies(&first, Action::RecordSteps(vec![step("mail")]))).await);

    let second = claim(Kind::Resumable);
    assert_eq!(link.acquire(&second).await, Some((2, vec![step("charge")])));
    assert!(link.applies(&second, Action::Suspend(vec![])).await);
    pass(KEEP - LEASE).await;
    let third = link.try_to(&claim(Kind::Resumable), Action::Claim).await;
    let Ok(Outcome::Acquired(3, inherited)) = third else {
        panic!("the record has stayed");
    };
    assert_eq!(inherited.age, TTL / 2 + KEEP - LEASE);
}

#[tokio::test(start_paused = true)]
async fn a_suspension_adds_the_steps_that_have_not_landed_and_no_others() {
    let link = Link::default();
    let owner = link.started(Kind::Resumable).await;
    let steps = |count| Vec::from_iter(["a", "b", "c"].into_iter().take(count).map(step));
    for action in [Action::RecordSteps(steps(2)), Action::Suspend(steps(3))] {
        link.inject(Fault::LoseReply);
        assert!(link.try_to(&owner, action).await.is_err());
    }
    assert!(link.applies(&owner, Action::Suspend(steps(3))).await);
    assert_eq!(link.entry().await.unwrap().steps.unwrap(), steps(3));

    // The next attempt may use the same names.
    let next = link.started(Kind::Resumable).await;
    assert!(link.applies(&next, Action::RecordSteps(steps(3))).await);
    assert_eq!(link.entry().await.unwrap().steps.unwrap().len(), 6);
}

#[tokio::test(start_paused = true)]
async fn a_step_whose_reply_was_lost_is_recorded_once() {
    let link = Link::default();
    let owner = link.started(Kind::Resumable).await;
    let charge = || Action::RecordSteps(vec![step("charge")]);
    link.inject(Fault::LoseReply);
    assert!(link.try_to(&owner, charge()).await.is_err());
    link.commit(step("order")).await;
    assert!(link.applies(&owner, charge()).await);
    let steps = link.entry().await.unwrap().steps.unwrap();
    assert_eq!(steps, [step("charge"), step("order")]);
}

#[tokio::test(start_paused = true)]
async fn a_record_that_has_lost_a_step_is_not_resumed() {
    let link = Link::default();
    let owner = link.started(Kind::Resumable).await;
    assert!((link.applies(&owner, Action::RecordSteps(vec![step(">mail")]))).await);
    link.tamper(|write| write.clears = true).await;
    pass(LEASE).await;
    let retry = link.try_to(&claim(Kind::Resumable), Action::Claim).await;
    assert_eq!(retry.err().unwrap().kind(), StoreErrorKind::Unreadable);
}

#[tokio::test(start_paused = true)]
async fn nothing_takes_over_or_completes_a_held_record() {
    let link = Link::default();
    let owner = link.abandoned(Kind::Resumable).await;
    link.edit(|record| record.state = State::Held).await;
    link.tamper(|write| write.version = Version::random()).await;
    assert_eq!(link.acquire(&claim(Kind::Resumable)).await, None);
    assert!(!link.applies(&owner, Action::Complete(RESPONSE)).await);
    assert!(!link.applies(&owner, Action::Suspend(vec![])).await);
    assert_eq!(link.state().await, Some((KeyState::Abandoned, 1)));
}

#[tokio::test(start_paused = true)]
async fn a_record_that_needs_a_later_reader_is_read_but_not_rewritten() {
    let (link, key) = (Link::default(), &key().storage_key());
    link.abandoned(Kind::Plain).await;
    link.edit(|record| record.least_reader = READER + 1).await;
    assert_eq!(link.state().await, Some((KeyState::Abandoned, 1)));
    let retry = link.try_to(&claim(Kind::Plain), Action::Claim).await;
    assert_eq!(retry.err().unwrap().kind(), StoreErrorKind::Unreadable);
    assert!(link.erase(key).await.is_err());
    assert!(link.forget(key, Forget::Always).await.unwrap());
}

fn completed() -> Record {
    Record {
        route: Some(Route::new("POST", Some("/orders/{id}"), "/orders/7", None)),
        state: State::Done(RESPONSE),
        ..Record::new(key().to_bytes(), Fingerprint::new(1, [7; 32]), Holder(9))
    }
}

#[test]
fn the_bytes_of_a_head_never_change() {
    let head = layout::encode(&completed());
    let golden = concat!(
        "03f1a2b6d867080110041a1a343a73686f70343a75736572333a616e6e373a6f726465722d372211504f5354",
        "202f6f72646572732f7b69647d288fd801322101070707070707070707070707070707070707070707070707",
        "070707070707070740014909000000000000005008726573706f6e7365",
    );
    assert_eq!(hex::encode(&head), golden);
    assert_eq!(layout::decode(head), Ok(completed()));
}

#[test]
fn a_head_that_is_cut_short_or_has_a_changed_field_is_unreadable() {
    let head = layout::encode(&completed());
    for length in 0..head.len() {
        assert!(layout::decode(head.slice(..length)).is_err());
    }
    for bit in 0..8 * (head.len() - RESPONSE.len()) {
        let mut damaged = head.to_vec();
        damaged[bit / 8] ^= 1 << (bit % 8);
        assert!(layout::decode(damaged.into()).is_err());
    }
}
