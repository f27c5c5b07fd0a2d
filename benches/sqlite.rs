//! Requests through the layer on SQLite, against the same statements sent straight through sqlx.
//!
//! ```sh
//! cargo bench --bench sqlite --features sqlite
//! ```

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant, SystemTime},
};

use axum::{
    Json, Router,
    body::{Body, to_bytes},
    http::{Request, StatusCode},
    routing::post,
};
use futures_util::future::join_all;
use serde_json::Value;
use sha2::{Digest, Sha256};
use sqlx::{
    AssertSqlSafe, SqlSafeStr, SqlStr, SqlitePool,
    sqlite::{SqliteConnectOptions, SqlitePoolOptions, SqliteSynchronous},
};
use tower::ServiceExt;
use tower_idempotency::{IdempotencyLayer, Scope, SqliteStore, Store, store::async_trait};

const TASKS: usize = 64;
const ROUNDS: usize = 7;
const ROUND: Duration = Duration::from_millis(500);
const LEASE: Duration = Duration::from_secs(30);
const TTL: Duration = Duration::from_hours(24);

const JSON: &str = r#"{"amount":2000,"currency":"usd","customer":"cus_8f2a91c4d7e3","description":"Two tickets for the evening performance","metadata":{"order":"ord_55120","channel":"web"},"capture":true,"attempts":1}"#;

/// About as long as the heads that the layer stores, before and with that response.
const RUNNING: &[u8] = &[b'x'; 120];
const COMPLETED: &[u8] = &[b'x'; RUNNING.len() + JSON.len() + 44];

/// One way to serve the request numbered `n`: its first time, or a replay.
#[async_trait]
trait Contender: Send + Sync {
    async fn serve(&self, n: u64, replay: bool);
}

#[async_trait]
impl Contender for Router {
    async fn serve(&self, n: u64, replay: bool) {
        let request = Request::post("/")
            .header("idempotency-key", format!("{n:036}"))
            .header("content-type", "application/json");
        let response = self
            .clone()
            .oneshot(request.body(Body::from(JSON)).unwrap());
        let (head, body) = response.await.unwrap().into_parts();
        assert_eq!(head.status, StatusCode::CREATED);
        assert_eq!(head.headers.contains_key("idempotency-replayed"), replay);
        assert_eq!(to_bytes(body, 1024).await.unwrap().len(), JSON.len());
    }
}

fn route(store: impl Store) -> Router {
    let echo = async |json: Json<Value>| (StatusCode::CREATED, json);
    let layer = IdempotencyLayer::new(store, Scope::global());
    Router::new()
        .route("/", post(echo).layer(layer))
        .with_state(())
}

fn storage_key(n: u64) -> [u8; 32] {
    Sha256::digest(format!("0:6:global0:36:{n:036}")).into()
}

/// Four readers and one writer, as the store has. Each write is a transaction of its own.
struct StraightSqlite {
    reads: SqlitePool,
    writes: SqlitePool,
    read: SqlStr,
}

#[async_trait]
impl Contender for StraightSqlite {
    async fn serve(&self, n: u64, replay: bool) {
        let key = storage_key(n);
        let read = || sqlx::query(self.read.clone()).bind(&key[..]);
        let found = read().fetch_optional(&self.reads).await.unwrap();
        assert_eq!(found.is_some(), replay);
        if replay {
            return;
        }
        for (head, lease) in [(RUNNING, Some(LEASE)), (COMPLETED, None)] {
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap();
            let after = |wait: Duration| (now + wait).as_micros() as i64;
            let mut transaction = self.writes.begin_with("BEGIN IMMEDIATE").await.unwrap();
            read().fetch_optional(&mut *transaction).await.unwrap();
            let write = sqlx::query(include_str!("../src/store/sqlite/sql/write.sql"))
                .bind(&key[..])
                .bind(after(TTL))
                .bind(after(Duration::ZERO))
                .bind(lease.map(after))
                .bind(rand::random::<i64>())
                .bind(None::<i64>)
                .bind(None::<i64>)
                .bind(head);
            write.execute(&mut *transaction).await.unwrap();
            transaction.commit().await.unwrap();
        }
    }
}

/// A contender, how many keys it has served, and its rates for first requests and for replays.
struct Side {
    contender: Arc<dyn Contender>,
    keys: u64,
    rates: [Vec<f64>; 2],
}

impl Side {
    fn new(contender: impl Contender + 'static) -> Self {
        Self {
            contender: Arc::new(contender),
            keys: 0,
            rates: Default::default(),
        }
    }

    async fn round(&mut self, replay: bool) {
        let (keys, served, started) = (self.keys, Arc::new(AtomicU64::new(0)), Instant::now());
        let tasks = (0..TASKS).map(|_| {
            let (contender, served) = (self.contender.clone(), served.clone());
            tokio::spawn(async move {
                while started.elapsed() < ROUND {
                    let n = served.fetch_add(1, Relaxed);
                    contender
                        .serve(if replay { n % keys } else { keys + n }, replay)
                        .await;
                }
            })
        });
        join_all(tasks).await.into_iter().for_each(Result::unwrap);
        let served = served.load(Relaxed);
        self.keys += if replay { 0 } else { served };
        self.rates[usize::from(replay)].push(served as f64 / started.elapsed().as_secs_f64());
    }
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Prints the medians of both, and returns how many records the layer stored.
async fn compare(layer: Router, straight: StraightSqlite) -> u64 {
    let mut sides = [Side::new(layer), Side::new(straight)];
    for round in 0..=ROUNDS {
        for replay in [false, true] {
            for turn in 0..2 {
                sides[(round + turn) % 2].round(replay).await;
            }
        }
    }
    for (index, path) in ["First requests", "Replays"].into_iter().enumerate() {
        // The first round opens connections and prepares statements.
        let [ours, theirs] = sides.each_ref().map(|side| side.rates[index][1..].to_vec());
        let ratio = median(ours.iter().zip(&theirs).map(|(a, b)| a / b).collect());
        let (ours, theirs) = (median(ours), median(theirs));
        println!("{path}: layer {ours:.0}/s, sqlx pools {theirs:.0}/s; {ratio:.2}x");
    }
    sides[0].keys
}

async fn sqlite() {
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let [ours, theirs] = ["layer.db", "straight.db"].map(|name| folder.path().join(name));
    drop(SqliteStore::open(&theirs).await.unwrap());
    let pool = |path, size| {
        let options = SqliteConnectOptions::new().filename(path);
        let pool = SqlitePoolOptions::new()
            .max_connections(size)
            .test_before_acquire(false);
        pool.connect_lazy_with(options.synchronous(SqliteSynchronous::Extra))
    };
    let read = include_str!("../src/store/sqlite/sql/read.sql").replace("{keys}", "(?)");
    let straight = StraightSqlite {
        reads: pool(&theirs, 4),
        writes: pool(&theirs, 1),
        read: AssertSqlSafe(Arc::<str>::from(read)).into_sql_str(),
    };
    let layer = route(SqliteStore::open(&ours).await.unwrap());
    let records = compare(layer, straight).await;

    let size = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size";
    let size: u64 = sqlx::query_scalar(size)
        .fetch_one(&pool(&ours, 1))
        .await
        .unwrap();
    println!("{} bytes a record ({records} records)", size / records);
}

#[tokio::main]
async fn main() {
    // `cargo test --all-targets` runs this too, unoptimised and without the flag.
    if std::env::args().any(|argument| argument == "--bench") {
        sqlite().await;
    }
}
