//! The manual's deploys, with two instances that change their keyrings in turn.

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use futures_util::future::join_all;
use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use test_servers::{Postgres, Redis};
use tokio::sync::watch;
use tower_idempotency::{
    Keyring, MemoryStore, PostgresStore, RedisStore, Store,
    store::{ScopedKey, StoreAdmin},
};

use crate::{shop::*, support::*};

const CLIENTS: u64 = 8;
const KEYS_FOR_EACH_CHANGE: usize = 20;

fn deploys() -> [Option<Keyring>; 6] {
    [
        None,
        Some(Keyring::decrypt_only(OLD)),
        Some(Keyring::new(OLD)),
        Some(Keyring::new(OLD).or_decrypt_with(NEW)),
        Some(Keyring::new(NEW).or_decrypt_with(OLD)),
        Some(Keyring::decrypt_only(NEW).or_decrypt_with(OLD)),
    ]
}

/// Each client suspends new keys, and retries earlier ones, on either instance.
async fn walk_through(store: impl Store + Clone) {
    let charges = Charges::default();
    let instance = |keyring| {
        let layer = layer_with(store.clone(), keyring);
        Arc::new(charges.checkout(layer.wait_for(60 * SECOND)))
    };
    let instances = Arc::new(Mutex::new([instance(None), instance(None)]));
    let (next_key, done) = (Arc::new(AtomicUsize::new(0)), watch::Sender::new(0));
    let is_over = watch::Sender::new(false);

    let client = |seed| {
        let (instances, next_key) = (Arc::clone(&instances), Arc::clone(&next_key));
        let (done, is_over) = (done.clone(), is_over.subscribe());
        tokio::spawn(async move {
            let mut rng = Xoshiro256PlusPlus::seed_from_u64(seed);
            while !*is_over.borrow() {
                let [first, second] = instances.lock().clone();
                let new = next_key.fetch_add(1, SeqCst);
                let any = if rng.random() { &first } else { &second };
                let suspended = any.send(failing_order(&new.to_string())).await;
                // Another client may have finished it already.
                assert!(
                    suspended.status == 502 || suspended.is_replay(),
                    "{suspended:?}"
                );
                let earlier = rng.random_range(0..=new).to_string();
                for answer in join_all([&first, &second].map(|it| it.send(order(&earlier)))).await {
                    assert_eq!(answer.body, SECRET, "{answer:?}");
                }
                drop((first, second));
                done.send_modify(|done| *done += 1);
            }
        })
    };
    let clients = futures_util::future::try_join_all((0..CLIENTS).map(client));
    let deploy = async {
        for keyring in deploys() {
            for index in 0..2 {
                // The replaced instance has stopped once every client has moved on from it.
                let replaced =
                    std::mem::replace(&mut instances.lock()[index], instance(keyring.clone()));
                let goal = *done.borrow() + KEYS_FOR_EACH_CHANGE;
                let has_moved_on =
                    |done: &usize| *done >= goal && Arc::strong_count(&replaced) == 1;
                done.subscribe().wait_for(has_moved_on).await.unwrap();
            }
        }
        is_over.send_replace(true);
        Ok(())
    };
    tokio::try_join!(clients, deploy).unwrap();

    let (last, mut key_ids) = (instances.lock()[0].clone(), Vec::new());
    for key in (0..next_key.load(SeqCst)).map(|key| key.to_string()) {
        assert_eq!(last.send(order(&key)).await.body, SECRET);
        assert_eq!(charges.of(&key).len(), 1, "{key}");
        let id = ScopedKey::new("", ANN, &key).storage_key();
        key_ids.push(store.get(&id).await.unwrap().unwrap().key_id());
    }
    assert_eq!(HashSet::<_>::from_iter(key_ids).len(), 3);
}

#[tokio::test(flavor = "multi_thread")]
async fn turning_on_rotating_and_turning_off_refuse_nothing_on_redis() {
    let redis = Redis::start();
    walk_through(RedisStore::connect(redis.url()).await.unwrap()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn turning_on_rotating_and_turning_off_refuse_nothing_on_postgres() {
    let postgres = Postgres::start();
    walk_through(PostgresStore::connect(postgres.url()).await.unwrap()).await;
}

#[tokio::test(start_paused = true)]
async fn a_key_can_be_dropped_two_ttls_after_its_last_use_for_a_new_record() {
    let (store, charges, ttl) = (MemoryStore::new(), Charges::default(), 100 * SECOND);
    let app = |keyring| charges.checkout(layer_with(store.clone(), keyring).ttl(ttl));
    app(Some(Keyring::new(OLD))).send(failing_order("k")).await;
    // The latest that it can be resumed. The record keeps its key.
    tokio::time::sleep(ttl - SECOND).await;
    let rotated = app(Some(Keyring::new(NEW).or_decrypt_with(OLD)));
    rotated.send(order("k")).await.assert_fresh(SECRET);

    tokio::time::sleep(ttl - SECOND).await;
    (app(None).send(order("k")).await).assert_error(503, "store_unavailable");
    tokio::time::sleep(2 * SECOND).await;
    app(None).send(order("k")).await.assert_fresh(SECRET);
}

#[tokio::test(start_paused = true)]
async fn a_steps_key_is_the_same_under_any_keyring_and_an_operator_with_the_key_finds_it() {
    let charges = Charges::default();
    for keyring in deploys() {
        let store = MemoryStore::new();
        let app = charges.checkout(layer_with(store.clone(), keyring.clone()));
        app.send(order("k")).await;
        let entry = entry(&store, "k").await;
        assert_eq!(entry.step_key("charge").is_err(), entry.key_id().is_some());
        let entry = keyring
            .iter()
            .fold(entry, |entry, ring| entry.with_keyring(ring));
        assert_eq!(entry.step_key("charge").unwrap(), charges.of("k")[0]);
    }
    assert_eq!(charges.of("k"), [(); 6].map(|()| charges.of("k").remove(0)));
}
