use tokio::runtime::Builder;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Runtime {
    CurrentThread,
    TwoWorkers,
}

impl Runtime {
    /// Runs `future` on a new runtime of this kind, with the tasks that it spawns.
    pub async fn run<T: Send + 'static>(
        self,
        future: impl Future<Output = T> + Send + 'static,
    ) -> T {
        let mut builder = match self {
            Self::CurrentThread => Builder::new_current_thread(),
            Self::TwoWorkers => Builder::new_multi_thread(),
        };
        let run = move || {
            let runtime = builder.worker_threads(2).enable_all().build();
            runtime.unwrap().block_on(future)
        };
        tokio::task::spawn_blocking(run).await.unwrap()
    }
}
