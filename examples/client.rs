//! Sends one payment twice with one key, through hyper and then reqwest, and is charged once.
//!
//! ```sh
//! cargo run --example payments                    # in one terminal
//! cargo run --example client --features client    # in another; start it first to see it retry
//! ```

use bytes::Bytes;
use clap::Parser;
use http::{Request, Response, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use serde_json::{Value, json};
use tower::{BoxError, Layer, ServiceExt, service_fn};
use tower_idempotency::{
    IDEMPOTENCY_KEY,
    client::{Delivery, IdempotentRetryLayer, Key},
};

#[derive(Parser)]
struct Args {
    #[arg(long, default_value = "http://127.0.0.1:3000/payments")]
    url: String,
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let Args { url } = Args::parse();
    let payment = json!({ "amount": 2000, "currency": "usd" });

    let key = pay_with_hyper(&url, &payment).await?;
    pay_with_reqwest(&url, &payment, &key).await
}

/// Leaves the key to the layer, and returns the one it made.
async fn pay_with_hyper(url: &str, payment: &Value) -> Result<Key, BoxError> {
    let http = Client::builder(TokioExecutor::new()).build_http();
    let client = IdempotentRetryLayer::new().layer(http);

    let request = Request::post(url)
        .header("authorization", "Bearer alice")
        .header("content-type", "application/json")
        .body(Full::<Bytes>::from(payment.to_string()))?;
    let (head, body) = client.oneshot(request).await?.into_parts();

    let delivery: &Delivery = head.extensions.get().ok_or("no delivery")?;
    report(head.status, delivery, &body.collect().await?.to_bytes());
    Ok(delivery.key().ok_or("no key")?.clone())
}

/// Sets the key itself, as a client does that saved it before a restart.
async fn pay_with_reqwest(url: &str, payment: &Value, key: &Key) -> Result<(), BoxError> {
    // By default reqwest follows a 301 with a GET, whose 200 would pass for the payment's.
    let http = reqwest::Client::builder()
        .redirect(reqwest::redirect::Policy::none())
        .build()?;
    let request = http
        .post(url)
        .bearer_auth("alice")
        .header(IDEMPOTENCY_KEY, key)
        .json(payment)
        .build()?;

    // reqwest has its own request and response types, which convert to and from those of `http`.
    let transport = service_fn(move |request: Request<reqwest::Body>| {
        let http = http.clone();
        async move { http.execute(request.try_into()?).await.map(Response::from) }
    });
    let client = IdempotentRetryLayer::new().layer(transport);
    let response = client.oneshot(request.try_into()?).await?;
    let response = reqwest::Response::from(response.map(reqwest::Body::wrap));

    let delivery: Delivery = response.extensions().get().cloned().ok_or("no delivery")?;
    report(response.status(), &delivery, &response.bytes().await?);
    Ok(())
}

fn report(status: StatusCode, delivery: &Delivery, body: &[u8]) {
    println!(
        "{status}, key: {}, attempts: {}, replay: {}\n{}",
        delivery.key().map_or("none", Key::as_str),
        delivery.attempts(),
        delivery.is_replay(),
        String::from_utf8_lossy(body),
    );
}
