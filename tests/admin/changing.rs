//! Holding, resuming, giving up, and saying what a step did.

use std::{sync::Mutex, time::Duration};

use tower::BoxError;
use tower_idempotency::{
    ErrorCode, StepError, StepProgress, StoredStep,
    job::Job,
    store::{
        ChangeError, Forget, KeyState,
        StepName::{self, Added, Forward, Undo},
        StoreAdmin, Waiting,
    },
};

use crate::key::{By, Key, SLACK, steps};

macro_rules! assert_refused {
    ($change:expr, $error:ident) => {
        let made = $change.await;
        assert!(matches!(made, Err(ChangeError::$error)), "{made:?}");
    };
}

impl Key {
    async fn hold(&self) -> Result<(), ChangeError> {
        self.store.hold(&self.entry().await, "").await
    }

    async fn resume(&self) -> Result<(), ChangeError> {
        self.store.resume(&self.entry().await, "").await
    }

    async fn give_up(&self) -> Result<(), ChangeError> {
        self.store.give_up(&self.entry().await, "").await
    }

    async fn set(&self, step: StepName<'_>, json: &str) -> Result<(), ChangeError> {
        self.store
            .set_step(&self.entry().await, step, json, "")
            .await
    }

    async fn clear(&self, step: StepName<'_>) -> Result<(), ChangeError> {
        self.store.clear_step(&self.entry().await, step, "").await
    }

    /// Charges and mails, or refunds if it is overdue. It gives the steps that ran, and its result.
    async fn checkout(&self, failing: &str) -> (String, Option<u32>) {
        let ran = Mutex::new(Vec::new());
        let work = |name: &'static str| {
            ran.lock().unwrap().push(name);
            std::future::ready(
                (name != failing)
                    .then_some(1)
                    .ok_or(BoxError::from("no answer")),
            )
        };
        let job = async |job: Job| {
            let steps = job.steps();
            let forward = async {
                let charge: u32 = steps.run("charge", |_| work("charge")).await?;
                Ok::<_, BoxError>(charge + steps.once("mail", |_| work("mail")).await?.known()?)
            };
            match forward.await {
                Err(error) if error.downcast_ref().is_some_and(StepError::is_overdue) => {
                    steps.undo().run("refund", |_| work("refund")).await
                }
                other => other,
            }
        };
        let result = self.jobs().run(&self.name, self.payload, job).await;
        (
            ran.lock().unwrap().join(" "),
            result.ok().map(|it| it.into_value()),
        )
    }

    async fn progress(&self) -> Vec<StepProgress> {
        let steps = StoredStep::from_entry(&self.entry().await).unwrap();
        steps.iter().map(|step| step.progress).collect()
    }
}

pub(crate) async fn holding_takes_the_key_from_a_running_owner_until_it_is_resumed(key: Key) {
    for key in [key.another(), key.resumable()] {
        let jobs = key.jobs();
        let owner = key.start_on(jobs.clone()).await;
        assert!(!key.is_resumable || owner.step("a").await);
        let before = key.entry().await;

        key.hold().await.unwrap();

        assert!(!owner.step("b").await);
        assert_eq!(key.redeliver().await, Err(ErrorCode::OutcomeUnknown));
        if key.is_resumable {
            // So it is in the process whose job hangs, which has learnt of the hold from its step.
            let again = jobs.run(&key.name, key.payload, async |_| Ok::<_, ()>(By::Owner));
            assert_eq!(
                again.await.unwrap_err().code(),
                Some(ErrorCode::OutcomeUnknown)
            );
        }
        owner.complete().await;
        assert_eq!(key.entry().await.record.waiting(), Some(Waiting::Held));

        key.resume().await.unwrap();

        let after = key.entry().await;
        assert_eq!(steps(&after), steps(&before));
        assert_eq!(after.claimed_at, before.claimed_at);
        assert!(after.expires_at < before.expires_at + SLACK);
        assert_eq!(after.record.host().is_some(), key.is_resumable);
        assert_eq!(key.redeliver().await, Ok(By::Redelivery(2)));
    }
}

pub(crate) async fn no_late_write_of_an_owner_follows_a_hold(key: Key) {
    let key = key.resumable();
    let owner = key.abandon().await;
    key.hold().await.unwrap();
    key.resume().await.unwrap();

    assert!(!owner.step("c").await);
    owner.fail().await;

    assert_eq!(steps(&key.entry().await).unwrap(), "a b");
}

pub(crate) async fn a_change_spares_a_record_that_is_not_as_it_was_seen(key: Key) {
    let (key, store) = (key.clone().resumable(), key.store);
    let owner = key.abandon().await;
    let seen = key.entry().await;
    assert!(owner.step("c").await);
    assert_refused!(store.hold(&seen, ""), Changed);
    assert_refused!(store.resume(&seen, ""), Changed);
    assert_refused!(store.give_up(&seen, ""), Changed);

    key.hold().await.unwrap();
    let seen = key.entry().await;
    // Another operator's change leaves the state and the number of entries as they were.
    key.set(Forward("c"), "1").await.unwrap();
    assert_refused!(store.set_step(&seen, Forward("c"), "2", ""), Changed);
    assert_refused!(store.clear_step(&seen, Forward("c"), ""), Changed);
    assert_refused!(store.resume(&seen, ""), Changed);
    assert!(!key.resolve(&seen, 1).await);
    assert!(!key.forget(Forget::IfUnchanged(seen.seen())).await);
}

