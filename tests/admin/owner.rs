//! A running job that does what its test tells it to.

use std::time::Duration;

use tokio::{sync::oneshot, task::JoinHandle};
use tower_idempotency::{
    StepError,
    job::{Job, Jobs},
    store::KeyState,
};

use crate::key::{By, Key, LEASE, STATES};

pub(crate) struct Owner {
    job: Job,
    end: oneshot::Sender<Result<By, ()>>,
    task: JoinHandle<()>,
}

impl Owner {
    /// Whether the step was recorded.
    pub(crate) async fn step(&self, name: &str) -> bool {
        let step = self.job.steps().run(name, async |_| Ok::<_, StepError>(()));
        step.await.is_ok()
    }

    pub(crate) async fn complete(self) {
        self.end_with(Ok(By::Owner)).await;
    }

    /// That releases the key, or suspends it if it has steps.
    pub(crate) async fn fail(self) {
        self.end_with(Err(())).await;
    }

    async fn end_with(self, result: Result<By, ()>) {
        // A job that has learnt that it lost its key may have been dropped.
        _ = self.end.send(result);
        self.task.await.unwrap();
    }
}

impl Key {
    pub(crate) async fn start(&self) -> Owner {
        self.start_on(self.jobs()).await
    }

    /// An owner that is dropped goes on running, and does nothing more.
    pub(crate) async fn start_on(&self, jobs: Jobs) -> Owner {
        let ((started, start), (end, ended)) = (oneshot::channel(), oneshot::channel());
        let job = async move |job| {
            started.send(job).unwrap();
            match ended.await {
                Ok(result) => result,
                Err(_) => std::future::pending().await,
            }
        };
        let (name, payload) = (self.name.clone(), self.payload);
        let task = tokio::spawn(async move {
            _ = jobs.run(name, payload, job).await;
            jobs.drain().await;
        });
        let job = start.await.expect("the job should start");
        Owner { job, end, task }
    }

    /// Starts a job, which takes the steps `a` and `b` if it is resumable, and lapses its lease.
    pub(crate) async fn abandon(&self) -> Owner {
        let owner = self.start().await;
        if self.is_resumable {
            assert!(owner.step("a").await && owner.step("b").await);
        }
        self.set_lease(Duration::ZERO).await;
        owner
    }

    pub(crate) async fn fill(&self, state: KeyState) {
        let owner = self.abandon().await;
        match state {
            KeyState::Running => self.set_lease(LEASE).await,
            KeyState::Completed => owner.complete().await,
            _ => {}
        }
    }

    /// A new key in each state, ordinary and resumable.
    pub(crate) async fn in_each_state(&self) -> Vec<(Self, KeyState)> {
        let mut keys = Vec::new();
        for state in STATES {
            for key in [self.another(), self.another().resumable()] {
                key.fill(state).await;
                keys.push((key, state));
            }
        }
        keys
    }
}
