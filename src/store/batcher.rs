//! Lets the jobs that wait for a connection share its next statement or commit. A job that finds
//! one free waits for nothing, and a caller that is dropped interrupts nothing.

use std::sync::Arc;

use tokio::sync::{Mutex, mpsc, oneshot};

use super::StoreError;

type Reply<T> = oneshot::Sender<Result<T, StoreError>>;

pub(super) struct Batcher<Job, T>(mpsc::Sender<(Job, Reply<T>)>);

impl<Job: Send + 'static, T: Send + 'static> Batcher<Job, T> {
    /// Starts a task for each connection; they end when the batcher is dropped. `run` gives each
    /// job's result in order, or fails them all.
    pub(super) fn start<F>(
        connections: u32,
        largest_batch: usize,
        run: impl Fn(Vec<Job>) -> F + Clone + Send + 'static,
    ) -> Self
    where
        F: Future<Output = Result<Vec<Result<T, StoreError>>, StoreError>> + Send,
    {
        let (sender, queue) = mpsc::channel::<(Job, Reply<T>)>(16 * largest_batch);
        let queue = Arc::new(Mutex::new(queue));
        for _ in 0..connections {
            let (queue, run, mut batch) = (Arc::clone(&queue), run.clone(), Vec::new());
            tokio::spawn(async move {
                while queue
                    .lock()
                    .await
                    .recv_many(&mut batch, largest_batch)
                    .await
                    > 0
                {
                    // A caller that gave up cannot tell whether its job ran, so it need not.
                    let wanted = batch.drain(..).filter(|(_, reply)| !reply.is_closed());
                    let (jobs, replies): (Vec<_>, Vec<_>) = wanted.unzip();
                    let replies = replies.into_iter();
                    match run(jobs).await {
                        Ok(results) => replies.zip(results).for_each(|(to, it)| drop(to.send(it))),
                        Err(error) => replies.for_each(|to| drop(to.send(Err(error.duplicate())))),
                    }
                }
            });
        }
        Self(sender)
    }

    pub(super) async fn submit(&self, job: Job) -> Result<T, StoreError> {
        let stopped = || StoreError::unavailable("the runtime that opened the store has stopped");
        let (reply, result) = oneshot::channel();
        self.0.send((job, reply)).await.map_err(|_| stopped())?;
        result.await.map_err(|_| stopped())?
    }
}
