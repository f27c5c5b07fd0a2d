//! A route that is resumable in the new version, and as eager to run as can be in the old.

use super::{
    instance::{Answer, Ending},
    on_each_store, resolve,
    versions::{
        CHECKOUT, ORDER, Options,
        Version::{New, Old},
    },
};

const KEY: &str = "cart";
const WHOLE_CHECKOUT: [&str; 3] = ["handler", "charge", "receipt"];

on_each_store!(
    the_old_code_leaves_a_running_key_to_finish,
    the_old_code_leaves_a_suspended_key_to_resume,
    the_old_code_leaves_a_crashed_key_to_resume,
    the_old_code_leaves_a_completed_key_to_replay,
    the_old_code_leaves_a_resolved_key_to_replay,
    the_new_code_does_not_resume_what_the_old_code_abandoned,
);

/// Retries on an old instance, which then sends every write that it owes for its refusals.
async fn assert_the_old_code_refuses(url: &str) {
    let old = Old.start(url, Options::Eager).await;
    for path in [CHECKOUT, ORDER, CHECKOUT] {
        assert_eq!(
            old.post(path, KEY).await,
            Answer::refused("store_unavailable")
        );
    }
    assert_eq!(old.started().len(), 0);
    // The store is not down, and the instance does run other keys.
    assert_eq!(old.post(CHECKOUT, "other").await, Answer::ran("old"));
    old.stop().await;
    assert_eq!(Old.list(url).await, (vec!["other Completed".into()], 1));
}

async fn assert_the_new_code_resumes(url: &str) {
    let new = New.start(url, Options::Default).await;
    assert_eq!(new.post(CHECKOUT, KEY).await, Answer::ran("new"));
    assert_eq!(new.post(CHECKOUT, KEY).await, Answer::replayed("new"));
    assert_eq!(new.started(), ["handler"]);
}

async fn the_old_code_leaves_a_running_key_to_finish(url: &str) {
    let new = New.start(url, Options::Default).await;
    let running = new.pause_in(CHECKOUT, KEY).await;

    assert_the_old_code_refuses(url).await;

    assert_eq!(running.finish().await, Answer::ran("new"));
    assert_eq!(new.post(CHECKOUT, KEY).await, Answer::replayed("new"));
    assert_eq!(new.started(), WHOLE_CHECKOUT);
}

async fn the_old_code_leaves_a_suspended_key_to_resume(url: &str) {
    // The old version creates the tables, and the new one adds to them.
    Old.start(url, Options::Default).await.stop().await;
    let new = New.start(url, Options::Default).await;
    new.send(CHECKOUT, KEY, Ending::Status(502)).await.unwrap();
    assert_eq!(new.started(), WHOLE_CHECKOUT);

    assert_the_old_code_refuses(url).await;

    assert_the_new_code_resumes(url).await;
}

async fn the_old_code_leaves_a_crashed_key_to_resume(url: &str) {
    New.crash_in(url, CHECKOUT, KEY).await;

    assert_the_old_code_refuses(url).await;

    assert_the_new_code_resumes(url).await;
}

async fn the_old_code_leaves_a_completed_key_to_replay(url: &str) {
    let new = New.start(url, Options::Default).await;
    assert_eq!(new.post(CHECKOUT, KEY).await, Answer::ran("new"));

    assert_the_old_code_refuses(url).await;

    assert_eq!(new.post(CHECKOUT, KEY).await, Answer::replayed("new"));
    assert_eq!(new.started(), WHOLE_CHECKOUT);
}

async fn the_old_code_leaves_a_resolved_key_to_replay(url: &str) {
    let new = New.start(url, Options::Default).await;
    new.send(CHECKOUT, KEY, Ending::Status(502)).await.unwrap();
    resolve(url, KEY, "7");

    assert_the_old_code_refuses(url).await;

    assert_eq!(new.post(CHECKOUT, KEY).await, Answer::replayed("7"));
    assert_eq!(new.started(), WHOLE_CHECKOUT);
}

async fn the_new_code_does_not_resume_what_the_old_code_abandoned(url: &str) {
    Old.crash_in(url, CHECKOUT, KEY).await;

    let new = New.start(url, Options::Eager).await;

    assert_eq!(
        new.post(CHECKOUT, KEY).await,
        Answer::refused("outcome_unknown")
    );
    assert_eq!(new.started().len(), 0);
}
