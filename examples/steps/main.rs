//! A checkout that is killed just after the card is charged, and resumed by the client's retry.
//!
//! ```sh
//! cargo run --example steps --features sqlite
//! ```
//!
//! `checkout.rs` is the handler, and `shop.rs` is what it calls. The rest stages the crash.

mod checkout;
mod process;
mod provider;
mod shop;

use std::{
    fmt::Display,
    path::{Path, PathBuf},
    time::Duration,
};

use clap::{Parser, Subcommand};
use reqwest::{Client, StatusCode};
use serde_json::json;
use tokio::time::{sleep, timeout};
use tower::BoxError;
use tower_idempotency::{IDEMPOTENCY_KEY, IDEMPOTENCY_REPLAYED};

use process::ShopProcess;
use provider::Provider;
use shop::Shop;

const KEY: &str = "cart-42";

/// Kills a shop in the middle of a checkout, and shows the retry resume it.
#[derive(Parser)]
struct Args {
    #[command(subcommand)]
    role: Option<Role>,
}

#[derive(Subcommand)]
enum Role {
    #[command(hide = true)]
    Shop { folder: PathBuf, provider: String },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), BoxError> {
    if let Some(Role::Shop { folder, provider }) = Args::parse().role {
        return process::serve(&folder, &provider).await;
    }
    let folder = tempfile::tempdir()?;
    tokio::select! {
        told = timeout(Duration::from_secs(60), story(folder.path())) => told?,
        // Returning removes the folder, which the signal's default action would not.
        _ = tokio::signal::ctrl_c() => Err("interrupted".into()),
    }
}

async fn story(folder: &Path) -> Result<(), BoxError> {
    let (provider, provider_url) = Provider::start().await?;
    let client = Client::builder().no_proxy().build()?;

    println!("1. A checkout has three steps: order, charge, receipt. This one will not finish.");
    let shop = ShopProcess::start(folder, &provider_url).await?;
    let first = tokio::spawn(check_out(client.clone(), shop.url.clone()));
    provider.first_charge.notified().await;
    shop.kill().await?;
    say("shop", "is KILLED before it can record the charge");
    if first.await?.is_ok() {
        return Err("a killed shop has answered".into());
    }
    say("client", "loses its connection. Was the card charged?");

    println!("\n2. The client retries. It gets 409 until the dead process's lease has lapsed.");
    let shop = ShopProcess::start(folder, &provider_url).await?;
    let resumed = loop {
        let answer = check_out(client.clone(), shop.url.clone()).await?;
        if answer.status != StatusCode::CONFLICT {
            break answer;
        }
        // As its `Retry-After` asks.
        sleep(Duration::from_secs(1)).await;
    };
    println!("   The order step was recorded, so it did not run again. The charge step did.");

    println!("\n3. From now on, a retry gets the stored response and nothing runs.");
    let replay = check_out(client, shop.url.clone()).await?;
    shop.kill().await?;

    let books = Shop::open(folder, &provider_url).await?;
    let orders = books.count_orders().await?;
    let (charges, receipts) = (provider.count_charges(), provider.count_receipts());
    println!("\norders: {orders}, charges: {charges}, receipts: {receipts}");
    if (orders, charges, receipts) != (1, 1, 1) {
        return Err("there should be one of each".into());
    }
    if resumed.status != StatusCode::CREATED || !replay.is_replay || replay.body != resumed.body {
        return Err("the retry should have succeeded, and then been replayed".into());
    }
    Ok(())
}

struct Answer {
    status: StatusCode,
    is_replay: bool,
    body: String,
}

async fn check_out(client: Client, shop: String) -> reqwest::Result<Answer> {
    say("client", format!("POST /checkout, Idempotency-Key: {KEY}"));
    let response = (client.post(format!("{shop}/checkout")))
        .header(IDEMPOTENCY_KEY, KEY)
        .json(&json!({ "mugs": 2 }))
        .send()
        .await?;
    let status = response.status();
    let is_replay = response.headers().contains_key(IDEMPOTENCY_REPLAYED);
    let body = response.text().await?;
    match (status, is_replay) {
        (StatusCode::CONFLICT, _) => say("client", format!("gets {status}, and waits a second")),
        (_, true) => say("client", format!("gets {status}, replayed: {body}")),
        (_, false) => say("client", format!("gets {status}: {body}")),
    }
    Ok(Answer {
        status,
        is_replay,
        body,
    })
}

fn say(who: &str, what: impl Display) {
    println!("   {who:<9} {what}");
}