pub(crate) async fn each_change_is_only_for_records_that_it_suits(key: Key) {
    for (key, state) in key.in_each_state().await {
        match state {
            KeyState::Completed => {
                assert_refused!(key.hold(), Completed);
                assert_refused!(key.resume(), Completed);
            }
            KeyState::Running => {
                assert_refused!(key.resume(), Running);
                assert_refused!(key.give_up(), Running);
            }
            _ if key.is_resumable => {
                assert_refused!(key.clear(Forward("b")), NotHeld);
            }
            _ => {
                assert_refused!(key.resume(), NotResumable);
                assert_refused!(key.give_up(), NotResumable);
            }
        }
        assert!(key.entry().await.record.interventions().is_empty());
    }
}

pub(crate) async fn a_step_gets_the_operators_result_or_runs_again(key: Key) {
    for (attempts, progress) in [(1, StepProgress::UnderWay), (2, StepProgress::Unknown)] {
        for was_sent in [true, false] {
            let key = key.another().resumable();
            for _ in 0..attempts {
                assert_eq!(key.checkout("mail").await.1, None);
            }
            assert_eq!(key.progress().await, [StepProgress::Done, progress]);
            key.hold().await.unwrap();
            assert_refused!(key.set(Forward("charge"), "2"), HasLaterEntries);
            assert_refused!(key.clear(Forward("charge")), HasLaterEntries);
            assert_refused!(key.clear(Forward("male")), NoSuchStep);
            assert_refused!(key.set(Forward("mail"), "{"), InvalidResult);
            assert_refused!(key.set(Forward(""), "1"), InvalidName);

            // A mistake can be put right.
            key.set(Forward("mail"), "5").await.unwrap();
            key.set(Forward("mail"), "6").await.unwrap();
            if was_sent {
                key.resume().await.unwrap();
                assert_eq!(key.checkout("").await, (String::new(), Some(7)));
            } else {
                key.clear(Forward("mail")).await.unwrap();
                assert_eq!(key.checkout("").await, (String::new(), None));
                key.resume().await.unwrap();
                assert_eq!(key.checkout("").await, ("mail".into(), Some(2)));
            }
        }
    }
}

pub(crate) async fn giving_up_undoes_and_then_only_undo_and_added_steps_change(key: Key) {
    let key = key.resumable();
    key.checkout("charge").await;

    key.give_up().await.unwrap();
    key.hold().await.unwrap();
    key.resume().await.unwrap();

    assert_eq!(key.checkout("refund").await, ("refund".into(), None));
    key.hold().await.unwrap();
    assert_refused!(key.set(Forward("charge"), "1"), UndoHasBegun);
    assert_refused!(key.set(Added("charge"), "1"), UndoHasBegun);
    assert_refused!(key.clear(Forward("charge")), UndoHasBegun);
    assert_refused!(key.set(Forward("check"), "1"), UndoHasBegun);
    key.set(Added("check"), "1").await.unwrap();
    key.clear(Forward("check")).await.unwrap();
    key.set(Undo("refund"), "9").await.unwrap();
    key.resume().await.unwrap();
    assert_eq!(key.checkout("").await, (String::new(), Some(9)));
}

pub(crate) async fn reasons_outlast_completion_and_go_at_erasure(key: Key) {
    let (key, store) = (key.clone().resumable(), key.store);
    key.abandon().await;
    for _ in 0..20 {
        store
            .hold(&key.entry().await, &"é".repeat(300))
            .await
            .unwrap();
    }
    assert_eq!(
        key.list(&key.in_namespace().with_waiting([Waiting::Held]))
            .await
            .len(),
        1
    );
    assert!(
        key.resolve(&key.entry().await.with_reason("s3cret"), 1)
            .await
    );

    let entry = key.entry().await;
    let [first, .., last] = entry.record.interventions() else {
        panic!("they should be kept");
    };
    assert_eq!(entry.record.interventions().len(), 20);
    assert_eq!((first.command(), first.reason().len()), ("hold", 500));
    assert_eq!((last.command(), last.reason()), ("resolve", "s3cret"));
    assert!(last.at().duration_since(entry.claimed_at).unwrap() < Duration::from_mins(10));

    assert!(key.erase().await);
    let (row, _) = store.read(&key.id()).await.unwrap().unwrap();
    assert!(!String::from_utf8_lossy(&row.head).contains("s3cret"));
    assert_eq!(key.entry().await.record.host(), None);
}

pub(crate) async fn waiting_records_are_listed_by_their_kind(key: Key) {
    let [crashed, failed, held, running] = [(); 4].map(|()| key.another().resumable());
    let [plain, held_plain] = [(); 2].map(|()| key.another());
    // These two stay as their owners left them, since `set_lease` takes a row out of its queue.
    failed.checkout("mail").await;
    let _owner = running.start().await;
    for key in [&crashed, &held, &plain, &held_plain] {
        key.abandon().await;
    }
    held.hold().await.unwrap();
    held_plain.hold().await.unwrap();
    crashed.resume().await.unwrap();

    let listed = async |filter| key.listed_keys(&filter).await;
    let waiting = |kind| key.in_namespace().with_waiting([kind]);
    assert_eq!(
        listed(waiting(Waiting::Suspended)).await,
        [crashed.scoped(), failed.scoped()].into()
    );
    assert_eq!(
        listed(waiting(Waiting::Held)).await,
        [held.scoped(), held_plain.scoped()].into()
    );
    assert_eq!(
        listed(key.in_namespace().with_state(KeyState::Abandoned))
            .await
            .len(),
        5
    );
}
