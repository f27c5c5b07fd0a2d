use std::collections::BTreeSet;

use redis::Commands;
use test_servers::{Redis, RedisCluster};
use tower_idempotency::{
    RedisStore, Store,
    store::{Cursor, Filter, Forget, KeyState, Scan, StoreAdmin, StoreErrorKind},
};

use crate::{
    shop::Shop,
    support::{claim, completion, connect, keys, name, place, put, raw},
};

async fn listed_keys(store: &RedisStore) -> BTreeSet<String> {
    let filter = Filter::new().with_page_size(5.try_into().unwrap());
    let (mut listed, mut cursor) = (BTreeSet::new(), None);
    loop {
        let page = store.list(&filter, cursor.as_ref()).await.unwrap();
        assert_eq!(page.unreadable, []);
        listed.extend(page.entries.iter().map(|entry| entry.key.key().to_owned()));
        cursor = page.next;
        if cursor.is_none() {
            return listed;
        }
    }
}

#[tokio::test]
async fn each_prefix_lists_its_own_keys_from_every_primary() {
    let cluster = RedisCluster::start();
    let store = connect(&cluster.url()).await;
    let prefixes = ["", "a", "a:", "ab", "a*", "[a]?\\", "{one-slot}", "é"];
    for prefix in prefixes {
        let shop = Shop::new(store.clone().prefix(prefix));
        for key in keys(&hex::encode(prefix)) {
            assert_eq!(shop.send("/plain", &key).await, 200);
        }
    }
    for prefix in prefixes {
        let listed = listed_keys(&store.clone().prefix(prefix)).await;
        assert_eq!(
            listed,
            keys(&hex::encode(prefix)).collect(),
            "under {prefix:?}"
        );
    }
}

#[tokio::test]
async fn an_unreadable_record_is_left_alone_listed_apart_and_forgotten_only_by_force() {
    let redis = Redis::start();
    let (store, mut raw) = (connect(&redis.url()).await, raw(&redis.url()));
    let shop = Shop::new(store.clone());
    shop.send("/plain", "intact").await;
    let (key, name) = (place("order"), name("order"));
    let mut dump = || -> Vec<u8> { redis::cmd("DUMP").arg(&name).query(&mut raw).unwrap() };
    for damage in [
        "redis.call('SETRANGE', KEYS[1], 0, '\\2')",
        "redis.call('SETRANGE', KEYS[1], 0, '\\4')",
        "redis.call('SETRANGE', KEYS[1], 37, 'Q')",
        "redis.call('SET', KEYS[1], '', 'KEEPTTL')",
        "redis.call('SET', KEYS[1], redis.call('GETRANGE', KEYS[1], 0, 90), 'KEEPTTL')",
        "redis.call('SET', KEYS[1], '\\1Released, or so it says', 'KEEPTTL')",
        "redis.call('DEL', KEYS[1]); redis.call('HSET', KEYS[1], 'a', 'b')",
        "redis.call('DEL', KEYS[1]); redis.call('LPUSH', KEYS[1], 'item')",
    ] {
        let starts = shop.starts();
        assert_eq!(shop.send("/plain", "order").await, 200);
        assert_eq!(redis.cli(&["EVAL", damage, "1", &name]), "");
        let damaged = dump();

        for path in ["/plain", "/steps/1/1"] {
            assert_eq!(shop.send(path, "order").await, 503, "{damage}");
        }
        let page = store.list(&Filter::new(), None).await.unwrap();
        assert_eq!((page.entries.len(), page.unreadable), (1, vec![key]));
        let careful = store.forget(&key, Forget::If(KeyState::Completed)).await;
        assert_eq!(careful.unwrap_err().kind(), StoreErrorKind::Unreadable);
        assert_eq!((dump(), shop.starts()), (damaged, starts + 1), "{damage}");
        assert!(store.forget(&key, Forget::Always).await.unwrap());
    }
    assert_eq!(shop.send("/plain", "order").await, 200);
}

#[tokio::test]
async fn a_scan_for_leases_has_the_old_values_and_no_finished_row() {
    let redis = Redis::start();
    let store = connect(&redis.url()).await;
    put(&store, "running", &claim()).await.unwrap();
    put(&store, "finished", &completion()).await.unwrap();
    let () = raw(&redis.url())
        .set_ex(name("old"), b"\x01O", 3600)
        .unwrap();
    let page = store.scan(Scan::Leased, None, 100).await.unwrap();
    let found = BTreeSet::from_iter(page.rows.iter().map(|(key, _)| *key));
    assert_eq!(found, ["running", "old"].map(place).into());
}

#[tokio::test]
async fn a_cursor_from_another_topology_starts_over_and_a_foreign_one_is_refused() {
    let redis = Redis::start();
    let store = connect(&redis.url()).await;
    Shop::new(store.clone()).send("/plain", "order").await;
    let list = async |cursor| store.list(&Filter::new(), Some(&Cursor::new(cursor))).await;
    assert_eq!(list("1-2-3").await.unwrap().entries.len(), 1);
    assert!(list("page two").await.is_err());
}
