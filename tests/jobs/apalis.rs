//! The layer in an apalis worker, set up as in the manual.

use std::sync::Arc;

use apalis::prelude::*;
use parking_lot::Mutex;
use tower::{BoxError, ServiceBuilder};
use tower_idempotency::{
    ErrorCode,
    job::{Job, JobError},
};

use crate::{jobs, support::Starts};

/// Its id, and its payload.
type Order = (&'static str, &'static str);

/// Runs a worker on these orders, one at a time. Returns how each ended, and the count of charges.
async fn work_through(orders: &[Order]) -> (Vec<Status>, usize) {
    let mut queue = MemoryStorage::new();
    for order in orders {
        queue.push(*order).await.unwrap();
    }
    let layer = (jobs().resumable())
        .layer(|task: &Task<Order>| task.args)
        .pass_job(|task, job| drop(task.inject_data(job)));
    let for_apalis = |error: JobError<BoxError>| match error {
        JobError::Job(own) => own,
        refusal if refusal.code() == Some(ErrorCode::KeyReused) => AbortError::new(refusal).into(),
        refusal => refusal.into(),
    };
    let service = ServiceBuilder::new()
        .map_err(for_apalis)
        .layer(layer)
        .service(task_fn(ship));

    let (charges, seen, count) = (
        Starts::default(),
        Arc::new(Mutex::new(Vec::new())),
        orders.len(),
    );
    let statuses = Arc::clone(&seen);
    let note = ServiceBuilder::new().map_request(move |task: Task<Order>| {
        statuses.lock().push(task.raw_status().clone());
        task
    });
    let ended = Starts::default();
    let worker = WorkerBuilder::new("shipping")
        .backend(queue)
        .concurrency(1)
        .data(charges.clone())
        .layer(note)
        .on_event(move |worker, event| {
            if matches!(event, Event::Success(_) | Event::Error(_)) && ended.start() == count {
                let _ = worker.stop();
            }
        })
        .build(service);
    worker.run().await.unwrap();
    let statuses = seen.lock().iter().map(|status| status.load()).collect();
    (statuses, charges.count())
}

async fn ship(order: Order, job: Data<Job>, charges: Data<Starts>) -> Result<usize, BoxError> {
    let charge = job
        .steps()
        .run("charge", async |_| Ok::<_, BoxError>(charges.start()))
        .await?;
    if order.1 == "flaky" && job.attempt() == 1 {
        return Err("the warehouse is down".into());
    }
    Ok(charge)
}

#[tokio::test]
async fn an_order_that_was_queued_twice_is_charged_once_and_both_tasks_are_done() {
    let ended = work_through(&[("a", "tea"), ("b", "tea"), ("a", "tea")]).await;
    assert_eq!(ended, (vec![Status::Done; 3], 2));
}

#[tokio::test]
async fn a_task_that_failed_is_resumed_by_its_next_delivery() {
    let ended = work_through(&[("a", "flaky"); 2]).await;
    assert_eq!(ended, (vec![Status::Failed, Status::Done], 1));
}

#[tokio::test]
async fn a_reused_key_kills_its_task() {
    let ended = work_through(&[("a", "tea"), ("a", "coffee")]).await;
    assert_eq!(ended, (vec![Status::Done, Status::Killed], 1));
}
