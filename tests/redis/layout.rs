use std::{
    collections::BTreeMap,
    time::{Duration, UNIX_EPOCH},
};

use redis::Commands;
use test_servers::{Redis, RedisConfig};
use tower_idempotency::{
    Store,
    store::{Bytes, Queue, Queued, Version, Write, Written},
};

use crate::{
    shop::Shop,
    support::{
        HOUR, claim, completion, conflict, connect, name, place, put, raw, release, renewal,
        resumable, row, start, statistic, step,
    },
};

const NAME: &str = "idempotency:7095f78a275a2ad4fa458a278f17d79f67ba04ef6573ff483d3216b091f9b8c7";
const NO_LEASE: f64 = 1_125_899_906_842_624.0;

fn seventh(mut write: Write) -> Write {
    write.version = Version(7);
    write
}

fn header(began: f64, margin: f64, entries: u8) -> Vec<u8> {
    let numbers = [began, margin, began + margin + f64::from(entries) + 1.0];
    let numbers = numbers.map(f64::to_be_bytes).concat();
    [b"\x03\0\0\0\0\0\0\0\x07", &numbers[..], &[0, 0, 0, entries]].concat()
}

/// These bytes are released. A change to them needs a new version that still reads this one.
#[tokio::test]
async fn each_kind_of_value_has_its_golden_bytes() {
    let redis = Redis::start();
    let (store, mut raw) = (connect(&redis.url()).await, raw(&redis.url()));

    put(&store, "order", &seventh(claim())).await.unwrap();
    let first = [&header(-7_200_000.0, 3_600_000.0, 0)[..], b"-running"].concat();
    assert_eq!(raw.get::<_, Vec<u8>>(NAME).unwrap(), first);
    let began = row(&store, "order").await.times.unwrap().began;
    let began = began.duration_since(UNIX_EPOCH).unwrap().as_millis() as f64;

    put(&store, "order", &seventh(completion())).await.unwrap();
    let completed = [&header(began, NO_LEASE, 0)[..], b"-the response"].concat();
    assert_eq!(raw.get::<_, Vec<u8>>(NAME).unwrap(), completed);

    put(&store, "order", &renewal()).await.unwrap();
    let (mut step, queue, delay) = (seventh(step()), Queue(9), Duration::from_millis(256));
    step.queue = Some(Queued { queue, delay });
    put(&store, "order", &step).await.unwrap();
    let queued = b"Q\0\0\0\0\0\0\0\x09\0\0\0\0\0\0\x01\0\x59\x03\xcc\x4frunning";
    let head = [&header(began, 3_600_000.0, 1)[..], queued].concat();
    let fields = BTreeMap::from([("head".into(), head), ("1".into(), b"a result".into())]);
    assert_eq!(
        raw.hgetall::<_, BTreeMap<String, Vec<u8>>>(NAME).unwrap(),
        fields
    );
    let members: Vec<String> = raw.zrange("idempotency:queues", 0, -1).unwrap();
    assert_eq!(members, [format!("0000000000000009{}", place("order"))]);
}

#[tokio::test]
async fn a_row_keeps_its_entries_and_times_whatever_the_hint_says() {
    let redis = Redis::start();
    let store = connect(&redis.url()).await;
    put(&store, "order", &claim()).await.unwrap();
    let first = row(&store, "order").await.times.unwrap();
    let unhinted = |mut write: Write| {
        write.expects_entries = false;
        write
    };
    let with_nothing = |clears| {
        let mut write = step();
        (write.clears, write.appends) = (clears, Vec::new());
        write
    };
    for (write, kind, count) in [
        (unhinted(step()), "hash", 1),
        (unhinted(with_nothing(false)), "hash", 1),
        (step(), "hash", 2),
        (with_nothing(true), "hash", 0),
        (unhinted(with_nothing(false)), "string", 0),
        (step(), "hash", 1),
        (unhinted(with_nothing(true)), "string", 0),
    ] {
        put(&store, "order", &write).await.unwrap();
        assert_eq!(redis.cli(&["TYPE", NAME]), kind, "{write:?}");
        let (row, entries) = store.read(&place("order")).await.unwrap().unwrap();
        assert_eq!(entries, vec![Bytes::from("a result"); count]);
        let mut times = row.times.unwrap();
        times.now = first.now;
        assert_eq!((row.entries, times), (count, first));
        for duplicate in [claim(), resumable(claim())] {
            let found = conflict(store.write(&place("order"), None, &duplicate).await);
            assert_eq!((found.version, found.entries), (write.version, count));
        }
    }
}

