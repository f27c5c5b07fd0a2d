//! The same route under each crate's layer, called in process.

use std::{ops::Range, sync::Arc, time::Duration};

use axum::{
    Router,
    body::Body,
    extract::Request,
    http::{HeaderName, HeaderValue, StatusCode, header},
    routing::get,
};
use axum_idempotent::{IdempotentLayer, IdempotentOptions};
use http_body_util::BodyExt;
use ruts::{CookieOptions, Session, SessionLayer, store::moka::MokaStore};
use tokio::time::Instant;
use tower::{Service, ServiceExt};
use tower_idempotency::{IdempotencyLayer, MemoryStore, Scope};

use crate::workload::{PAYMENT, payment, route};

pub const DAY: Duration = Duration::from_hours(24);

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Kind {
    Bare,
    Ours,
    Idempotent,
    AxumIdempotent,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Expect {
    First,
    Replay,
}

/// With more room in its channel than there are requests, so that none waits for a place.
pub fn peers_memory() -> idempotent::memory::MemoryStore {
    let store = idempotent::memory::MemoryStore::builder().buffer(1024);
    store.try_build().unwrap()
}

#[derive(Clone)]
pub struct Contender {
    pub router: Router,
    replay_header: Option<HeaderName>,
    cookie: Option<HeaderValue>,
}

impl Contender {
    pub async fn in_memory(kind: Kind, ttl: Duration) -> Self {
        match kind {
            Kind::Bare => Self::new(route(), None),
            Kind::Ours => Self::ours(MemoryStore::new().max_bytes(usize::MAX), ttl),
            Kind::Idempotent => {
                let layer = idempotent::middleware::IdempotencyLayer::new(peers_memory());
                Self::new(
                    route().layer(layer.completed_ttl(ttl)),
                    Some("idempotent-replayed"),
                )
            }
            Kind::AxumIdempotent => Self::with_session(ttl).await,
        }
    }

    pub fn ours(store: impl tower_idempotency::Store, ttl: Duration) -> Self {
        let layer = IdempotencyLayer::new(store, Scope::global()).ttl(ttl);
        Self::new(route().layer(layer), Some("idempotency-replayed"))
    }

    pub fn new(router: Router, replay_header: Option<&'static str>) -> Self {
        Self {
            // As `axum::serve` does; otherwise the route is built again for every request.
            router: router.with_state(()),
            replay_header: replay_header.map(HeaderName::from_static),
            cookie: None,
        }
    }

    /// `axum-idempotent` keeps its records in a session, so it needs two more layers and a login.
    async fn with_session(ttl: Duration) -> Self {
        let options = IdempotentOptions::default()
            .use_idempotency_key_header(Some("idempotency-key"), true)
            .expire_after(ttl.as_secs() as i64);
        let sessions = SessionLayer::new(Arc::new(MokaStore::builder().build()))
            .with_cookie_options(CookieOptions::build().name("session").max_age(86_400));
        let login = async |session: Session<MokaStore>| {
            session
                .set("user", &1, ruts::store::Ttl::new(86_400).unwrap(), None)
                .await
                .unwrap();
        };
        let router = route()
            .layer(IdempotentLayer::<MokaStore>::new(options))
            .route("/login", get(login))
            .layer(sessions)
            .layer(tower_cookies::CookieManagerLayer::new());
        let login = Request::get("/login").body(Body::empty()).unwrap();
        let response = router.clone().oneshot(login).await.unwrap();
        let cookie = response.headers()[header::SET_COOKIE].to_str().unwrap();
        Self {
            cookie: cookie.split(';').next().unwrap().parse().ok(),
            ..Self::new(router, Some("idempotency-replayed"))
        }
    }

    /// Sends one payment, reads the answer and checks it.
    pub async fn send(&mut self, key: Option<u64>, expect: Expect) {
        let mut request = payment(key);
        if let Some(cookie) = &self.cookie {
            request.headers_mut().insert(header::COOKIE, cookie.clone());
        }
        let (head, body) = self.router.call(request).await.unwrap().into_parts();
        assert_eq!(head.status, StatusCode::CREATED);
        if let Some(name) = &self.replay_header {
            assert_eq!(head.headers.contains_key(name), expect == Expect::Replay);
        }
        assert_eq!(
            body.collect().await.unwrap().to_bytes().len(),
            PAYMENT.len()
        );
    }

    /// Microseconds of wall time for each request, with the keys shared out among the tasks.
    pub async fn time(&self, keys: Range<u64>, tasks: usize, expect: Expect) -> f64 {
        let started = Instant::now();
        let spawn = |task| {
            let (mut contender, keys) = (self.clone(), keys.clone());
            tokio::spawn(async move {
                for key in keys.skip(task).step_by(tasks) {
                    contender.send(Some(key), expect).await;
                    // A request that never waits would otherwise starve the background tasks.
                    tokio::task::coop::consume_budget().await;
                }
            })
        };
        for task in (0..tasks).map(spawn).collect::<Vec<_>>() {
            task.await.unwrap();
        }
        started.elapsed().as_secs_f64() * 1e6 / keys.count() as f64
    }
}
