//! A checkout that is killed just after the card is charged, and finished by the next process with no
//! retry. Then one that is declined, and one that is resumed too late and undone.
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

const DAY: Duration = Duration::from_hours(24);
const SECOND: Duration = Duration::from_secs(1);

/// Kills a shop in the middle of a checkout, and shows the next one finish it.
#[derive(Parser)]
struct Args {
    #[command(subcommand)]
    role: Option<Role>,
}

#[derive(Subcommand)]
enum Role {
    #[command(hide = true)]
    Shop {
        folder: PathBuf,
        provider: String,
        resume_within: u64,
    },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), BoxError> {
    if let Some(Role::Shop {
        folder,
        provider,
        resume_within,
    }) = Args::parse().role
    {
        return process::serve(&folder, &provider, Duration::from_secs(resume_within)).await;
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
    let check_out =
        |cart, card, shop: &ShopProcess| send(client.clone(), shop.url.clone(), cart, card);

    println!(
        "1. A checkout has four steps: reserve, charge, order, receipt. This one will not finish."
    );
    let shop = ShopProcess::start(folder, &provider_url, DAY).await?;
    let first = tokio::spawn(check_out(42, "good", &shop));
    provider.first_charge.notified().await;
    shop.kill().await?;
    say("shop", "is KILLED before it can record the charge");
    if first.await?.is_ok() {
        return Err("a killed shop has answered".into());
    }
    say("client", "loses its connection. Was the card charged?");

    println!("\n2. The client never retries. The next process resumes the request by itself.");
    let shop = ShopProcess::start(folder, &provider_url, DAY).await?;
    while provider.count_receipts() == 0 {
        sleep(SECOND / 10).await;
    }
    println!("   The reserve step was recorded, so it did not run again. The charge step did.");

    println!(
        "\n3. Should the client come back after all, it gets the stored response and nothing runs."
    );
    let replay = check_out(42, "good", &shop).await?;

    println!("\n4. A decline is a step's result, so the next step frees the stock.");
    let declined = check_out(43, "empty", &shop).await?;
    shop.kill().await?;

    println!(
        "\n5. A charge gets no answer, and the retry comes after `resume_within`, here a second."
    );
    let shop = ShopProcess::start(folder, &provider_url, SECOND).await?;
    check_out(44, "unlucky", &shop).await?;
    sleep(SECOND).await;
    let undone = check_out(44, "unlucky", &shop).await?;
    shop.kill().await?;

    let books = Shop::open(folder, &provider_url).await?;
    let (orders, reserved) = (
        books.count("ordered").await?,
        books.count("reserved").await?,
    );
    let (charges, receipts) = (provider.count_charges(), provider.count_receipts());
    println!("\norders: {orders}, charges: {charges}, receipts: {receipts}");
    if (orders, charges, receipts) != (1, 1, 1) {
        return Err("there should be one of each".into());
    }
    if replay.status != StatusCode::CREATED || !replay.is_replay {
        return Err("the late retry should have got the resumer's response".into());
    }
    if (declined.status.as_u16(), undone.status.as_u16(), reserved) != (402, 424, 0) {
        return Err("the other two should have failed, and freed their stock".into());
    }
    Ok(())
}

struct Answer {
    status: StatusCode,
    is_replay: bool,
}

async fn send(client: Client, shop: String, cart: u32, card: &str) -> reqwest::Result<Answer> {
    let key = format!("cart-{cart}");
    say("client", format!("POST /checkout, Idempotency-Key: {key}"));
    let response = (client.post(format!("{shop}/checkout")))
        .header(IDEMPOTENCY_KEY, key)
        .json(&json!({ "id": cart, "mugs": 2, "card": card }))
        .send()
        .await?;
    let status = response.status();
    let is_replay = response.headers().contains_key(IDEMPOTENCY_REPLAYED);
    let body = response.text().await?;
    let replayed = if is_replay { ", replayed" } else { "" };
    say("client", format!("gets {status}{replayed}: {body}"));
    Ok(Answer { status, is_replay })
}

fn say(who: &str, what: impl Display) {
    println!("   {who:<9} {what}");
}
