//! What the handler calls: the shop's database, a payment provider and a mail service.

use std::{path::Path, time::Duration};

use reqwest::{Client, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::{SqlitePool, sqlite::SqliteConnectOptions};
use tower::BoxError;
use tower_idempotency::StepError;

const CENTS_PER_MUG: i64 = 1250;
const STOCK: i64 = 10;

/// A cart is in one checkout at most, so a retry under a new key cannot buy it again.
const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS checkouts (
        id        INTEGER PRIMARY KEY,
        reference TEXT NOT NULL UNIQUE,
        state     TEXT NOT NULL CHECK (state IN ('reserved', 'ordered', 'freed')),
        cart      INTEGER,
        mugs      INTEGER,
        cents     INTEGER
    );
    CREATE UNIQUE INDEX IF NOT EXISTS carts ON checkouts (cart) WHERE state <> 'freed'";

#[derive(Clone)]
pub(crate) struct Shop {
    database: SqlitePool,
    http: Client,
    provider: String,
}

#[derive(Deserialize)]
pub(crate) struct Cart {
    id: i64,
    mugs: u8,
    pub(crate) card: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Payment {
    Charged(String),
    Declined,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Step(#[from] StepError),
    #[error(transparent)]
    Database(#[from] sqlx::Error),
    #[error(transparent)]
    Provider(#[from] reqwest::Error),
}

impl Shop {
    pub(crate) async fn open(folder: &Path, provider: &str) -> Result<Self, BoxError> {
        let file = SqliteConnectOptions::new().filename(folder.join("orders.db"));
        let database = SqlitePool::connect_with(file.create_if_missing(true)).await?;
        sqlx::raw_sql(SCHEMA).execute(&database).await?;
        let http = Client::builder()
            .no_proxy()
            .timeout(Duration::from_secs(30));
        Ok(Self {
            database,
            http: http.build()?,
            provider: provider.to_owned(),
        })
    }

    /// The price, unless the mugs are sold out or another checkout has the cart.
    pub(crate) async fn reserve(&self, reference: &str, cart: &Cart) -> Result<Option<i64>, Error> {
        let reserve = "
            INSERT INTO checkouts (reference, state, cart, mugs, cents)
            SELECT $1, 'reserved', $2, $3, $3 * $4
            WHERE $3 + (SELECT total(mugs) FROM checkouts WHERE state <> 'freed') <= $5
            ON CONFLICT DO NOTHING";
        let reserve = sqlx::query(reserve).bind(reference).bind(cart.id);
        let reserve = reserve.bind(cart.mugs).bind(CENTS_PER_MUG).bind(STOCK);
        if reserve.execute(&self.database).await?.rows_affected() > 0 {
            println!("reserves {} mugs", cart.mugs);
        }
        let price = "SELECT cents FROM checkouts WHERE reference = $1 AND state <> 'freed'";
        self.number(price, reference).await
    }

    /// The order's id, unless the checkout has been undone.
    pub(crate) async fn order(&self, reference: &str) -> Result<Option<i64>, Error> {
        let order = "
            UPDATE checkouts SET state = 'ordered' WHERE reference = $1 AND state <> 'freed'
            RETURNING id";
        let order = self.number(order, reference).await?;
        Ok(order.inspect(|id| println!("saves order {id}")))
    }

    /// Frees what this checkout holds, and keeps it from reserving later. If it has an order instead,
    /// this gives its id.
    pub(crate) async fn free_unless_ordered(&self, reference: &str) -> Result<Option<i64>, Error> {
        let free = "
            INSERT INTO checkouts (reference, state) VALUES ($1, 'freed')
            ON CONFLICT (reference) DO UPDATE SET state = 'freed' WHERE state = 'reserved'
            RETURNING coalesce(mugs, 0)";
        if let Some(mugs) = self.number(free, reference).await? {
            println!("frees {mugs} mugs");
        }
        let order = "SELECT id FROM checkouts WHERE reference = $1 AND state = 'ordered'";
        self.number(order, reference).await
    }

    async fn number(&self, sql: &'static str, reference: &str) -> Result<Option<i64>, Error> {
        // To the statement's end, which is when SQLite commits it.
        let rows = sqlx::query_scalar(sql).bind(reference);
        Ok(rows.fetch_all(&self.database).await?.pop())
    }

    pub(crate) async fn charge(
        &self,
        key: &str,
        reference: &str,
        card: &str,
        cents: i64,
    ) -> Result<Payment, Error> {
        println!("asks for the charge, under key {key}");
        let response = (self.http.post(format!("{}/charges", self.provider)))
            .header("idempotency-key", key)
            .json(&json!({ "reference": reference, "card": card, "cents": cents }))
            .send()
            .await?;
        if response.status() == StatusCode::PAYMENT_REQUIRED {
            return Ok(Payment::Declined);
        }
        Ok(Payment::Charged(response.error_for_status()?.text().await?))
    }

    pub(crate) async fn void(&self, key: &str, reference: &str) -> Result<(), Error> {
        let request = self.http.post(format!("{}/voids", self.provider));
        let request = request.header("idempotency-key", key).json(reference);
        Ok(request.send().await?.error_for_status().map(drop)?)
    }

    pub(crate) async fn send_receipt(&self, order: i64) -> Result<(), Error> {
        let request = self.http.post(format!("{}/receipts", self.provider));
        let response = request.json(&order).send().await?;
        Ok(response.error_for_status().map(drop)?)
    }

    /// How many checkouts are in this state.
    pub(crate) async fn count(&self, state: &str) -> sqlx::Result<i64> {
        let count = sqlx::query_scalar("SELECT count(*) FROM checkouts WHERE state = $1");
        count.bind(state).fetch_one(&self.database).await
    }
}
