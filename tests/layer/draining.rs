use tokio::time::sleep;
use tower_idempotency::{IdempotencyLayer, Scope, store::ScopedKey};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_drain_that_times_out_says_what_it_leaves_behind() {
    let store = FaultyStore::default();
    let layer = IdempotencyLayer::new(store.clone(), Scope::user(|_| Some("secret".into())));
    let (slow, quick) = (
        App::slow(layer.clone(), 60 * SECOND),
        App::charging(layer.clone()),
    );
    let running = slow.begin(keyed("slow").with("")).await;
    store.set(Operation::Complete, Fault::Fail);
    quick.send(keyed("done").with("")).await;
    store.cut_off();
    quick.send(keyed("refused").with("")).await;

    let left = layer.drain_within(SECOND).await.unwrap_err();

    let keys = |keys: &[ScopedKey]| Vec::from_iter(keys.iter().map(|it| it.key().to_owned()));
    assert_eq!(keys(&left.running), ["slow"]);
    assert_eq!(keys(&left.unstored), ["done"]);
    assert_eq!(keys(&left.unreleased), ["refused"]);
    assert_eq!(
        left.to_string(),
        r#"the drain timed out: 1 in flight; 1 running: ["slow"]; 1 with a response that is not stored: ["done"]; 1 not released: ["refused"]"#
    );
    assert!(!format!("{left:?}").contains("secret"));

    store.heal();
    layer.drain_within(std::time::Duration::MAX).await.unwrap();
    running.await.unwrap().assert_fresh("charge 1");
}

#[tokio::test(start_paused = true)]
async fn writes_that_failed_together_do_not_return_together() {
    let store = FaultyStore::default();
    let app = App::charging(store.layer());
    store.set(Operation::Complete, Fault::Fail);
    let requests = (0..50).map(|key| app.send(keyed(&key.to_string()).with("")));
    futures_util::future::join_all(requests).await;

    let completions = || store.count(Operation::Complete);
    let (mut before, mut most) = (completions(), 0);
    for _ in 0..300 {
        sleep(SECOND / 100).await;
        let calls = completions();
        (most, before) = (most.max(calls - before), calls);
    }
    assert!((1..10).contains(&most), "{most} writes in 10 ms");
}
