//! A payments API that charges once, however often a request is retried.
//!
//! ```sh
//! cargo run --example payments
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
use tower_idempotency::{IdempotencyLayer, MemoryStore, Scope, Store};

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
struct User(String);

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

    let user = Scope::user(|request| request.extensions.get().map(|User(name)| name.clone()));
    let idempotent = IdempotencyLayer::new(open(&args.store).await?, user);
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

async fn open(url: &str) -> Result<Box<dyn Store>, BoxError> {
    Ok(
        match url.split([':', '+', '-']).next().unwrap_or_default() {
            "memory" => Box::new(MemoryStore::new()),
            #[cfg(feature = "redis")]
            "redis" | "rediss" | "valkey" | "valkeys" => {
                Box::new(tower_idempotency::RedisStore::connect(url).await?)
            }
            #[cfg(feature = "postgres")]
            "postgres" | "postgresql" => {
                Box::new(tower_idempotency::PostgresStore::connect(url).await?)
            }
            #[cfg(feature = "sqlite")]
            "sqlite" => {
                let path = url.trim_start_matches("sqlite:").trim_start_matches("//");
                Box::new(tower_idempotency::SqliteStore::open(path).await?)
            }
            _ => {
                return Err(
                    "unknown store: is it built with --features redis,postgres,sqlite?".into(),
                );
            }
        },
    )
}

/// Stands in for real authentication: the token is the user's name.
async fn authenticate(mut request: Request, next: Next) -> Result<Response, StatusCode> {
    let header = request.headers().get(AUTHORIZATION);
    let name = header.and_then(|value| value.to_str().ok()?.strip_prefix("Bearer "));
    let user = User(name.ok_or(StatusCode::UNAUTHORIZED)?.to_owned());
    request.extensions_mut().insert(user);
    Ok(next.run(request).await)
}

async fn charge(
    State(charges): State<Charges>,
    Extension(User(user)): Extension<User>,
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
