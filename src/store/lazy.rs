//! A store that is opened when it is first needed, and again until that succeeds.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use futures_util::future::BoxFuture;
use tokio::{sync::Mutex, time::Instant};

use super::{ConnectError, StoreError};

/// For this long after a failure, callers get its error and the server is left alone.
const PAUSE: Duration = Duration::from_millis(250);

type Open<S> = dyn Fn() -> BoxFuture<'static, Result<S, ConnectError>> + Send + Sync;
type Failure = (Instant, Arc<ConnectError>);

pub(super) struct Lazy<S> {
    store: OnceLock<S>,
    open: Box<Open<S>>,
    /// Locked while opening, so that one try serves every caller.
    last_failure: Arc<Mutex<Option<Failure>>>,
}

impl<S: Send + Sync + 'static> Lazy<S> {
    pub(super) fn new<F>(open: impl Fn() -> F + Send + Sync + 'static) -> Arc<Self>
    where
        F: Future<Output = Result<S, ConnectError>> + Send + 'static,
    {
        Arc::new(Self {
            store: OnceLock::new(),
            open: Box::new(move || Box::pin(open())),
            last_failure: Arc::default(),
        })
    }

    pub(super) fn if_open(&self) -> Option<&S> {
        self.store.get()
    }

    /// Tries once, in the caller's task.
    pub(super) async fn open(&self) -> Result<(), ConnectError> {
        let store = (self.open)().await?;
        self.store.get_or_init(|| store);
        Ok(())
    }

    pub(super) async fn get(self: &Arc<Self>) -> Result<&S, StoreError> {
        loop {
            match self.if_open() {
                Some(store) => return Ok(store),
                None => Box::pin(self.open_for_everyone()).await?,
            }
        }
    }

    async fn open_for_everyone(self: &Arc<Self>) -> Result<(), StoreError> {
        let asked = Instant::now();
        let mut last_failure = Arc::clone(&self.last_failure).lock_owned().await;
        match &*last_failure {
            _ if self.if_open().is_some() => return Ok(()),
            Some((time, error)) if asked < *time + PAUSE => {
                return Err(StoreError::refused(Arc::clone(error)));
            }
            _ => {}
        }
        // In a task, since opening may take longer than any one caller waits.
        let lazy = Arc::clone(self);
        let opening = tokio::spawn(async move {
            let opened = lazy.open().await.map_err(Arc::new);
            *last_failure = (opened.clone().err()).map(|error| (Instant::now(), error));
            opened.map_err(StoreError::refused)
        });
        opening.await.map_err(StoreError::refused)?
    }
}
