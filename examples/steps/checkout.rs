//! The part to copy: a checkout that a retry or a resumer finishes, wherever its last attempt stopped.

use axum::{
    Json, Router,
    extract::State,
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::post,
};
use serde_json::json;
use tower_idempotency::{Idempotency, IdempotencyLayer, Once, Steps};

use crate::shop::{Cart, Error, Payment, Shop};

pub(crate) fn routes(idempotent: IdempotencyLayer, shop: Shop) -> Router {
    Router::new()
        .route("/checkout", post(checkout).layer(idempotent.resumable()))
        .with_state(shop)
}

enum Sale {
    Ordered(i64),
    Unavailable,
    Declined,
    Undone,
}

/// A step whose result is in the record does not run again. Code outside steps runs every time, so
/// it must not look at anything that can change, such as the stock.
async fn checkout(
    steps: Steps,
    idempotency: Idempotency,
    State(shop): State<Shop>,
    Json(cart): Json<Cart>,
) -> Result<Response, Error> {
    // It names this checkout, in every attempt, in the shop's tables and at the provider.
    let reference = idempotency.downstream_key();
    let sale = match sell(&steps, &shop, &reference, &cart).await {
        // Without this arm, a checkout that is resumed too late waits for an operator.
        Err(Error::Step(error)) if error.is_overdue() => undo(&steps, &shop, &reference).await?,
        other => other?,
    };
    let order = match sale {
        Sale::Ordered(order) => order,
        Sale::Unavailable => return Ok((StatusCode::GONE, "not available").into_response()),
        Sale::Declined => return Ok((StatusCode::PAYMENT_REQUIRED, "declined").into_response()),
        Sale::Undone => return Ok((StatusCode::FAILED_DEPENDENCY, "not charged").into_response()),
    };

    // The mail service takes no key, and a missing receipt is better than two.
    let receipt = steps.once("receipt", async |_| shop.send_receipt(order).await);
    let mailed = match receipt.await {
        // The order stands, however late it is.
        Err(Error::Step(error)) if error.is_overdue() => false,
        other => other? == Once::Done(()),
    };
    let body = json!({ "order": order, "mailed": mailed });
    Ok((StatusCode::CREATED, Json(body)).into_response())
}

/// A crash inside `run` repeats it, so each of the shop's writes is safe to repeat for one reference.
/// On PostgreSQL, `steps.transaction_on` would make them happen once.
async fn sell(steps: &Steps, shop: &Shop, reference: &str, cart: &Cart) -> Result<Sale, Error> {
    let reserve = steps.run("reserve", async |_| shop.reserve(reference, cart).await);
    let Some(cents) = reserve.await? else {
        return Ok(Sale::Unavailable);
    };

    // The provider refuses a key whose parameters have changed, so the price comes from the last
    // step. A decline is a result. An `Err` is "no answer": the card may be charged, so the stock stays.
    let charge = steps.run("charge", async |step| {
        shop.charge(step.key(), reference, &cart.card, cents).await
    });
    if let Payment::Declined = charge.await? {
        (steps.run("free", async |_| shop.free_unless_ordered(reference).await)).await?;
        return Ok(Sale::Declined);
    }

    let order = steps.run("order", async |_| shop.order(reference).await);
    Ok(order.await?.map_or(Sale::Undone, Sale::Ordered))
}

/// It may follow any number of steps, or none.
async fn undo(steps: &Steps, shop: &Shop, reference: &str) -> Result<Sale, Error> {
    let undo = steps.undo();
    // The order may have been written just before a crash, and then there is nothing to undo.
    let free = undo.run("free", async |_| shop.free_unless_ordered(reference).await);
    if let Some(order) = free.await? {
        return Ok(Sale::Ordered(order));
    }
    // The provider has forgotten the charge's key. It finds the charge by its reference, and
    // refuses one that is still on its way.
    (undo.run("void", async |step| shop.void(step.key(), reference).await)).await?;
    Ok(Sale::Undone)
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        if let Self::Step(error) = self {
            return error.into_response();
        }
        // After a 5xx the recorded steps stay, and the next retry resumes at once.
        tracing::info!(error = %self, "a checkout was interrupted");
        (StatusCode::SERVICE_UNAVAILABLE, "retry with the same key").into_response()
    }
}
