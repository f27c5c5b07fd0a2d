//! Resumable records and routes' names as they are stored. Every later version must pass these tests,
//! with `fixture-v2.txt` unchanged.

#[path = "../sql/resumable.rs"]
mod resumable;

use std::{fs::File, io::Write};

use redis::Commands;
use resumable::Checkout;
use test_servers::Redis;
use tower_idempotency::{
    OnAbandoned, RedisStore, Store,
    store::{Claim, ClaimOutcome, StepEntry, StoreErrorKind},
};

use crate::support::{RESPONSE, bid, connect, name, raw};

const FIXTURE: &str = include_str!("fixture-v2.txt");

async fn load_fixture(redis: &Redis) -> RedisStore {
    let mut raw = raw(&redis.url());
    for line in FIXTURE.lines() {
        let (name, value) = line.split_once(' ').unwrap();
        let () = raw.set_ex(name, hex::decode(value).unwrap(), 3600).unwrap();
    }
    connect(&redis.url()).await
}

/// Every key and value, as the fixture holds them.
fn dump(redis: &Redis) -> String {
    let mut raw = raw(&redis.url());
    let mut names: Vec<String> = raw.keys("*").unwrap();
    names.sort();
    let line = |name| {
        let value: Vec<u8> = raw.get(&name).unwrap();
        format!("{name} {}\n", hex::encode(value))
    };
    names.into_iter().map(line).collect()
}

fn resuming(key: &str) -> Claim {
    bid(key).resumable().with_on_abandoned(OnAbandoned::Rerun)
}

fn steps() -> Vec<StepEntry> {
    let step =
        |(name, value): (&'static str, &'static str)| StepEntry::new(name.into(), value.into());
    [("=b", "one"), (">a", "")].map(step).into()
}

