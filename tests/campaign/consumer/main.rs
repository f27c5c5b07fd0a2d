//! A consumer made of the `consumer` example's queue and verdicts, with jobs whose effects outlive
//! its process. It prints a [`Note`] of all that it does.

#[path = "../../../examples/consumer/delivery.rs"]
mod delivery;
#[path = "../../../examples/consumer/names.rs"]
mod names;
mod note;
#[path = "../../../examples/consumer/queue.rs"]
mod queue;

use std::{process, time::Duration};

use clap::Parser;
use futures_util::future::try_join_all;
use sqlx::{AssertSqlSafe, PgPool};
use tokio::signal::unix::{SignalKind, signal};
use tower::BoxError;
use tower_idempotency::{
    MemoryStore, PostgresStore, RedisStore, Step, StepResult,
    job::{Job, Jobs},
};

use delivery::{Verdict, handle};
use names::GROUP;
use note::Note;
use queue::Queue;

/// More than bad luck can use up.
const MOST_DELIVERIES: usize = 100;

#[derive(Parser)]
struct Flags {
    /// The URL of the stream's Redis.
    #[arg(long)]
    queue: String,
    /// The store. On PostgreSQL an effect is a row, written in a transaction step.
    #[arg(long)]
    database: String,
    /// Also the visibility timeout, so that redeliveries meet both live leases and lapsed ones.
    #[arg(long)]
    lock_timeout_ms: u64,
    /// How many messages it works on at once.
    #[arg(long)]
    workers: usize,
}

struct Consumer {
    jobs: Jobs,
    shipments: Option<PgPool>,
    lock_timeout: Duration,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), BoxError> {
    let flags = Flags::parse();
    tracing_subscriber::fmt().with_ansi(false).init();
    let (jobs, shipments) = match flags.database.as_str() {
        "memory" => (Jobs::new(MemoryStore::new(), GROUP), None),
        url if url.starts_with("redis") => {
            (Jobs::new(RedisStore::connect(url).await?, GROUP), None)
        }
        url => (
            Jobs::new(PostgresStore::connect(url).await?, GROUP).resumable(),
            Some(PgPool::connect(url).await?),
        ),
    };
    let lock_timeout = Duration::from_millis(flags.lock_timeout_ms);
    let consumer = Consumer {
        jobs: (jobs.lock_timeout(lock_timeout)).store_timeout(lock_timeout / 2),
        shipments,
        lock_timeout,
    };
    let name = process::id().to_string();
    let join = |_| Queue::join(&flags.queue, &name, lock_timeout);
    let queues = try_join_all((0..flags.workers).map(join)).await?;
    let mut interrupts = signal(SignalKind::interrupt())?;
    let interrupt = tokio::spawn(async move { interrupts.recv().await });
    tell(&Note::Ready);

    let consume = |queue| consumer.consume(queue, || interrupt.is_finished());
    try_join_all(queues.into_iter().map(consume)).await?;
    consumer.jobs.drain().await;
    Ok(())
}

impl Consumer {
    async fn consume(&self, mut queue: Queue, stop: impl Fn() -> bool) -> Result<(), BoxError> {
        while !stop() {
            let Some(message) = queue.receive().await? else {
                continue;
            };
            let key = message.event_id.parse()?;
            let job = |job| self.ship(key, job);
            tell(
                &match handle(&self.jobs, &mut queue, &message, MOST_DELIVERIES, job).await? {
                    Verdict::Acknowledge(ran) => Note::Acknowledged {
                        key,
                        result: ran.map(|ran| ran.into_value()),
                    },
                    Verdict::Redeliver(reason) => Note::Left { key, reason },
                    Verdict::DeadLetter(reason) => Note::DeadLettered { key, reason },
                },
            );
        }
        Ok(())
    }

    /// Its result is the id of its effect.
    async fn ship(&self, key: u64, job: Job) -> Result<u64, BoxError> {
        if job.attempt() > 1 {
            tell(&Note::Resumed { key });
        } else if key.is_multiple_of(200) {
            tokio::time::sleep(self.lock_timeout.mul_f64(1.5)).await;
        }
        if rand::random_ratio(1, 50) {
            return Err("a failure before the effect".into());
        }
        dawdle().await;
        let id = match &self.shipments {
            Some(pool) => {
                let insert = |step| insert_shipment(step, pool, key);
                job.steps().transaction("ship", insert).await?
            }
            None => {
                let id = rand::random();
                tell(&Note::Effect { key, id });
                id
            }
        };
        dawdle().await;
        Ok(id)
    }
}

async fn insert_shipment(step: Step, pool: &PgPool, key: u64) -> Result<StepResult<u64>, BoxError> {
    let mut transaction = pool.begin().await?;
    let id: i64 = sqlx::query_scalar("INSERT INTO shipments (key) VALUES ($1) RETURNING id")
        .bind(key.cast_signed())
        .fetch_one(&mut *transaction)
        .await?;
    dawdle().await;
    let result = step.result(id.cast_unsigned())?;
    let statement = sqlx::query(AssertSqlSafe(result.sql())).bind(result.parameter());
    statement.execute(&mut *transaction).await?;
    dawdle().await;
    transaction.commit().await?;
    Ok(result)
}

/// Gives a fault time to meet the job here.
async fn dawdle() {
    tokio::time::sleep(Duration::from_millis(rand::random_range(0..40))).await;
}

/// A line is one write, so SIGKILL loses none.
fn tell(note: &Note) {
    println!("{}", serde_json::json!(note));
}
