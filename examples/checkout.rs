//! An HTML order form on which a double click makes one order, and both clicks land on its page.
//! `PUT /orders/{id}` shows the alternative that needs no key.
//!
//! Run `cargo run --example checkout` and open the address that it prints.

use std::{
    collections::{HashMap, hash_map::Entry},
    net::SocketAddr,
    num::NonZeroU8,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Form, Json, Router,
    extract::{Path, State},
    http::{Response, StatusCode, header},
    response::{Html, IntoResponse, Redirect},
    routing::{get, post},
};
use clap::Parser;
use serde::Deserialize;
use tower_idempotency::{ErrorCode, IdempotencyLayer, KeySource, MemoryStore, Rejection, Scope};

#[derive(Parser)]
struct Args {
    /// The address to serve on.
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:3000")]
    listen: SocketAddr,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
struct Order {
    mugs: NonZeroU8,
}

type Orders = Arc<Mutex<HashMap<String, Order>>>;

#[tokio::main]
async fn main() -> std::io::Result<()> {
    // This shop has no accounts, and nobody can guess a key. With accounts, use `Scope::user`.
    let idempotent = IdempotencyLayer::new(MemoryStore::new(), Scope::global())
        .key_from(KeySource::form_field("key"))
        .require_key(true)
        // The browser shows the answer to the last click, so that one waits for the first's.
        .wait_for(Duration::from_secs(30))
        .on_rejection(explain);

    let app = Router::new()
        .route("/", get(order_form))
        .route("/orders", post(place_order).layer(idempotent.clone()))
        .route("/orders/{id}", get(show_order).put(put_order))
        .with_state(Orders::default());

    let listener = tokio::net::TcpListener::bind(Args::parse().listen).await?;
    let address = listener.local_addr()?;
    println!("Open http://{address}/ and double-click the button. Or run this twice:");
    println!(
        r#"curl -i -X PUT http://{address}/orders/{} --json '{{"mugs":2}}'"#,
        random_id()
    );
    idempotent.serve(listener, app).await
}

async fn order_form() -> impl IntoResponse {
    let form = format!(
        r#"<form method="post" action="/orders">
          <input type="hidden" name="key" value="{}">
          <label>Mugs <input type="number" name="mugs" value="1" min="1" max="255" required></label>
          <button>Place order</button>
        </form>"#,
        random_id()
    );
    // Each showing of the form has its own key, so no cache may hand it to somebody else.
    (
        [(header::CACHE_CONTROL, "no-store")],
        page("Checkout", &form),
    )
}

async fn place_order(State(orders): State<Orders>, Form(order): Form<Order>) -> Redirect {
    // Stands in for the payment, and leaves time for a second click.
    tokio::time::sleep(Duration::from_secs(1)).await;
    let id = random_id();
    orders.lock().unwrap().insert(id.clone(), order);
    Redirect::to(&format!("/orders/{id}"))
}

async fn show_order(
    State(orders): State<Orders>,
    Path(id): Path<String>,
) -> Result<Html<String>, StatusCode> {
    let orders = orders.lock().unwrap();
    let Order { mugs } = orders.get(&id).ok_or(StatusCode::NOT_FOUND)?;
    let total = orders.len();
    let summary = format!("<p>Mugs in your order: {mugs}</p><p>Orders in the shop: {total}</p>");
    Ok(page("Thank you", &summary))
}

/// The client chooses the order's id, so a retry finds the order itself. There is no layer here.
async fn put_order(
    State(orders): State<Orders>,
    Path(id): Path<String>,
    Json(order): Json<Order>,
) -> StatusCode {
    match orders.lock().unwrap().entry(id) {
        Entry::Occupied(placed) if *placed.get() == order => StatusCode::OK,
        Entry::Occupied(_) => StatusCode::CONFLICT,
        Entry::Vacant(free) => {
            free.insert(order);
            StatusCode::CREATED
        }
    }
}

/// People read these errors, so they get a page and not JSON.
fn explain(rejection: &Rejection) -> Response<String> {
    let advice = match rejection.code() {
        ErrorCode::KeyReused => "This form was already sent with other details. Those stand.",
        ErrorCode::RequestInProgress => "Your order is still being placed. Reload in a moment.",
        _ => "We cannot confirm your order. Reload, or ask us before you order again.",
    };
    let Html(body) = page("About your order", &format!("<p>{advice}</p>"));
    Response::builder()
        .status(rejection.status())
        .header(header::CONTENT_TYPE, "text/html; charset=utf-8")
        .body(body)
        .expect("a valid response")
}

fn page(title: &str, html: &str) -> Html<String> {
    Html(format!(
        r#"<!doctype html><html lang="en"><title>{title}</title>
        <body style="font: 1.1rem system-ui; max-width: 30rem; margin: 3rem auto">
        <h1>{title}</h1>{html}<p><a href="/">Start a new order</a></p>"#
    ))
}

fn random_id() -> String {
    format!("{:032x}", rand::random::<u128>())
}