async fn claim_and_record_steps(store: &RedisStore, key: &str) -> Claim {
    let claim = resuming(key);
    store.claim(&claim).await.unwrap();
    for step in steps() {
        store.record_step(&claim, step).await.unwrap();
    }
    claim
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

#[tokio::test]
async fn each_kind_of_resumable_value_has_its_golden_bytes() {
    const NOBODY: &[u8] = &[0; 16];
    const HOUR: &[u8] = b"\0\0\0\0\0\x36\xee\x80";
    const NO_STEPS: &[u8] = b"\0\0\0\x1c\0\0\0\x004:shop4:user3:ann5:order";
    const STEPS: &[u8] =
        b"\0\0\0\x33\0\0\0\x02\0\0\0\x02=b\0\0\0\x03one\0\0\0\x02>a\0\0\0\x004:shop4:user3:ann5:order";
    let redis = Redis::start();
    let (store, mut raw) = (connect(&redis.url()).await, raw(&redis.url()));
    let mut value = || -> Vec<u8> { raw.get(name("order")).unwrap() };
    let fingerprint = &[&[1][..], &[0xfe; 32]].concat()[..];
    let (first, second) = (resuming("order"), resuming("order"));
    let [owner, next_owner] = &[&first, &second].map(|claim| *claim.owner().as_bytes());

    store.claim(&first).await.unwrap();
    let claimed_at = &value()[22..30];
    let head = |kind: &[u8], owner: &[u8], attempt: u32, checksum: &[u8]| {
        let attempt = &attempt.to_be_bytes();
        [kind, owner, attempt, claimed_at, checksum, fingerprint].concat()
    };
    let new = head(b"\x02O", owner, 1, b"\x04\xee\xc0\xc1");
    assert_eq!(value(), [&new, HOUR, NO_STEPS, NOBODY].concat());

    for step in steps() {
        store.record_step(&first, step).await.unwrap();
    }
    let open = |owner, attempt| head(b"\x02O", owner, attempt, b"\xe2\xd1\xde\x67");
    assert_eq!(value(), [&open(owner, 1), HOUR, STEPS, NOBODY].concat());

    store.suspend(&first).await.unwrap();
    let retired = &[&[0; 8], &owner[8..]].concat()[..];
    assert_eq!(
        value(),
        [&open(retired, 1), HOUR, STEPS, NOBODY, owner].concat()
    );

    store.claim(&second).await.unwrap();
    assert_eq!(
        value(),
        [&open(next_owner, 2), HOUR, STEPS, retired, owner].concat()
    );

    store.complete(&second, RESPONSE).await.unwrap();
    let completed = &head(b"\x02C", next_owner, 2, b"\xc9\xbf\xc0\x01")[..];
    let length = b"\0\0\0\0\0\0\0\x0c";
    assert_eq!(
        value(),
        [completed, length, STEPS, b"the response"].concat()
    );
}

#[tokio::test]
async fn a_routes_name_has_its_golden_bytes() {
    let redis = Redis::start();
    Checkout::new(None).write(connect(&redis.url()).await).await;

    let written = dump(&redis);
    for value in [
        b"\x01ReleasedPOST /carts/{id}/checkout\0\0\0\0\0\0\0",
        b"\x01ReleasedPOST /carts/{id}/notes\0\0\0\0\0\0\0\0\0\0",
    ] {
        let is_it = |line: &&str| line.ends_with(&format!(" {}", hex::encode(value)));
        let released = FIXTURE.lines().find(is_it).unwrap();
        assert_eq!(written.lines().find(is_it), Some(released));
    }
}

#[tokio::test]
async fn no_flipped_or_missing_byte_acquires_a_key_with_fewer_steps() {
    let redis = Redis::start();
    let (store, mut raw) = (connect(&redis.url()).await, raw(&redis.url()));
    claim_and_record_steps(&store, "running").await;
    let claim = claim_and_record_steps(&store, "suspended").await;
    store.suspend(&claim).await.unwrap();
    let claim = claim_and_record_steps(&store, "completed").await;
    store.complete(&claim, RESPONSE).await.unwrap();

    // An open record's lease ends an hour before its expiry.
    for (key, life) in [("running", 7200), ("suspended", 1800), ("completed", 1800)] {
        let intact: Vec<u8> = raw.get(name(key)).unwrap();
        let mut variants = vec![intact.clone()];
        for index in 0..intact.len() {
            // 3 turns version 2 into version 1, and 0x0c one kind into the other.
            for bits in [1, 2, 3, 0x0c, 0x80] {
                let mut flipped = intact.clone();
                flipped[index] ^= bits;
                variants.push(flipped);
            }
            variants.push(intact[..index].to_vec());
            variants.push([&intact[..index], &intact[index + 1..]].concat());
        }

        for value in variants {
            let ordinary = bid(key).with_on_abandoned(OnAbandoned::Rerun);
            for retry in [ordinary, resuming(key)] {
                let () = raw.set_ex(name(key), &value, life).unwrap();
                let may_resume = key == "suspended" && retry.is_resumable();
                match store.claim(&retry).await {
                    Ok(ClaimOutcome::Acquired { steps: found, .. }) => {
                        assert!(may_resume, "{key} was acquired from {value:?}");
                        assert_eq!(found, Some(steps()), "{value:?}");
                        continue;
                    }
                    Ok(outcome) => assert!(matches!(outcome, ClaimOutcome::Held(_))),
                    Err(error) => assert_eq!(error.kind(), StoreErrorKind::Unreadable),
                }
                assert!(!(may_resume && value == intact), "the intact key resumes");
                assert_eq!(raw.get::<_, Vec<u8>>(name(key)).unwrap(), value);
            }
        }
    }
}

#[tokio::test]
#[ignore = "writes a fixture to the path in NEW_FIXTURE"]
async fn write_a_resumable_fixture() {
    let mut file = File::create_new(std::env::var("NEW_FIXTURE").unwrap()).unwrap();
    let redis = Redis::start();
    Checkout::new(None).write(connect(&redis.url()).await).await;
    write!(file, "{}", dump(&redis)).unwrap();
}