#[tokio::test]
async fn no_usual_request_makes_the_server_count_a_wrong_type() {
    let redis = Redis::start();
    let store = connect(&redis.url()).await;
    let shop = Shop::new(store.clone());
    shop.leave_suspended("/steps/0/0", "released").await;
    shop.leave_suspended("/steps/2/9", "suspended").await;
    for _ in 0..2 {
        assert_eq!(shop.send("/steps/0/0", "released").await, 200);
        assert_eq!(shop.send("/steps/2/9", "suspended").await, 200);
        assert_eq!(shop.send("/plain", "plain").await, 200);
    }
    put(&store, "suspended", &release()).await.unwrap();
    assert_eq!(statistic(&redis, "errorstat_WRONGTYPE:count="), 0);
}

#[tokio::test]
async fn an_old_value_is_handed_on_whole_and_its_version_covers_its_expiry() {
    let redis = Redis::start();
    let (store, mut raw) = (connect(&redis.url()).await, raw(&redis.url()));
    for value in [b"\x01one", b"\x02two"] {
        let () = raw.set_ex(NAME, value, 3600).unwrap();
        let old = row(&store, "order").await;
        let times = old.times.unwrap();
        assert_eq!((&old.head[..], old.entries), (&value[..], 0));
        assert_eq!(times.lease_ends, None);
        assert!((times.now + HOUR / 2..=times.now + HOUR).contains(&times.expires));
        assert_eq!(row(&store, "order").await.version, old.version);
        assert_eq!(conflict(start(&store, "order").await).head, old.head);

        // All that a renewal by an old release changes.
        redis.cli(&["EXPIRE", NAME, "7200"]);
        let (key, write) = (place("order"), resumable(claim()));
        let renewed = conflict(store.write(&key, Some(old.version), &write).await);
        assert_ne!(renewed.version, old.version);
        let written = store.write(&key, Some(renewed.version), &write).await;
        assert_eq!(written.unwrap(), Written::Yes);
    }
}

/// Each value with one byte changed, dropped, or made its end.
fn damaged(intact: &[u8]) -> Vec<Vec<u8>> {
    let mut variants = Vec::new();
    for index in 0..intact.len() {
        // 1 and 2 turn the first byte into an old format's.
        for bits in [1, 2, 0x0c, 0x80] {
            let mut flipped = intact.to_vec();
            flipped[index] ^= bits;
            variants.push(flipped);
        }
        variants.push(intact[..index].to_vec());
        variants.push([&intact[..index], &intact[index + 1..]].concat());
    }
    variants
}

/// Syncing each of thousands of damaged values would only take time.
async fn diskless_shop() -> (Redis, Shop, redis::Connection) {
    let redis = Redis::start_with(RedisConfig::new().in_memory());
    let store = connect(&(redis.url() + "?accept_loss=true")).await;
    let raw = raw(&redis.url());
    (redis, Shop::new(store), raw)
}

