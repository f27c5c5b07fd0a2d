//! The consumer: its options, its loop and its shutdown.

use std::time::Duration;

use tower::BoxError;
use tower_idempotency::{RedisStore, job::Jobs};

use crate::{
    delivery::{Verdict, handle},
    names::GROUP,
    queue::Queue,
    warehouse::Warehouse,
};

// These are short for the story's sake. The lease is the shorter, so that a dead consumer's has
// lapsed when its message comes again.
const VISIBILITY_TIMEOUT: Duration = Duration::from_millis(1500);
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);
const MOST_DELIVERIES: usize = 3;

pub(crate) async fn work(url: &str, name: &str, stop: impl Fn() -> bool) -> Result<(), BoxError> {
    let jobs = Jobs::new(RedisStore::connect(url).await?, GROUP)
        .ttl(Duration::from_hours(15 * 24))
        .lock_timeout(LOCK_TIMEOUT);
    let queue = Queue::join(url, name, VISIBILITY_TIMEOUT).await?;
    let consumed = consume(&jobs, queue, Warehouse::connect(url).await?, stop).await;
    // After an error too: a result that the store has yet to take would end with this process.
    jobs.drain_within(Duration::from_secs(30)).await?;
    consumed
}

/// It stops only between messages, because dropping a running job is a crash. For several messages
/// at once, run several of these on one `Jobs`.
async fn consume(
    jobs: &Jobs,
    mut queue: Queue,
    mut warehouse: Warehouse,
    stop: impl Fn() -> bool,
) -> Result<(), BoxError> {
    while !stop() {
        let Some(message) = queue.receive().await? else {
            continue;
        };
        let ship = async |_| warehouse.ship(&message).await;
        let verdict = handle(jobs, &mut queue, &message, MOST_DELIVERIES, ship).await?;
        let id = message.event_id.escape_debug();
        match verdict {
            Verdict::Acknowledge(Some(ran)) => {
                let how = if ran.replayed() { "replayed" } else { "ran" };
                println!("{id} is acknowledged: {how}, {}", ran.into_value());
            }
            Verdict::Acknowledge(None) => println!("{id} is acknowledged, with no result"),
            Verdict::Redeliver(reason) => println!("{id} will come again: {reason}"),
            Verdict::DeadLetter(reason) => println!("{id} is dead-lettered: {reason}"),
        }
    }
    Ok(())
}
