use std::{
    collections::HashSet,
    net::{Ipv4Addr, SocketAddr},
    num::NonZeroUsize,
    time::{Duration, Instant, SystemTime},
};

use futures_util::future::join_all;
use http::{Request, Response};
use tower::{Layer, ServiceExt, service_fn};
use tower_idempotency::{
    IdempotencyLayer, Scope,
    job::StoredResult,
    store::{Caller, Filter, Forget, KeyState, ScopedKey},
};

use crate::key::*;

#[track_caller]
pub(crate) fn assert_near(time: SystemTime, expected: SystemTime, margin: Duration) {
    let gap = (time.duration_since(expected)).unwrap_or_else(|early| early.duration());
    assert!(gap <= margin, "it is off by {gap:?}");
}

impl Key {
    /// Completes the key of a request or a job, which must run.
    pub(crate) async fn complete_as(
        &self,
        namespace: &str,
        caller: Caller<'_>,
        name: &str,
    ) -> ScopedKey {
        let mut request = Request::post("/").header("idempotency-key", name);
        let scope = match caller {
            Caller::User(user) => {
                let user = user.to_owned();
                Scope::user(move |_| Some(user.clone()))
            }
            Caller::Ip(ip) => {
                request = request.extension(SocketAddr::new(ip.parse().unwrap(), 1));
                Scope::ip()
            }
            Caller::Global => Scope::global(),
            _ => {
                let mut job = self.clone();
                (job.namespace, job.name) = (namespace.into(), name.into());
                assert!(job.is_new().await);
                return job.scoped();
            }
        };
        let layer = (IdempotencyLayer::new(self.store.clone(), scope).namespace(namespace))
            .store_timeout(Duration::from_secs(60));
        let handler = service_fn(async |_| Response::builder().status(201).body(String::new()));
        let response = layer
            .layer(handler)
            .oneshot(request.body(String::new()).unwrap());
        let response = response.await.unwrap();
        assert_eq!(response.status(), 201);
        assert!(!response.headers().contains_key("idempotency-replayed"));
        ScopedKey::new(namespace, caller, name)
    }

    async fn assert_shows_nothing(&self) {
        assert!(self.get().await.is_none());
        assert!(self.list(&self.in_namespace()).await.is_empty());
        for when in STATES.map(Forget::If).into_iter().chain([Forget::Always]) {
            assert!(!self.forget(when).await);
        }
    }
}

