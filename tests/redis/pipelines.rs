//! Commands that share a pipeline, and runtimes that share its task.

use std::time::Duration;

use futures_util::future::{join_all, poll_immediate};
use test_servers::Redis;
use tokio::{
    runtime::{Builder, Runtime},
    time::timeout,
};
use tower_idempotency::{Store, store::Written};

use crate::support::*;

#[tokio::test]
async fn concurrent_commands_each_get_their_own_reply_or_error() {
    let redis = Redis::start();
    let store = connect(&redis.url()).await;
    // A claim's bare `SET` fails for a list, and goes on to a script.
    let keys = Vec::from_iter(keys("key").take(100));
    for key in keys.iter().step_by(3) {
        redis.cli(&["RPUSH", &name(key), "foreign"]);
    }
    let starts = keys.iter().map(|key| start(&store, key));
    for (index, written) in join_all(starts).await.into_iter().enumerate() {
        assert_eq!(written.unwrap() == Written::Yes, index % 3 != 0, "{index}");
    }
}

fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

#[test]
fn a_runtime_that_idles_after_a_call_holds_up_no_other() {
    let (redis, home, idle) = (Redis::start(), runtime(), runtime());
    let (store, key) = (home.block_on(connect(&redis.url())), place("key"));
    home.block_on(run_first(&store, "key"));
    let mut left = store.read(&key);
    assert!(idle.block_on(poll_immediate(&mut left)).is_none());
    let read = home.block_on(async { timeout(Duration::from_secs(60), store.read(&key)).await });
    assert!(read.unwrap().unwrap().is_some());
}

#[test]
fn a_store_outlives_the_runtime_that_connected_it() {
    let redis = Redis::start();
    let store = runtime().block_on(async {
        let store = connect(&redis.url()).await;
        run_first(&store, "key").await;
        store
    });
    runtime().block_on(assert_replays(&store, "key"));
}
