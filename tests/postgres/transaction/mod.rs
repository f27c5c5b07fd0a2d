//! The request transaction, through the layer. `pooler` runs these tests again through PgBouncer.

mod commits;
mod concurrency;
mod folding;
mod outcomes;
mod rivals;
mod roles;
mod silence;
mod wiring;
mod wrapper;

use std::sync::{
    Arc,
    atomic::{AtomicU32, Ordering::SeqCst},
};

use axum::{
    Router,
    body::{Body, to_bytes},
    handler::Handler,
    http::{Request, StatusCode},
    middleware::map_request,
    routing::any,
};
use sqlx::PgPool;
use test_servers::{PgBouncer, PoolMode, Proxy};
use tower::ServiceExt;
use tower_idempotency::{
    IdempotencyLayer, Isolation, PostgresStore, Scope, Transaction,
    store::{Entry, Filter, StoreAdmin},
};

use crate::{SERVER, execute, select, sql::HOUR};

const LEVELS: [Isolation; 3] = [
    Isolation::ReadCommitted,
    Isolation::RepeatableRead,
    Isolation::Serializable,
];

/// A database with a table `entries`, and a count of handler starts.
#[derive(Clone)]
pub(crate) struct Books {
    /// The store's way in.
    url: String,
    pub(crate) store: PostgresStore,
    /// The test's own way in, which is not the store's pool.
    pub(crate) pool: PgPool,
    starts: Arc<AtomicU32>,
    pooler: Option<Arc<PgBouncer>>,
}

impl Books {
    pub(crate) async fn new() -> Self {
        Self::in_database(SERVER.create_database()).await
    }

    async fn in_database(direct: String) -> Self {
        // Room for the pool's ten transactions, but not also for the store's ten connections.
        let pooler = PoolMode::of_this_run().map(|mode| PgBouncer::start(&SERVER, mode, 12));
        let url = (pooler.as_ref()).map_or(direct.clone(), |pooler| pooler.reroute(&direct));
        let store = PostgresStore::connect(&url).await.unwrap();
        Self {
            url,
            pooler: pooler.map(Arc::new),
            ..Self::with_store(store, &direct).await
        }
    }

    pub(crate) async fn with_store(store: PostgresStore, url: &str) -> Self {
        let pool = PgPool::connect_lazy(url).unwrap();
        execute(&pool, "CREATE TABLE entries (id serial)").await;
        Self {
            url: url.to_owned(),
            store,
            pool,
            starts: Arc::default(),
            pooler: None,
        }
    }

    /// Replaces the store with one that connects through a proxy.
    async fn add_a_proxy(&mut self) -> Proxy {
        let proxy = Proxy::start(self.pooler.as_ref().map_or(SERVER.port(), |it| it.port()));
        let store = PostgresStore::connect(proxy.reroute(&self.url)).await;
        self.store = store.unwrap();
        proxy
    }

    /// A layer that no timeout disturbs, however busy the machine.
    pub(crate) fn layer(&self) -> IdempotencyLayer {
        IdempotencyLayer::new(self.store.clone(), Scope::global())
            .transaction(Isolation::default())
            .lock_timeout(HOUR)
            .store_timeout(HOUR)
    }

    pub(crate) fn app<T: 'static>(
        &self,
        layer: IdempotencyLayer,
        handler: impl Handler<T, ()>,
    ) -> Router {
        let starts = Arc::clone(&self.starts);
        let count = map_request(move |request: Request<Body>| {
            starts.fetch_add(1, SeqCst);
            async { request }
        });
        let app = Router::new().route("/", any(handler));
        app.layer(count).layer(layer)
    }

    /// How often a handler started, and how many entries are committed.
    pub(crate) async fn starts_and_entries(&self) -> (u32, u32) {
        let entries = select(&self.pool, "SELECT count(*) FROM entries").await;
        (self.starts.load(SeqCst), entries.parse().unwrap())
    }

    /// Notes in `responses` each entry that the store gains, since a response does not stay one.
    async fn note_responses(&self) {
        let note = "CREATE TABLE responses ();
            CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql
                AS 'BEGIN INSERT INTO responses DEFAULT VALUES; RETURN NULL; END';
            CREATE TRIGGER noted AFTER INSERT ON idempotency_records_entries
                FOR EACH ROW EXECUTE FUNCTION note()";
        execute(&self.pool, note).await;
    }

    /// Checks that one transaction wrote the only entry and the only [response](Self::note_responses).
    async fn assert_committed_together(&self) {
        let writers = "SELECT r.xmin = e.xmin FROM responses r, entries e";
        assert_eq!(select(&self.pool, writers).await, "true");
    }

    /// How many committed responses have yet to be folded into their heads.
    pub(crate) async fn unfolded(&self) -> u32 {
        let count = select(
            &self.pool,
            "SELECT count(*) FROM idempotency_records_entries",
        );
        count.await.parse().unwrap()
    }

    /// What an operator sees of the only record.
    async fn record(&self) -> Entry {
        let page = self.store.list(&Filter::new(), None).await.unwrap();
        let [entry] = page.entries.try_into().unwrap();
        entry
    }

    async fn sessions_where(&self, condition: &str) -> u32 {
        let query = format!(
            "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND {condition}"
        );
        select(&self.pool, &query).await.parse().unwrap()
    }

    async fn assert_no_open_transaction(&self) {
        let open = "state LIKE 'idle in transaction%'";
        assert_eq!(self.sessions_where(open).await, 0);
    }
}

/// Adds an entry, and returns its id.
pub(crate) async fn insert(transaction: &mut Transaction) -> String {
    let insert = sqlx::query_scalar("INSERT INTO entries DEFAULT VALUES RETURNING id::text");
    let mut connection = transaction.connection().await.unwrap();
    insert.fetch_one(&mut *connection).await.unwrap()
}

async fn run(transaction: &mut Transaction, sql: &'static str) -> sqlx::Result<()> {
    let mut connection = transaction.connection().await?;
    sqlx::query(sql).execute(&mut *connection).await.map(drop)
}

pub(crate) async fn create(mut transaction: Transaction) -> (StatusCode, String) {
    (StatusCode::CREATED, insert(&mut transaction).await)
}

fn request(key: Option<&str>) -> Request<Body> {
    let request = Request::post("/");
    let request = key
        .into_iter()
        .fold(request, |r, key| r.header("idempotency-key", key));
    request.body(Body::empty()).unwrap()
}

/// The status, then the problem's code or else the body, then `replayed` if it was.
async fn answer(app: &Router, request: Request<Body>) -> String {
    let (head, body) = app.clone().oneshot(request).await.unwrap().into_parts();
    let body = to_bytes(body, usize::MAX).await.unwrap();
    let problem = serde_json::from_slice::<serde_json::Value>(&body).unwrap_or_default();
    let text = problem["code"]
        .as_str()
        .unwrap_or(str::from_utf8(&body).unwrap());
    let replayed = head.headers.contains_key("idempotency-replayed");
    let words = [
        head.status.as_str(),
        text,
        if replayed { "replayed" } else { "" },
    ];
    let words: Vec<_> = words.into_iter().filter(|word| !word.is_empty()).collect();
    words.join(" ")
}

pub(crate) async fn send(app: &Router, key: &str) -> String {
    answer(app, request(Some(key))).await
}

/// Sends from a task of its own, as a client that does not wait.
fn spawn(app: &Router, key: &'static str) -> tokio::task::JoinHandle<String> {
    let app = app.clone();
    tokio::spawn(async move { send(&app, key).await })
}
