//! Requests through the layer, against the same statements sent straight through sqlx.
//!
//! ```sh
//! cargo bench --bench sql --features postgres,sqlite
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
use parking_lot::Mutex;
use serde_json::Value;
use sha2::{Digest, Sha256};
use sqlx::{
    AssertSqlSafe, Connection, PgConnection, PgPool, Row, SqlSafeStr, SqlStr, SqlitePool,
    postgres::PgPoolOptions,
    sqlite::{SqliteConnectOptions, SqlitePoolOptions, SqliteSynchronous},
};
use tokio::sync::Semaphore;
use tower::ServiceExt;
use tower_idempotency::{
    IdempotencyLayer, PostgresStore, Scope, SqliteStore, Store, store::async_trait,
};

const TASKS: usize = 64;
const ROUNDS: usize = 7;
const ROUND: Duration = Duration::from_millis(500);
const LEASE: Duration = Duration::from_secs(30);
const TTL: Duration = Duration::from_hours(24);

const JSON: &str = r#"{"amount":2000,"currency":"usd","customer":"cus_8f2a91c4d7e3","description":"Two tickets for the evening performance","metadata":{"order":"ord_55120","channel":"web"},"capture":true,"attempts":1}"#;

/// As long as what the layer stores for that response.
const STORED: [u8; JSON.len() + 44] = [b'x'; JSON.len() + 44];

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

/// The scoped key and the storage key of request `n`.
fn keys(n: u64) -> (Vec<u8>, [u8; 32]) {
    let scoped = format!("0:6:global0:36:{n:036}").into_bytes();
    let storage = Sha256::digest(&scoped).into();
    (scoped, storage)
}

/// Ten connections, as the store has.
struct StraightPostgres {
    connections: Connections,
    claim: SqlStr,
    complete: SqlStr,
}

enum Connections {
    /// The usual way. The pool pings a connection when it gets it back, but not before use.
    Pool(PgPool),
    /// The floor: no pings at all.
    Bare(Semaphore, Mutex<Vec<PgConnection>>),
}

impl Connections {
    fn pool(url: &str) -> Self {
        let options = PgPoolOptions::new().test_before_acquire(false);
        Self::Pool(options.connect_lazy(url).unwrap())
    }

    async fn bare(url: &str) -> Self {
        let connections = (0..10).map(async |_| PgConnection::connect(url).await.unwrap());
        Self::Bare(Semaphore::new(10), join_all(connections).await.into())
    }
}

impl StraightPostgres {
    fn new(connections: Connections) -> Self {
        let statement = |sql: &str| {
            let sql = sql
                .replace(
                    "{columns}",
                    include_str!("../src/store/postgres/sql/columns.sql"),
                )
                .replace("{open}", include_str!("../src/store/postgres/sql/open.sql"))
                .replace("{response}", "r.response")
                .replace("{format}", "1")
                .replace("{stale_steps}", "");
            AssertSqlSafe(Arc::<str>::from(sql)).into_sql_str()
        };
        Self {
            connections,
            claim: statement(include_str!("../src/store/postgres/sql/claim.sql")),
            complete: statement(include_str!("../src/store/postgres/sql/complete.sql")),
        }
    }

    async fn send(&self, connection: &mut PgConnection, n: u64, replay: bool) {
        let ((scoped, key), owner) = (keys(n), rand::random::<[u8; 16]>());
        let start = |sql: &SqlStr| sqlx::query(sql.clone()).bind(key).bind(owner);
        let claim = start(&self.claim).bind(LEASE).bind(TTL);
        let claim = claim.bind([1u8; 33]).bind(scoped);
        let row = claim.fetch_one(&mut *connection).await.unwrap();
        assert_eq!(row.get::<Option<&[u8]>, _>("response").is_some(), replay);
        if !replay {
            let complete = start(&self.complete).bind(TTL).bind(STORED);
            let result = complete.execute(connection).await.unwrap();
            assert_eq!(result.rows_affected(), 1);
        }
    }
}

#[async_trait]
impl Contender for StraightPostgres {
    async fn serve(&self, n: u64, replay: bool) {
        match &self.connections {
            Connections::Pool(pool) => {
                let mut connection = pool.acquire().await.unwrap();
                self.send(&mut connection, n, replay).await;
            }
            Connections::Bare(permits, idle) => {
                let _permit = permits.acquire().await;
                let mut connection = idle.lock().pop().unwrap();
                self.send(&mut connection, n, replay).await;
                idle.lock().push(connection);
            }
        }
    }
}

/// Four readers and one writer, as the store has. Each write is a transaction of its own.
struct StraightSqlite {
    reads: SqlitePool,
    writes: SqlitePool,
}

