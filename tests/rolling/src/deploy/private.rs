//! Records that the new version has encrypted or erased, and an old version that is eager to run.

use tower_idempotency::store::Filter;

use super::{
    instance::Answer,
    on_each_store,
    versions::{
        ORDER, Options,
        Version::{New, Old},
        new,
    },
};

on_each_store!(
    the_old_code_refuses_an_encrypted_key,
    the_old_code_refuses_an_erased_key,
);

async fn assert_the_old_code_refuses(url: &str, keys: [&str; 2]) {
    let old = Old.start(url, Options::Eager).await;
    for key in keys {
        let answer = old.post(ORDER, key).await;
        assert_eq!(answer, Answer::refused("store_unavailable"), "{key}");
    }
    assert_eq!(old.started().len(), 0);
    old.stop().await;
}

async fn the_old_code_refuses_an_encrypted_key(url: &str) {
    let new = New.start(url, Options::Encrypting).await;
    assert_eq!(new.post(ORDER, "done").await, Answer::ran("new"));
    let running = new.pause_in(ORDER, "running").await;

    assert_the_old_code_refuses(url, ["done", "running"]).await;

    assert_eq!(running.finish().await, Answer::ran("new"));
    for key in ["done", "running"] {
        assert_eq!(new.post(ORDER, key).await, Answer::replayed("new"));
    }
}

async fn the_old_code_refuses_an_erased_key(url: &str) {
    let old = Old.start(url, Options::Default).await;
    assert_eq!(old.post(ORDER, "done").await, Answer::ran("old"));
    let running = old.pause_in(ORDER, "running").await;
    let (_, admin) = new::open(url).await;
    assert_eq!(admin.erase_all(&Filter::new()).await.unwrap(), 2);
    running.finish().await;
    old.stop().await;

    assert_the_old_code_refuses(url, ["done", "running"]).await;

    let new = New.start(url, Options::Eager).await;
    for key in ["done", "running"] {
        let answer = new.post(ORDER, key).await;
        assert_eq!(answer, Answer::refused("response_erased"), "{key}");
    }
}
