//! The handler: an order, a charge and a receipt, with a point between any two things that it does.

use std::{sync::Arc, time::Duration};

use axum::{
    Json,
    extract::State,
    http::StatusCode,
    response::{IntoResponse, Response},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use sqlx::{AssertSqlSafe, PgPool};
use tower_idempotency::{IDEMPOTENCY_KEY, Idempotency, Once, Step, StepError, StepResult, Steps};

use crate::point::{Arrival, Direction, Point};

pub(crate) struct Shop {
    /// The store's database, if that is PostgreSQL. Otherwise the provider keeps the orders.
    pub(crate) orders: Option<PgPool>,
    pub(crate) http: reqwest::Client,
    pub(crate) provider: String,
    pub(crate) director: Option<String>,
}

/// Each checkout has an amount of its own, by which its side effects are found.
#[derive(Deserialize)]
pub(crate) struct Cart {
    amount: u64,
    #[serde(default)]
    work_ms: u64,
}

struct Attempt<'a> {
    shop: &'a Shop,
    cart: Cart,
    number: u32,
}

pub(crate) async fn checkout(
    steps: Steps,
    idempotency: Idempotency,
    State(shop): State<Arc<Shop>>,
    Json(cart): Json<Cart>,
) -> Result<(StatusCode, Json<Value>), Error> {
    let attempt = Attempt {
        shop: &shop,
        cart,
        number: idempotency.attempt(),
    };
    if attempt.number > 1 {
        attempt.call::<()>("resumptions", None, None).await?;
    }

    attempt.pass(Point::BeforeOrder).await?;
    let order = match &shop.orders {
        Some(pool) => (steps.transaction("order", |step| attempt.insert_order(step, pool))).await?,
        None => steps.run("order", |step| attempt.send_order(step)).await?,
    };
    attempt.pass(Point::AfterOrder).await?;
    let charge = (steps.run("charge", |step| attempt.charge(step, order))).await?;
    attempt.pass(Point::AfterCharge).await?;
    let receipt = steps.once("receipt", |_| attempt.mail(order)).await?;
    attempt.pass(Point::AfterReceipt).await?;

    let body = json!({ "order": order, "charge": charge, "mailed": receipt == Once::Done(()) });
    Ok((StatusCode::CREATED, Json(body)))
}

impl Attempt<'_> {
    async fn insert_order(&self, step: Step, pool: &PgPool) -> Result<StepResult<u64>, Error> {
        self.pass(Point::OrderStarted).await?;
        let mut transaction = pool.begin().await?;
        let id: i64 = sqlx::query_scalar("INSERT INTO orders (amount) VALUES ($1) RETURNING id")
            .bind(self.cart.amount.cast_signed())
            .fetch_one(&mut *transaction)
            .await?;
        self.pass(Point::OrderWritten).await?;
        let result = step.result(id.cast_unsigned())?;
        let statement = sqlx::query(AssertSqlSafe(result.sql())).bind(result.parameter());
        statement.execute(&mut *transaction).await?;
        self.pass(Point::OrderUncommitted).await?;
        transaction.commit().await?;
        self.pass(Point::OrderCommitted).await?;
        Ok(result)
    }

    async fn send_order(&self, step: Step) -> Result<u64, Error> {
        self.pass(Point::OrderStarted).await?;
        let id = self.call("orders", Some(step.key()), None).await?;
        self.pass(Point::OrderWritten).await?;
        Ok(id)
    }

    async fn charge(&self, step: Step, order: u64) -> Result<u64, Error> {
        self.pass(Point::ChargeStarted).await?;
        let id = self.call("charges", Some(step.key()), Some(order)).await?;
        self.pass(Point::ChargeMade).await?;
        Ok(id)
    }

    async fn mail(&self, order: u64) -> Result<(), Error> {
        self.pass(Point::ReceiptStarted).await?;
        self.call::<()>("receipts", None, Some(order)).await?;
        self.pass(Point::ReceiptSent).await
    }

    async fn call<T: DeserializeOwned>(
        &self,
        path: &str,
        key: Option<&str>,
        order: Option<u64>,
    ) -> reqwest::Result<T> {
        let Shop { http, provider, .. } = self.shop;
        let parameters = json!({ "amount": self.cart.amount, "order": order });
        let mut request = http.post(format!("{provider}/{path}")).json(&parameters);
        if let Some(key) = key {
            request = request.header(IDEMPOTENCY_KEY, key);
        }
        request.send().await?.error_for_status()?.json().await
    }

    async fn pass(&self, point: Point) -> Result<(), Error> {
        let Some(director) = &self.shop.director else {
            self.work_at(point).await;
            return Ok(());
        };
        let arrival = Arrival {
            amount: self.cart.amount,
            attempt: self.number,
            point,
        };
        let asked = self.shop.http.post(director).json(&arrival).send().await?;
        match asked.json().await? {
            Direction::GoOn => Ok(()),
            Direction::Panic => panic!("directed to, at {point:?}"),
            Direction::Fail => Err(Error::Directed),
        }
    }

    /// Each attempt spends its time at another point, so that faults meet checkouts at all of them.
    async fn work_at(&self, point: Point) {
        let turn = self.cart.amount as usize + self.number as usize;
        if point == Point::ALL[turn % Point::ALL.len()] {
            tokio::time::sleep(Duration::from_millis(self.cart.work_ms)).await;
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Error {
    #[error(transparent)]
    Step(#[from] StepError),
    #[error(transparent)]
    Database(#[from] sqlx::Error),
    #[error(transparent)]
    Provider(#[from] reqwest::Error),
    #[error("directed to fail")]
    Directed,
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let status = match self {
            Self::Step(error) => return error.into_response(),
            Self::Provider(ref error) if error.is_status() => StatusCode::BAD_REQUEST,
            Self::Database(_) | Self::Provider(_) => StatusCode::SERVICE_UNAVAILABLE,
            Self::Directed => StatusCode::BAD_GATEWAY,
        };
        (status, self.to_string()).into_response()
    }
}