#[async_trait]
impl Contender for StraightSqlite {
    async fn serve(&self, n: u64, replay: bool) {
        let ((scoped, key), owner) = (keys(n), rand::random::<[u8; 16]>());
        let read = || sqlx::query(include_str!("../src/store/sqlite/sql/read.sql")).bind(&key[..]);
        let found = read().fetch_optional(&self.reads).await.unwrap();
        assert_eq!(found.is_some(), replay);
        if replay {
            return;
        }
        for response in [None, Some(&STORED[..])] {
            let now = SystemTime::UNIX_EPOCH.elapsed().unwrap();
            let after = |wait: Duration| (now + wait).as_micros() as i64;
            let mut transaction = self.writes.begin_with("BEGIN IMMEDIATE").await.unwrap();
            read().fetch_optional(&mut *transaction).await.unwrap();
            let write = sqlx::query(include_str!("../src/store/sqlite/sql/write.sql"))
                .bind(&key[..])
                .bind(1)
                .bind(after(TTL))
                .bind(1)
                .bind(after(Duration::ZERO))
                .bind(response.is_none().then(|| after(LEASE)))
                .bind(&[1u8; 33][..])
                .bind(&owner[..])
                .bind(None::<&[u8]>)
                .bind(&b""[..])
                .bind(&scoped)
                .bind(response);
            write.execute(&mut *transaction).await.unwrap();
            transaction.commit().await.unwrap();
        }
    }
}

/// A contender, how many keys it has served, and its rates for first requests and for replays.
struct Side {
    name: &'static str,
    contender: Arc<dyn Contender>,
    keys: u64,
    rates: [Vec<f64>; 2],
}

impl Side {
    fn new(name: &'static str, contender: impl Contender + 'static) -> Self {
        Self {
            name,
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

/// Prints the medians against each baseline, and returns how many records the layer stored.
async fn compare(store: &str, layer: Router, baselines: Vec<Side>) -> u64 {
    let mut sides = vec![Side::new("layer", layer)];
    sides.extend(baselines);
    let count = sides.len();
    for round in 0..=ROUNDS {
        for replay in [false, true] {
            for turn in 0..count {
                sides[(round + turn) % count].round(replay).await;
            }
        }
    }
    for baseline in &sides[1..] {
        for (index, path) in ["first request", "replay"].into_iter().enumerate() {
            // The first round opens connections and prepares statements.
            let [ours, theirs] = [&sides[0], baseline].map(|side| side.rates[index][1..].to_vec());
            let ratio = median(ours.iter().zip(&theirs).map(|(a, b)| a / b).collect());
            let (ours, theirs, name) = (median(ours), median(theirs), baseline.name);
            println!(
                "{store:10} {path:13} layer {ours:6.0}/s  {name:9} {theirs:6.0}/s {ratio:5.2}x"
            );
        }
    }
    sides[0].keys
}

async fn postgres() {
    let server = test_servers::Postgres::start_with(&["fsync=on", "shared_buffers=128MB"]);
    let [ours, pooled, bare] = [(); 3].map(|()| server.create_database());
    for url in [&pooled, &bare] {
        server.psql(url, &PostgresStore::builder().schema().unwrap());
    }
    let baselines = vec![
        Side::new(
            "sqlx pool",
            StraightPostgres::new(Connections::pool(&pooled)),
        ),
        Side::new(
            "sqlx bare",
            StraightPostgres::new(Connections::bare(&bare).await),
        ),
    ];
    let layer = route(PostgresStore::connect(&ours).await.unwrap());
    let records = compare("PostgreSQL", layer, baselines).await;

    let size = "SELECT pg_total_relation_size('idempotency_records') \
        + pg_total_relation_size('idempotency_records_leases')";
    let each = || server.psql(&ours, size).parse::<u64>().unwrap() / records;
    let before = each();
    server.psql(&ours, "VACUUM FULL");
    println!(
        "PostgreSQL {before} bytes a record, {} after VACUUM FULL ({records} records)",
        each()
    );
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
    let straight = StraightSqlite {
        reads: pool(&theirs, 4),
        writes: pool(&theirs, 1),
    };
    let layer = route(SqliteStore::open(&ours).await.unwrap());
    let records = compare("SQLite", layer, vec![Side::new("sqlx pool", straight)]).await;

    let size = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size";
    let size: u64 = sqlx::query_scalar(size)
        .fetch_one(&pool(&ours, 1))
        .await
        .unwrap();
    println!(
        "SQLite     {} bytes a record ({records} records)",
        size / records
    );
}

#[tokio::main]
async fn main() {
    // `cargo test --all-targets` runs this too, unoptimised and without the flag.
    if std::env::args().any(|argument| argument == "--bench") {
        postgres().await;
        sqlite().await;
    }
}
