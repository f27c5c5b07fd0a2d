use std::{
    fmt, mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use futures_util::future::BoxFuture;
use serde::{Serialize, de::DeserializeOwned};
use tower::{Layer, Service};

use super::{
    error::JobError,
    handle::Job,
    jobs::Jobs,
    run::{Ran, run},
};
use crate::engine::Identity;

type Identify<Request> = dyn Fn(&Request) -> Option<Identity> + Send + Sync;
type PassJob<Request> = dyn Fn(&mut Request, Job) + Send + Sync;

/// Makes each call of a service a job; see [`Jobs::layer`].
///
/// The service keeps its response type, and its error becomes a [`JobError`].
#[must_use]
pub struct JobLayer<Request> {
    jobs: Jobs,
    identify: Arc<Identify<Request>>,
    pass_job: Option<Arc<PassJob<Request>>>,
}

impl<Request> JobLayer<Request> {
    pub(super) fn new(
        jobs: Jobs,
        identify: impl Fn(&Request) -> Option<Identity> + Send + Sync + 'static,
    ) -> Self {
        Self {
            jobs,
            identify: Arc::new(identify),
            pass_job: None,
        }
    }

    /// Has `pass` put the [`Job`] into each request that runs, for a service that needs its steps or
    /// its downstream key.
    pub fn pass_job(mut self, pass: impl Fn(&mut Request, Job) + Send + Sync + 'static) -> Self {
        self.pass_job = Some(Arc::new(pass));
        self
    }
}

impl<S, Request> Layer<S> for JobLayer<Request> {
    type Service = JobService<S, Request>;

    fn layer(&self, inner: S) -> Self::Service {
        JobService {
            inner,
            layer: self.clone(),
        }
    }
}

/// The service that [`JobLayer`] makes. It is ready when the inner one is, and a call holds that
/// readiness until it runs or is answered without a run.
pub struct JobService<S, Request> {
    inner: S,
    layer: JobLayer<Request>,
}

impl<S, Request> JobService<S, Request> {
    /// The inner service.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }

    /// The inner service, to change it.
    pub fn get_mut(&mut self) -> &mut S {
        &mut self.inner
    }

    /// Gives up this service for the inner one.
    pub fn into_inner(self) -> S {
        self.inner
    }
}

impl<S, Request> Service<Request> for JobService<S, Request>
where
    S: Service<Request> + Clone + Send + 'static,
    S::Response: Serialize + DeserializeOwned + Send,
    S::Error: Send,
    S::Future: Send,
    Request: Send + 'static,
{
    type Response = S::Response;
    type Error = JobError<S::Error>;
    type Future = JobFuture<S::Response, S::Error>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.inner.poll_ready(cx).map_err(JobError::Job)
    }

    fn call(&mut self, mut request: Request) -> Self::Future {
        // Readiness belongs to the service that was polled, so that one goes with the request.
        let clone = self.inner.clone();
        let mut ready = mem::replace(&mut self.inner, clone);
        let identity = (self.layer.identify)(&request);
        let (jobs, pass_job) = (self.layer.jobs.clone(), self.layer.pass_job.clone());
        let call = move |job| {
            if let Some(pass_job) = pass_job {
                pass_job(&mut request, job);
            }
            ready.call(request)
        };
        let ran = async move { run(&jobs, identity, call).await.map(Ran::into_value) };
        JobFuture(Box::pin(ran))
    }
}

/// The response future of [`JobService`]. Dropping it while its job runs abandons the claim.
#[must_use = "futures do nothing unless polled"]
pub struct JobFuture<T, E>(BoxFuture<'static, Result<T, JobError<E>>>);

impl<T, E> Future for JobFuture<T, E> {
    type Output = Result<T, JobError<E>>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        self.0.as_mut().poll(cx)
    }
}

// Deriving these would ask the same of the request.
impl<Request> Clone for JobLayer<Request> {
    fn clone(&self) -> Self {
        Self {
            jobs: self.jobs.clone(),
            identify: Arc::clone(&self.identify),
            pass_job: self.pass_job.clone(),
        }
    }
}

impl<S: Clone, Request> Clone for JobService<S, Request> {
    fn clone(&self) -> Self {
        self.layer.layer(self.inner.clone())
    }
}

impl<Request> fmt::Debug for JobLayer<Request> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JobLayer")
            .field("settings", &self.jobs.engine.settings)
            .finish_non_exhaustive()
    }
}

impl<S: fmt::Debug, Request> fmt::Debug for JobService<S, Request> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JobService")
            .field("inner", &self.inner)
            .finish_non_exhaustive()
    }
}

impl<T, E> fmt::Debug for JobFuture<T, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JobFuture").finish_non_exhaustive()
    }
}
