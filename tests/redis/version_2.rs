//! Resumable records and routes' names as version 2 stored them. Every later version must pass these
//! tests, with `fixture-v2.txt` unchanged.

#[allow(dead_code, reason = "the fixture is written already")]
#[path = "../sql/resumable.rs"]
mod resumable;

use redis::Commands;
use resumable::Checkout;
use test_servers::Redis;
use tower_idempotency::RedisStore;

use crate::support::{connect, raw};

const FIXTURE: &str = include_str!("fixture-v2.txt");

async fn load_fixture(redis: &Redis) -> RedisStore {
    let mut raw = raw(&redis.url());
    for line in FIXTURE.lines() {
        let (name, value) = line.split_once(' ').unwrap();
        let () = raw.set_ex(name, hex::decode(value).unwrap(), 3600).unwrap();
    }
    connect(&redis.url()).await
}

#[tokio::test]
async fn data_stored_in_version_2_lists_its_routes_and_steps() {
    let redis = Redis::start();
    let store = load_fixture(&redis).await;
    Checkout::new(None).assert_lists(store).await;
}

#[tokio::test]
async fn data_stored_in_version_2_resumes_and_replays() {
    let redis = Redis::start();
    let store = load_fixture(&redis).await;
    Checkout::new(None).assert_resumes(store).await;
}