#[tokio::test]
async fn no_flipped_or_missing_byte_acquires_a_key_or_changes_its_fingerprint() {
    let (_redis, shop, mut raw) = diskless_shop().await;
    shop.send("/plain", "completed").await;
    shop.leave_running("/plain", "running").await;

    for (key, answer) in [("completed", 200), ("running", 409)] {
        let intact: Vec<u8> = raw.get(name(key)).unwrap();
        let life = raw.ttl(name(key)).unwrap();
        for value in damaged(&intact) {
            let () = raw.set_ex(name(key), &value, life).unwrap();
            let status = shop.another().send("/plain", key).await;
            let is_whole = value.len() == intact.len();
            assert!(
                status == 503 || is_whole && status == answer,
                "{status} from {value:?}"
            );
            assert_eq!(raw.get::<_, Vec<u8>>(name(key)).unwrap(), value);
        }
    }
    assert_eq!(shop.starts(), 2);
}

#[tokio::test]
async fn no_flipped_or_missing_byte_acquires_a_key_with_fewer_steps() {
    const PATH: &str = "/steps/2/3";
    let (_redis, shop, mut raw) = diskless_shop().await;
    shop.leave_running(PATH, "running").await;
    shop.leave_suspended(PATH, "suspended").await;
    shop.send(PATH, "completed").await;

    for (key, answer) in [("running", 409), ("suspended", 200), ("completed", 200)] {
        let intact: BTreeMap<String, Vec<u8>> = raw.hgetall(name(key)).unwrap();
        let expiry: i64 = raw.pexpire_time(name(key)).unwrap();
        let mut send = async |field: &str, value: Option<&[u8]>| {
            let mut fields = intact.clone();
            fields.remove(field);
            fields.extend(value.map(|value| (field.to_owned(), value.to_vec())));
            let mut restore = redis::pipe();
            restore
                .del(name(key))
                .cmd("HSET")
                .arg(name(key))
                .arg(fields);
            restore
                .pexpire_at(name(key), expiry)
                .exec(&mut raw)
                .unwrap();
            let starts = shop.starts();
            let status = shop.another().send(PATH, key).await;
            assert_eq!(shop.steps_run(), 6, "{key}: {field} was {value:?}");
            assert!(
                key == "suspended" || shop.starts() == starts,
                "{key}: {value:?}"
            );
            status
        };
        for (field, value) in &intact {
            assert_eq!(send(field, Some(value)).await, answer);
            send(field, None).await;
            for value in damaged(value) {
                let status = send(field, Some(&value)).await;
                let is_refusal = status.is_server_error();
                assert!(
                    is_refusal || status == answer,
                    "{status}: {field} was {value:?}"
                );
            }
        }
    }
}

#[tokio::test]
async fn no_flipped_bit_of_a_header_changes_a_rows_times() {
    let redis = Redis::start();
    let (store, mut raw) = (connect(&redis.url()).await, raw(&redis.url()));
    for write in [claim(), renewal()] {
        put(&store, "order", &write).await.unwrap();
        let (value, intact): (Vec<u8>, _) = (raw.get(NAME).unwrap(), row(&store, "order").await);
        let mut set = |value: &[u8]| {
            let mut set = redis::cmd("SET");
            set.arg(NAME)
                .arg(value)
                .arg("KEEPTTL")
                .exec(&mut raw)
                .unwrap();
        };
        for bit in 9 * 8..38 * 8 {
            let mut flipped = value.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            set(&flipped);
            let mut found = row(&store, "order").await;
            found.times.as_mut().unwrap().now = intact.times.unwrap().now;
            assert!(
                found.head.is_empty() || found == intact,
                "bit {bit}: {found:?}"
            );
        }
        set(&value);
    }
}

#[tokio::test]
async fn a_claim_that_lost_its_expiry_is_unreadable_and_not_abandoned() {
    let redis = Redis::start();
    let store = connect(&redis.url()).await;
    let shop = Shop::new(store.clone());
    shop.leave_running("/plain", "order").await;
    redis.cli(&["PERSIST", NAME]);
    assert_eq!(shop.send("/plain", "order").await, 503);
    assert_eq!(
        (shop.starts(), row(&store, "order").await.head.len()),
        (1, 0)
    );

    assert!(put(&store, "order", &step()).await.is_err());
    assert_eq!(redis.cli(&["TYPE", NAME]), "string");
}
