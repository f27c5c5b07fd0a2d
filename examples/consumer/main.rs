//! A consumer on Redis Streams, whose messages are published twice, fail, panic and meet a crash.
//!
//! ```sh
//! cargo run --example consumer --features redis
//! ```
//!
//! It starts a `redis-server` of its own. Copy `worker.rs`, the loop, `delivery.rs`, which decides
//! what becomes of a message, and `queue.rs`. The rest stages the story.

mod delivery;
mod names;
mod process;
mod queue;
mod warehouse;
mod worker;

use std::{
    fmt::Display,
    path::{Path, PathBuf},
    time::Duration,
};

use clap::{Parser, Subcommand};
use redis::{AsyncTypedCommands, Client, RedisResult, aio::MultiplexedConnection};
use tokio::time::timeout;
use tower::BoxError;

use names::{DEAD_LETTERS, EVENT_ID, GROUP, PAYLOAD, REASON, STREAM};
use process::{ConsumerProcess, RedisProcess};
use warehouse::Warehouse;

/// Shows what a queue's consumer does with duplicates, failures and a crash.
#[derive(Parser)]
struct Args {
    /// The Redis or Valkey program to start.
    #[arg(long, default_value = "redis-server")]
    server: PathBuf,
    #[command(subcommand)]
    role: Option<Role>,
}

#[derive(Subcommand)]
enum Role {
    #[command(hide = true)]
    Consumer { url: String, name: String },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), BoxError> {
    let args = Args::parse();
    if let Some(Role::Consumer { url, name }) = args.role {
        return process::consume(&url, &name).await;
    }
    timeout(Duration::from_secs(60), story(&args.server)).await?
}

async fn story(server: &Path) -> Result<(), BoxError> {
    println!("1. The producer publishes an order twice. It is shipped once.");
    let server = RedisProcess::start(server).await?;
    let client = Client::open(&*server.url)?;
    let mut redis = client.get_multiplexed_async_connection().await?;
    let mut ada = ConsumerProcess::start(&server.url, "Ada")?;
    publish(&mut redis, "order-1", "two mugs").await?;
    publish(&mut redis, "order-1", "two mugs").await?;
    ada.until_it_says("replayed").await?;

    println!("\n2. Another order comes under the same id, and the job for a third panics.");
    publish(&mut redis, "order-1", "nine mugs").await?;
    publish(&mut redis, "order-2", "a vase").await?;
    ada.until_it_says("order-2 is dead-lettered").await?;

    println!("\n3. A job's own error frees its key, so the next delivery runs it, up to a limit.");
    publish(&mut redis, "order-3", "a teapot").await?;
    publish(&mut redis, "order-4", "a unicorn").await?;
    ada.until_it_says("order-4 is dead-lettered").await?;

    println!("\n4. A job outlasts the visibility timeout, and then its consumer dies.");
    publish(&mut redis, "order-5", "a piano").await?;
    ada.until_it_says("stuck").await?;
    let mut bob = ConsumerProcess::start(&server.url, "Bob")?;
    bob.until_it_says("request_in_progress").await?;
    ada.kill().await?;
    bob.until_it_says("order-5 is dead-lettered").await?;
    bob.stop().await?;
    println!("   Nobody knows whether the piano has left, so it is not shipped again.");

    let parcels = Warehouse::connect(&server.url).await?.parcels().await?;
    println!("\nshipped: {}", parcels.join(", "));
    for letter in redis.xrange_all(DEAD_LETTERS).await?.ids {
        let [id, reason] = [EVENT_ID, REASON].map(|field| letter.get::<String>(field));
        let (id, reason) = id.zip(reason).ok_or("a dead letter lacks a field")?;
        println!("dead letter: {id}, {reason}");
    }
    println!("pending: {}", redis.xpending(STREAM, GROUP).await?.count());
    Ok(server.kill().await?)
}

async fn publish(redis: &mut MultiplexedConnection, id: &str, item: &str) -> RedisResult<()> {
    say("producer", format!("publishes {id}: {item}"));
    let fields = [(EVENT_ID, id), (PAYLOAD, item)];
    redis.xadd(STREAM, "*", &fields).await.map(drop)
}

fn say(who: &str, what: impl Display) {
    println!("   {who:<9} {what}");
}
