//! The part to copy: a checkout that a retry resumes, wherever its last attempt stopped.

use axum::{
    Json, Router,
    extract::State,
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::post,
};
use serde::Deserialize;
use serde_json::json;
use tower_idempotency::{IdempotencyLayer, Once, StepError, Steps};

use crate::shop::{Payment, Shop};

pub(crate) fn routes(idempotent: IdempotencyLayer, shop: Shop) -> Router {
    Router::new()
        .route("/checkout", post(checkout).layer(idempotent.resumable()))
        .with_state(shop)
}

#[derive(Deserialize)]
struct Cart {
    mugs: u8,
}

/// A step whose result is in the record does not run again. Code outside steps runs every time.
async fn checkout(
    steps: Steps,
    State(shop): State<Shop>,
    Json(cart): Json<Cart>,
) -> Result<Response, Error> {
    // A crash inside `run` repeats it under the same key, so the order is saved under that key.
    // On PostgreSQL, `steps.transaction` needs no such column.
    let order = steps
        .run("order", async |step| {
            Ok::<_, Error>(shop.save_order(step.key(), cart.mugs).await?)
        })
        .await?;

    // The provider refuses a key whose parameters have changed, so they come from the recorded
    // order and not from today's prices. A decline is a result; only "no answer" is an `Err`.
    let payment = steps
        .run("charge", async |step| {
            Ok::<_, Error>(shop.charge(step.key(), &order).await?)
        })
        .await?;
    let Payment::Charged(charge) = payment else {
        return Ok((StatusCode::PAYMENT_REQUIRED, "the card was declined").into_response());
    };

    // The mail service takes no key, and a missing receipt is better than two.
    let receipt = steps
        .once("receipt", async |_| {
            Ok::<_, Error>(shop.send_receipt(&order).await?)
        })
        .await?;

    let mailed = receipt == Once::Done(());
    let body = json!({ "order": order.id, "charge": charge, "mailed": mailed });
    Ok((StatusCode::CREATED, Json(body)).into_response())
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Step(#[from] StepError),
    #[error(transparent)]
    Database(#[from] sqlx::Error),
    #[error(transparent)]
    Provider(#[from] reqwest::Error),
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        if let Self::Step(error) = self {
            return error.into_response();
        }
        // After a 5xx the recorded steps stay, and the next retry resumes at once.
        tracing::warn!(error = %self, "a checkout was interrupted");
        (StatusCode::SERVICE_UNAVAILABLE, "retry with the same key").into_response()
    }
}