pub(crate) async fn get_and_list_show_the_record_and_its_steps_in_each_state(key: Key) {
    let keys = key.in_each_state().await;
    for (key, state) in &keys {
        let listed = key.list(&key.in_namespace().with_state(*state)).await;
        assert!(listed.iter().all(|it| it.record.state() == *state));
        let listed = listed.into_iter().find(|it| it.key == key.scoped());
        let (listed, got) = (listed.unwrap(), key.entry().await);
        assert_eq!(listed.record, got.record);
        for entry in [listed, got] {
            assert_eq!((&entry.key, entry.record.attempt()), (&key.scoped(), 1));
            assert_eq!(steps(&entry).as_deref(), key.is_resumable.then_some("a b"));
            match StoredResult::from_entry(&entry).unwrap() {
                Some(StoredResult::Json(json)) => assert_eq!(json, r#""Owner""#),
                other => assert!(other.is_none() && *state != KeyState::Completed),
            }
        }
    }
    let stepless = key.resumable();
    let owner = stepless.start().await;
    assert_eq!(steps(&stepless.entry().await).as_deref(), Some(""));
    owner.complete().await;
    let listed = stepless.list(&Filter::new().with_key(&stepless.name)).await;
    assert_eq!(steps(&listed[0]).as_deref(), Some(""));
}

pub(crate) async fn an_entry_tells_the_first_claim_and_the_expiry(key: Key) {
    let started = Instant::now();
    let margin = || started.elapsed() + SLACK;
    key.abandon().await;
    let claimed_at = key.entry().await.claimed_at;
    assert_near(claimed_at, SystemTime::now(), margin());
    tokio::time::sleep(2 * SLACK).await;
    let second = key.start().await;
    assert_near(
        key.entry().await.expires_at,
        claimed_at + LEASE + TTL,
        margin(),
    );
    second.complete().await;
    let entry = key.entry().await;
    assert_near(entry.expires_at, claimed_at + TTL, margin());
    assert_near(entry.claimed_at, claimed_at, SLACK);
    assert_eq!(
        (entry.record.state(), entry.record.attempt()),
        (KeyState::Completed, 2)
    );
}

pub(crate) async fn a_new_released_or_expired_key_has_no_entry(key: Key) {
    key.assert_shows_nothing().await;
    key.start().await.fail().await;
    key.assert_shows_nothing().await;
    key.fill(KeyState::Completed).await;
    key.expire().await;
    key.assert_shows_nothing().await;
}

pub(crate) async fn a_response_over_an_expired_record_has_none_of_its_steps(key: Key) {
    let key = key.resumable();
    let owner = key.abandon().await;
    key.expire().await;
    owner.complete().await;
    assert_eq!(steps(&key.entry().await).as_deref(), Some(""));
}

pub(crate) async fn each_filter_matches_exactly(key: Key) {
    let (namespace, name) = (&*key.namespace, &*key.name);
    let user = &*Ipv4Addr::from_bits(rand::random()).to_string();
    let longer = |text| format!("{text}0");
    let keys = [
        key.complete_as(namespace, Caller::User(user), name).await,
        key.complete_as(&longer(namespace), Caller::User(user), name)
            .await,
        key.complete_as(namespace, Caller::User(&longer(user)), name)
            .await,
        key.complete_as(namespace, Caller::Ip(user), name).await,
        key.complete_as(namespace, Caller::Global, name).await,
        key.complete_as(namespace, Caller::User(user), &longer(name))
            .await,
        key.complete_as(namespace, Caller::Job, name).await,
    ];
    let by_user = Filter::new().with_caller(Caller::User(user));
    let filters: [(_, &[usize]); 5] = [
        (key.in_namespace(), &[0, 2, 3, 4, 5, 6]),
        (by_user.clone(), &[0, 1, 5]),
        (Filter::new().with_key(name), &[0, 1, 2, 3, 4, 6]),
        (key.in_namespace().with_caller(Caller::Global), &[4]),
        (by_user.with_namespace(namespace).with_key(name), &[0]),
    ];
    for (filter, matches) in filters {
        let expected = matches.iter().map(|&index| keys[index].clone()).collect();
        assert_eq!(key.listed_keys(&filter).await, expected, "{filter:?}");
    }
}

/// Texts that a careless encoding, escape or collation would break or confuse with one another. The
/// long ones end beyond a scan's preview.
pub(crate) async fn odd_text_is_kept_apart_and_listed_unchanged(key: Key) {
    let (namespace, longest_key) = (&*key.namespace, "k".repeat(1024));
    let long = "k".repeat(4000);
    #[rustfmt::skip]
    let texts = [
        "", "a", "A", "a ", "a\0", "a\0b", "a:1:b", "'; DROP TABLE records; --", "\"]] \\ \r\n",
        "%_*?[a]{b}$1", "\u{e9}\u{1f4b3}", "e\u{301}\u{1f4b3}", &longest_key, &long,
    ];
    let mut keys = HashSet::new();
    for text in texts {
        if (1..=1024).contains(&text.len()) {
            keys.insert(key.complete_as(namespace, Caller::Job, text).await);
        }
        if !text.is_empty() {
            keys.insert(key.complete_as(namespace, Caller::User(text), "key").await);
        }
        keys.insert(
            key.complete_as(&format!("{namespace}{text}"), Caller::Global, &key.name)
                .await,
        );
    }
    let only = |wanted: &dyn Fn(&ScopedKey) -> bool| {
        keys.iter().filter(|it| wanted(it)).cloned().collect()
    };
    let filters: [(_, HashSet<_>); 4] = [
        (key.in_namespace(), only(&|it| it.namespace() == namespace)),
        (
            Filter::new().with_key(&key.name),
            only(&|it| it.key() == key.name),
        ),
        (
            key.in_namespace().with_key("a\0"),
            only(&|it| it.key() == "a\0"),
        ),
        (
            key.in_namespace().with_caller(Caller::User(&long)),
            only(&|it| it.caller().value() == long),
        ),
    ];
    for (filter, expected) in filters {
        assert_eq!(key.listed_keys(&filter).await, expected);
    }
}

pub(crate) async fn pages_are_small_and_miss_nothing_while_keys_are_forgotten(key: Key) {
    let keys: Vec<_> = (0..60).map(|_| key.another()).collect();
    join_all(keys.iter().map(|key| key.fill(KeyState::Abandoned))).await;
    let filter = key
        .in_namespace()
        .with_page_size(NonZeroUsize::new(7).unwrap());
    let mut listed = HashSet::new();
    key.walk(&filter, async |page| {
        assert!(page.entries.len() < keys.len());
        for key in &keys {
            if page.entries.iter().any(|it| it.key == key.scoped()) {
                key.forget(Forget::Always).await;
            }
        }
        listed.extend(page.entries.into_iter().map(|it| it.key));
    })
    .await;
    assert_eq!(listed, keys.iter().map(Key::scoped).collect());
    assert!(key.list(&key.in_namespace()).await.is_empty());
}
