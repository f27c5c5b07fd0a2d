//! What the handler calls: the shop's database, a payment provider and a mail service.

use std::{path::Path, time::Duration};

use reqwest::{Client, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::json;
use sqlx::{SqlitePool, sqlite::SqliteConnectOptions};
use tower::BoxError;

const CENTS_PER_MUG: i64 = 1250;

const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS orders (
        id       INTEGER PRIMARY KEY,
        step_key TEXT NOT NULL UNIQUE,
        cents    INTEGER NOT NULL
    )";

#[derive(Clone)]
pub(crate) struct Shop {
    database: SqlitePool,
    http: Client,
    provider: String,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Order {
    pub(crate) id: i64,
    cents: i64,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Payment {
    Charged(String),
    Declined,
}

impl Shop {
    pub(crate) async fn open(folder: &Path, provider: &str) -> Result<Self, BoxError> {
        let file = SqliteConnectOptions::new().filename(folder.join("orders.db"));
        let database = SqlitePool::connect_with(file.create_if_missing(true)).await?;
        sqlx::query(SCHEMA).execute(&database).await?;
        let http = Client::builder()
            .no_proxy()
            .timeout(Duration::from_secs(30));
        Ok(Self {
            database,
            http: http.build()?,
            provider: provider.to_owned(),
        })
    }

    /// Saving again under the same key returns the first order, at its first price.
    pub(crate) async fn save_order(&self, key: &str, mugs: u8) -> sqlx::Result<Order> {
        sqlx::query("INSERT INTO orders (step_key, cents) VALUES (?, ?) ON CONFLICT DO NOTHING")
            .bind(key)
            .bind(i64::from(mugs) * CENTS_PER_MUG)
            .execute(&self.database)
            .await?;
        let (id, cents) = sqlx::query_as("SELECT id, cents FROM orders WHERE step_key = ?")
            .bind(key)
            .fetch_one(&self.database)
            .await?;
        println!("saves order {id}");
        Ok(Order { id, cents })
    }

    pub(crate) async fn charge(&self, key: &str, order: &Order) -> reqwest::Result<Payment> {
        println!("asks for the charge of order {}, under key {key}", order.id);
        let response = (self.http.post(format!("{}/charges", self.provider)))
            .header("idempotency-key", key)
            .json(&json!({ "order": order.id, "cents": order.cents }))
            .send()
            .await?;
        if response.status() == StatusCode::PAYMENT_REQUIRED {
            return Ok(Payment::Declined);
        }
        Ok(Payment::Charged(response.error_for_status()?.text().await?))
    }

    pub(crate) async fn send_receipt(&self, order: &Order) -> reqwest::Result<()> {
        let request = self.http.post(format!("{}/receipts", self.provider));
        let response = request.json(&order.id).send().await?;
        response.error_for_status().map(drop)
    }

    pub(crate) async fn count_orders(&self) -> sqlx::Result<i64> {
        let count = sqlx::query_scalar("SELECT count(*) FROM orders");
        count.fetch_one(&self.database).await
    }
}
