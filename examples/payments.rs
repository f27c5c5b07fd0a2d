//! A payments API that charges once, however often a request is retried.
//!
//! ```sh
//! cargo run --example payments
//! redis-server --appendonly yes --appendfsync always &
//! cargo run --example payments --features redis -- --store redis://127.0.0.1
//! ```

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    BoxError, Extension, Json, Router,
    extract::{Request, State},
    http::{StatusCode, header::AUTHORIZATION},
    middleware::{Next, from_fn},
    response::Response,
    routing::post,
};
use clap::Parser;
use serde::Deserialize;
use serde_json::{Value, json};
use tower_idempotency::{IdempotencyLayer, Scope, store};

#[derive(Parser)]
struct Args {
    /// The address to serve on.
    #[arg(long, default_value = "127.0.0.1:3000")]
    listen: SocketAddr,
    /// `memory`, or a redis://, postgres:// or sqlite: URL with the feature of that name.
    #[arg(long, default_value = "memory")]
    store: String,
}

#[derive(Clone)]
struct Principal {
    user: String,
    is_live: bool,
}

#[derive(Deserialize)]
struct Payment {
    amount: u64,
    currency: String,
    card: Option<String>,
}

type Charges = Arc<Mutex<Vec<Value>>>;

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let args = Args::parse();
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .init();

    // Everyone in a scope can get each other's responses, so a live request must not share one with a test.
    let principal = Scope::user(|request| {
        let Principal { user, is_live } = request.extensions.get()?;
        Some(if *is_live {
            format!("live/{user}")
        } else {
            format!("test/{user}")
        })
    });
    let url = if args.store == "memory" {
        "memory:"
    } else {
        &args.store
    };
    let idempotent = IdempotencyLayer::new(store::connect(url).await?, principal);
    // Authentication is added last, so it runs first: a replay skips everything inside the layer.
    let payments = post(charge)
        .route_layer(idempotent.clone())
        .route_layer(from_fn(authenticate));
    let app = Router::new()
        .route("/payments", payments.get(list))
        .with_state(Charges::default());

    let listener = tokio::net::TcpListener::bind(args.listen).await?;
    print_tour(listener.local_addr()?);
    // At SIGTERM or Ctrl-C it waits for running charges, even those whose client has hung up.
    idempotent.serve(listener, app).await?;
    println!("Drained.");
    Ok(())
}

/// Stands in for real authentication: the token is the user's name, after `test_` in test mode.
async fn authenticate(mut request: Request, next: Next) -> Result<Response, StatusCode> {
    let header = request.headers().get(AUTHORIZATION);
    let token = header.and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    let token = token.ok_or(StatusCode::UNAUTHORIZED)?;
    let in_test_mode = token.strip_prefix("test_");
    let (user, is_live) = (
        in_test_mode.unwrap_or(token).to_owned(),
        in_test_mode.is_none(),
    );
    request.extensions_mut().insert(Principal { user, is_live });
    Ok(next.run(request).await)
}

async fn charge(
    State(charges): State<Charges>,
    Extension(Principal { user, .. }): Extension<Principal>,
    Json(payment): Json<Payment>,
) -> (StatusCode, Json<Value>) {
    // The card network takes its time.
    tokio::time::sleep(Duration::from_millis(300)).await;
    if payment.card.as_deref() == Some("declined") {
        return (
            StatusCode::PAYMENT_REQUIRED,
            Json(json!({ "error": "card_declined" })),
        );
    }
    let mut charges = charges.lock().unwrap();
    let (id, amount, currency) = (charges.len() + 1, payment.amount, payment.currency);
    let charge = json!({ "id": id, "user": user, "amount": amount, "currency": currency });
    charges.push(charge.clone());
    (StatusCode::CREATED, Json(charge))
}

async fn list(State(charges): State<Charges>) -> Json<Vec<Value>> {
    Json(charges.lock().unwrap().clone())
}

fn print_tour(address: SocketAddr) {
    let url = format!("http://{address}/payments");
    let pay = |key: &str, body: &str| {
        format!(
            "curl -si -w '\\n' {url} -H 'Authorization: Bearer shop' -H 'Idempotency-Key: {key}' \
             -H 'Content-Type: application/json' -d '{body}'"
        )
    };
    let first = pay("order-1", r#"{"amount":2000,"currency":"usd"}"#);
    let changed = pay("order-1", r#"{"amount":9999,"currency":"usd"}"#);
    let racing = pay("order-2", r#"{"amount":500,"currency":"usd"}"#);
    let declined = pay(
        "order-3",
        r#"{"amount":100,"currency":"usd","card":"declined"}"#,
    );
    println!(
        "Listening on http://{address}. Ctrl-C drains and stops. In another terminal:

# A charge: 201
{first}

# Its retry: the same 201, with idempotency-replayed: true
{first}

# The same key with another amount: 422
{changed}

# There was one charge
curl -s -w '\\n' {url}

# Two at once: a 409 and a 201
{racing} & {racing}; wait $!

# A declined card stays declined: 402, then its replay
{declined}
{declined}
"
    );
}
