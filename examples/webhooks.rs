//! A webhook receiver that handles each event once, however often it is delivered.
//!
//! `cargo run --example webhooks` prints deliveries to try, signed as Standard Webhooks and Svix
//! sign them.

use std::{
    net::SocketAddr,
    sync::atomic::{AtomicBool, Ordering},
    time::{Duration, UNIX_EPOCH},
};

use axum::{
    Json, Router,
    body::to_bytes,
    extract::Request,
    http::{HeaderMap, HeaderName, StatusCode},
    middleware::{Next, from_fn},
    response::Response,
    routing::post,
};
use base64::{Engine, prelude::BASE64_STANDARD};
use clap::Parser;
use hmac::{Hmac, KeyInit, Mac};
use serde::Deserialize;
use sha2::Sha256;
use tower_idempotency::{FingerprintRules, Idempotency, IdempotencyLayer, MemoryStore, Scope};

/// A real receiver reads this from its configuration.
const SECRET: &[u8] = b"shared with the sender";

#[derive(Parser)]
struct Args {
    /// The address to serve on.
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:3000")]
    listen: SocketAddr,
}

#[tokio::main]
async fn main() -> std::io::Result<()> {
    // There is one sender, and its event ids are unique.
    let idempotent = IdempotencyLayer::new(MemoryStore::new(), Scope::global())
        .header(HeaderName::from_static("webhook-id"))
        .require_key(true)
        // A redelivery's body may differ, in its attempt count for one.
        .fingerprint(FingerprintRules::new().ignore_body())
        // A stored failure would defeat redelivery.
        .store_if(|response| response.status.is_success())
        // Longer than the sender keeps trying.
        .ttl(Duration::from_hours(7 * 24));

    // The last layer is the outermost: a forged delivery can neither claim an id nor see a replay.
    let app = Router::new()
        .route("/webhooks", post(receive))
        .route_layer(idempotent.clone())
        .route_layer(from_fn(check_signature));

    let listener = tokio::net::TcpListener::bind(Args::parse().listen).await?;
    print_deliveries(listener.local_addr()?);
    idempotent.serve(listener, app).await
}

#[derive(Deserialize)]
struct Event {
    r#type: String,
}

async fn receive(delivery: Idempotency, Json(event): Json<Event>) -> (StatusCode, &'static str) {
    // The first event that needs the mail server finds it down.
    static MAIL_IS_DOWN: AtomicBool = AtomicBool::new(true);
    if event.r#type == "invoice.overdue" && MAIL_IS_DOWN.swap(false, Ordering::Relaxed) {
        return (StatusCode::SERVICE_UNAVAILABLE, "try again later\n");
    }
    println!("handled {:?}: {:?}", delivery.key(), event.r#type);
    (StatusCode::OK, "handled\n")
}

async fn check_signature(request: Request, next: Next) -> Result<Response, StatusCode> {
    let (head, body) = request.into_parts();
    let body = to_bytes(body, 1 << 20)
        .await
        .or(Err(StatusCode::PAYLOAD_TOO_LARGE))?;
    verify(&head.headers, &body).ok_or(StatusCode::UNAUTHORIZED)?;
    Ok(next.run(Request::from_parts(head, body.into())).await)
}

fn verify(headers: &HeaderMap, body: &[u8]) -> Option<()> {
    let header = |name: &str| headers.get(name)?.to_str().ok();
    let sent_at = header("webhook-timestamp")?.parse().ok()?;
    let expected = mac(header("webhook-id")?, sent_at, body);
    let is_signed = header("webhook-signature")?
        .split(' ')
        .filter_map(|signature| BASE64_STANDARD.decode(signature.strip_prefix("v1,")?).ok())
        .any(|signature| expected.clone().verify_slice(&signature).is_ok());
    (is_signed && now().abs_diff(sent_at) <= 300).then_some(())
}

fn mac(id: &str, sent_at: u64, body: &[u8]) -> Hmac<Sha256> {
    Hmac::<Sha256>::new_from_slice(SECRET)
        .expect("HMAC takes a secret of any length")
        .chain_update(format!("{id}.{sent_at}."))
        .chain_update(body)
}

fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

fn print_deliveries(address: SocketAddr) {
    println!("# Listening on {address}. These signatures are good for five minutes.\n");
    for (outcome, id, kind, attempt) in [
        ("Handled", "evt_1", "invoice.paid", 1),
        ("Delivered again, and replayed", "evt_1", "invoice.paid", 2),
        ("Fails", "evt_2", "invoice.overdue", 1),
        (
            "Delivered again, and handled",
            "evt_2",
            "invoice.overdue",
            2,
        ),
    ] {
        let body = format!(r#"{{"type":"{kind}","attempt":{attempt}}}"#);
        let sent_at = now();
        let signature = mac(id, sent_at, body.as_bytes()).finalize().into_bytes();
        let signature = BASE64_STANDARD.encode(signature);
        println!(
            "# {outcome}:\n\
             curl -i http://{address}/webhooks -H 'webhook-id: {id}' -H 'webhook-timestamp: {sent_at}' \\\n  \
             -H 'webhook-signature: v1,{signature}' \\\n  \
             --json '{body}'\n"
        );
    }
}
