//! A store, near or far, and how much it can take.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tower_idempotency::{
    PostgresStore, RedisStore, SqliteStore, Store,
    store::{Caller, Claim, Fingerprint, ScopedKey},
};

use crate::{backend::Backend, plan::StoreKind};

const FAR: Duration = Duration::from_millis(50);

/// Two cores cannot offer ten times what Redis takes, so its link is narrowed.
const REDIS_BYTES_PER_SECOND: u64 = 300_000;

pub(super) struct SiteKind {
    pub(super) name: &'static str,
    store: StoreKind,
    round_trip: Duration,
}

pub(super) static SITES: [SiteKind; 5] = [
    SiteKind::new("SQLite", StoreKind::Sqlite, Duration::ZERO),
    SiteKind::new("PostgreSQL, near", StoreKind::Postgres, Duration::ZERO),
    SiteKind::new("PostgreSQL, 50 ms away", StoreKind::Postgres, FAR),
    SiteKind::new("Redis, near", StoreKind::RedisInMemory, Duration::ZERO),
    SiteKind::new("Redis, 50 ms away", StoreKind::RedisInMemory, FAR),
];

impl SiteKind {
    const fn new(name: &'static str, store: StoreKind, round_trip: Duration) -> Self {
        Self {
            name,
            store,
            round_trip,
        }
    }

    pub(super) fn is_slowed(&self) -> bool {
        matches!(self.store, StoreKind::RedisInMemory) || !self.round_trip.is_zero()
    }
}

pub(super) struct Site {
    pub(super) name: &'static str,
    url: String,
    _servers: Backend,
}

impl Site {
    pub(super) fn start(kind: &SiteKind) -> Self {
        let servers = Backend::start(kind.store);
        let url = match &servers {
            Backend::Postgres(server, _) if !kind.is_slowed() => server.url(),
            _ => servers.url(),
        };
        if let Backend::Postgres(_, proxy) | Backend::Redis(_, proxy) = &servers {
            proxy.delay_requests(kind.round_trip);
        }
        if let Backend::Redis(_, proxy) = &servers {
            proxy.limit_requests(REDIS_BYTES_PER_SECOND);
        }
        Self {
            name: kind.name,
            url,
            _servers: servers,
        }
    }

    /// The store as one more process would have it.
    pub(super) async fn connect(&self) -> Arc<dyn Store> {
        match self.url.as_str() {
            url if url.starts_with("redis") => Arc::new(RedisStore::connect(url).await.unwrap()),
            url if url.starts_with("postgres") => {
                Arc::new(PostgresStore::connect(url).await.unwrap())
            }
            path => Arc::new(SqliteStore::open(path).await.unwrap()),
        }
    }

    /// New keys a second that the store takes with no layer in front, from callers that keep it busy.
    pub(super) async fn capacity(&self, time: Duration) -> f64 {
        const CALLERS: usize = 128;
        let store = self.connect().await;
        // After as long again, so that its connections are open and its callers are out of step.
        let start = Instant::now() + time;
        let callers = (0..CALLERS).map(|_| {
            let store = Arc::clone(&store);
            tokio::spawn(async move {
                let mut calls = 0_u32;
                let mut count =
                    || calls += u32::from((start..start + time).contains(&Instant::now()));
                while Instant::now() < start + time {
                    let claim = new_claim();
                    store.claim(&claim).await.unwrap();
                    count();
                    store.complete(&claim, vec![0; 60].into()).await.unwrap();
                    count();
                }
                calls
            })
        });
        let calls = futures_util::future::join_all(callers).await;
        let calls: u32 = calls.into_iter().map(Result::unwrap).sum();
        f64::from(calls) / 2.0 / time.as_secs_f64()
    }
}

fn new_claim() -> Claim {
    let key = ScopedKey::new(
        "",
        Caller::Global,
        &format!("{:x}", rand::random::<u64>() >> 16),
    );
    let hour = Duration::from_hours(1);
    Claim::new(key, Fingerprint::new(1, [0; 32]), hour, hour)
}
