//! A database with orders, and requests whose steps the test runs itself.

use std::{
    sync::{Arc, LazyLock, Mutex},
    time::Duration,
};

use axum::{Router, body::Body, extract::Request, http::StatusCode, routing::post};
use sqlx::{AssertSqlSafe, PgPool};
use test_servers::{PgBouncer, PoolMode, Postgres};
use tokio::{sync::oneshot, task::JoinHandle};
use tower::{BoxError, ServiceExt};
use tower_idempotency::{
    IdempotencyLayer, PostgresStore, Scope, Step, StepResult, Steps,
    store::{Entry, Filter, StoreAdmin},
};

use crate::session::{Driver, Session};

pub(crate) static SERVER: LazyLock<Postgres> = LazyLock::new(Postgres::start_with_quick_logins);

pub(crate) struct Shop {
    /// The way in for the store and the drivers.
    pub(crate) url: String,
    pub(crate) store: PostgresStore,
    /// The test's own way in.
    pool: PgPool,
    pooler: Option<PgBouncer>,
    driver: Driver,
    level: &'static str,
}

/// A request whose handler has started, and waits to be told its answer.
pub(crate) struct Attempt {
    pub(crate) steps: Steps,
    end: oneshot::Sender<StatusCode>,
    answer: JoinHandle<Answer>,
}

/// The status, and the body.
pub(crate) type Answer = (u16, String);

impl Shop {
    pub(crate) async fn open() -> Self {
        let direct = SERVER.create_database();
        let pooler = PoolMode::of_this_run().map(|mode| PgBouncer::start(&SERVER, mode, 5));
        let url = (pooler.as_ref()).map_or(direct.clone(), |pooler| pooler.reroute(&direct));
        let store = PostgresStore::connect(&url).await.unwrap();
        let shop = Self {
            url,
            store,
            pool: PgPool::connect_lazy(&direct).unwrap(),
            pooler,
            driver: Driver::Sqlx,
            level: "READ COMMITTED",
        };
        shop.execute("CREATE TABLE orders (name text)").await;
        shop
    }

    /// The port in [`url`](Self::url).
    pub(crate) fn port(&self) -> u16 {
        self.pooler.as_ref().map_or(SERVER.port(), PgBouncer::port)
    }

    /// Runs `test` with each driver at each isolation level, on empty tables.
    pub(crate) async fn in_every_way(mut self, test: impl AsyncFn(&Self)) {
        for driver in [
            Driver::Sqlx,
            Driver::TokioPostgres,
            Driver::Diesel,
            Driver::SeaOrm,
        ] {
            // diesel-async prepares statements outside any transaction as it connects.
            if let (Driver::Diesel, Some(PoolMode::Transaction)) = (driver, PoolMode::of_this_run())
            {
                continue;
            }
            for level in ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"] {
                println!("{driver:?}, {level}");
                (self.driver, self.level) = (driver, level);
                test(&self).await;
                self.execute("DELETE FROM orders; DELETE FROM idempotency_records")
                    .await;
            }
        }
    }

    /// The layer of one more process. Its leases lapse only when the test says so.
    pub(crate) fn layer(&self) -> IdempotencyLayer {
        let layer = IdempotencyLayer::new(self.store.clone(), Scope::global());
        let minute = Duration::from_secs(60);
        layer
            .resumable()
            .lock_timeout(60 * minute)
            .store_timeout(minute)
    }

    pub(crate) async fn attempt(&self) -> Attempt {
        send(self.layer())
            .await
            .unwrap_or_else(|answer| panic!("{answer:?}"))
    }

    /// The answer to a request whose handler must not start.
    pub(crate) async fn answer(&self) -> Answer {
        send(self.layer()).await.err().expect("no run")
    }

    pub(crate) async fn let_the_lease_lapse(&self) {
        self.execute("UPDATE idempotency_records SET lease_end = now()")
            .await;
    }

    /// What an operator sees of the only record.
    pub(crate) async fn record(&self) -> Entry {
        let page = self.store.list(&Filter::new(), None).await.unwrap();
        let [entry] = page.entries.try_into().unwrap();
        entry
    }

    /// How many entries the store has, whatever their rows say.
    pub(crate) async fn entries(&self) -> String {
        self.select("SELECT count(*) FROM idempotency_records_entries")
            .await
    }

    /// A transaction that has written an order, and so has its snapshot.
    pub(crate) async fn write(&self, name: &str) -> Result<Session, BoxError> {
        let mut session = Session::begin(self.driver, &self.url, self.level).await?;
        session
            .execute(&format!("INSERT INTO orders VALUES ('{name}')"))
            .await?;
        Ok(session)
    }

    /// The whole step `order`, which gives the name of the order that counts.
    pub(crate) async fn order(&self, attempt: &Attempt, name: &str) -> String {
        let work = async |step| commit(self.write(name).await?, &step, name).await;
        attempt.steps.transaction("order", work).await.unwrap()
    }

    pub(crate) async fn orders(&self) -> String {
        self.select("SELECT coalesce(string_agg(name, ' ' ORDER BY name), '') FROM orders")
            .await
    }

    pub(crate) async fn execute(&self, sql: &str) {
        sqlx::raw_sql(AssertSqlSafe(sql))
            .execute(&self.pool)
            .await
            .unwrap();
    }

    pub(crate) async fn select(&self, query: &str) -> String {
        let text = sqlx::query_scalar(AssertSqlSafe(format!("SELECT ({query})::text")));
        text.fetch_one(&self.pool).await.unwrap()
    }

    pub(crate) async fn until(&self, condition: &str) {
        let holds = async {
            while self.select(condition).await != "true" {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(60), holds)
            .await
            .expect(condition);
    }
}

pub(crate) async fn commit(
    mut session: Session,
    step: &Step,
    name: &str,
) -> Result<StepResult<String>, BoxError> {
    let result = step.result(name.to_owned())?;
    session.record(&result).await?;
    session.execute("COMMIT").await?;
    Ok(result)
}

/// Returns when the handler has started, or with the answer if it does not.
pub(crate) async fn send(layer: IdempotencyLayer) -> Result<Attempt, Answer> {
    let ((start, started), (end, ended)) = (oneshot::channel(), oneshot::channel());
    let channels = Arc::new(Mutex::new(Some((start, ended))));
    let handler = async move |steps: Steps| {
        let (start, ended) = channels.lock().unwrap().take().unwrap();
        start.send(steps).unwrap();
        ended.await.unwrap_or(StatusCode::BAD_GATEWAY)
    };
    let app = Router::new().route("/", post(handler).layer(layer));
    let answer = tokio::spawn(async move {
        let request = Request::post("/")
            .header("idempotency-key", "k")
            .body(Body::empty());
        let (head, body) = app.oneshot(request.unwrap()).await.unwrap().into_parts();
        let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();
        (
            head.status.as_u16(),
            String::from_utf8(body.into()).unwrap(),
        )
    });
    match started.await {
        Ok(steps) => Ok(Attempt { steps, end, answer }),
        Err(_) => Err(answer.await.unwrap()),
    }
}

impl Attempt {
    /// Has the handler answer with `status`, and returns the status that the client gets.
    pub(crate) async fn end(self, status: u16) -> u16 {
        self.end.send(status.try_into().unwrap()).unwrap();
        self.answer.await.unwrap().0
    }
}
