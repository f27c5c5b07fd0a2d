//! The same application and the same listing, built on each version of the library.

use std::{sync::Arc, time::Duration};

use axum::{Router, http::HeaderMap, routing::post};
use tower_idempotency::{Keyring, Once, StepError, Steps};

use super::instance::{Handlers, Instance};

/// An ordinary route with the default options.
pub(super) const ORDER: &str = "/orders/7";
/// An ordinary route in the old version, and a resumable one in the new.
pub(super) const CHECKOUT: &str = "/checkout";

#[derive(Clone, Copy, Debug)]
pub(super) enum Version {
    Old,
    New,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Options {
    Default,
    /// A lease that is short enough to wait for.
    AboutToCrash,
    /// `Rerun`, and no protection while the store is down: all that lets a handler run again.
    Eager,
    /// For the new version only.
    Encrypting,
}

/// Each record's key and state, sorted, and how many were unreadable.
pub(super) type Listing = (Vec<String>, usize);

impl Version {
    /// What this version's handlers answer.
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Old => "old",
            Self::New => "new",
        }
    }

    pub(super) async fn start(self, url: &str, options: Options) -> Instance {
        let url = url.to_owned();
        Instance::start(async move |handlers: Arc<Handlers>| {
            let shared = handlers.clone();
            let ordinary = post(async move |request: HeaderMap| {
                shared.start("handler");
                (shared.end(&request).await, self.name())
            });
            let app = Router::new().route("/orders/{id}", ordinary.clone());
            match self {
                Self::Old => {
                    let layer = old::layer(old::open(&url).await.0, options);
                    let app = app.route(CHECKOUT, ordinary).layer(layer.clone());
                    app.route("/drain", post(async move || layer.drain().await))
                }
                Self::New => {
                    let (store, _) = new::open(&url).await;
                    let mut layer = new::layer(store.clone(), options);
                    if options == Options::Encrypting {
                        layer = layer.encrypt(Keyring::new([7; 32]));
                    }
                    let mut app = app.layer(layer.clone());
                    if store.keeps_steps() {
                        let checkout = post(move |steps, it| checkout(handlers, steps, it));
                        app = app.route(CHECKOUT, checkout.layer(layer.clone().resumable()));
                    }
                    app.route("/drain", post(async move || layer.drain().await))
                }
            }
        })
        .await
    }

    pub(super) async fn list(self, url: &str) -> Listing {
        match self {
            Self::Old => old::list(url).await,
            Self::New => new::list(url).await,
        }
    }

    /// Has an instance die in a request, and returns once its lease has lapsed.
    pub(super) async fn crash_in(self, url: &str, path: &str, key: &str) {
        let instance = self.start(url, Options::AboutToCrash).await;
        instance.crash_in(path, key).await;
        let lapsed = async {
            while !(self.list(url).await.0).contains(&format!("{key} Abandoned")) {
                tokio::time::sleep(Duration::from_millis(250)).await;
            }
        };
        let waited = tokio::time::timeout(Duration::from_secs(60), lapsed).await;
        waited.expect("the lease lapses");
    }
}

async fn checkout(
    handlers: Arc<Handlers>,
    steps: Steps,
    request: HeaderMap,
) -> Result<(http::StatusCode, &'static str), StepError> {
    let start = |name| {
        handlers.start(name);
        std::future::ready(Ok::<_, StepError>(()))
    };
    handlers.start("handler");
    steps.run("charge", |_| start("charge")).await?;
    let receipt = steps.once("receipt", |_| start("receipt")).await?;
    assert_eq!(receipt, Once::Done(()));
    Ok((handlers.end(&request).await, Version::New.name()))
}

macro_rules! version {
    ($name:ident, $library:ident) => {
        pub(super) mod $name {
            use $library::{
                IdempotencyLayer, OnAbandoned, PostgresStore, RedisStore, Scope, SqliteStore,
                Store, StoredResponse,
                store::{Filter, StoreAdmin},
            };

            use super::{Arc, Duration, Listing, Options};

            pub(crate) async fn open(url: &str) -> (Arc<dyn Store>, Arc<dyn StoreAdmin>) {
                fn both(it: impl Store + StoreAdmin) -> (Arc<dyn Store>, Arc<dyn StoreAdmin>) {
                    let store = Arc::new(it);
                    (store.clone(), store)
                }
                match url.split_once(':').unwrap() {
                    ("sqlite", path) => both(SqliteStore::open(path).await.unwrap()),
                    ("redis", _) => both(RedisStore::connect(url).await.unwrap()),
                    _ => both(PostgresStore::connect(url).await.unwrap()),
                }
            }

            pub(crate) fn layer(store: Arc<dyn Store>, options: Options) -> IdempotencyLayer {
                let layer = IdempotencyLayer::new(store, Scope::user(|_| Some("zoë".to_owned())))
                    .namespace("shop")
                    // A slow machine must not look like a store that is down.
                    .store_timeout(Duration::from_secs(60));
                match options {
                    Options::Default | Options::Encrypting => layer,
                    Options::AboutToCrash => layer.lock_timeout(Duration::from_millis(500)),
                    Options::Eager => layer
                        .on_abandoned(OnAbandoned::Rerun)
                        .run_unprotected_when_store_is_down(true),
                }
            }

            pub(super) async fn list(url: &str) -> Listing {
                let (_, store) = open(url).await;
                let (mut records, mut unreadable, mut cursor) = (Vec::new(), 0, None);
                loop {
                    let page = store.list(&Filter::new(), cursor.as_ref()).await.unwrap();
                    for entry in page.entries {
                        StoredResponse::from_entry(&entry).unwrap();
                        records.push(format!("{} {:?}", entry.key.key(), entry.record.state()));
                    }
                    unreadable += page.unreadable.len();
                    cursor = page.next;
                    if cursor.is_none() {
                        records.sort();
                        return (records, unreadable);
                    }
                }
            }
        }
    };
}

version!(old, first_release);
version!(new, tower_idempotency);
