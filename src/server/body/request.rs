use std::{
    error::Error,
    fmt, iter, mem,
    pin::{Pin, pin},
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame, SizeHint};
use http_body_util::{BodyExt, LengthLimitError};
use pin_project_lite::pin_project;
use tokio::time::{Instant, timeout_at};
use tower::BoxError;

use super::chunks::{Gathered, into_bytes};
use crate::{protocol::ErrorCode, server::rejection::Rejection};

pin_project! {
    /// The request body that the inner service gets: the client's bytes and trailers, unchanged.
    pub struct RequestBody<B> {
        #[pin]
        kind: Kind<B>,
    }
}

pin_project! {
    #[project = KindProjection]
    enum Kind<B> {
        Untouched { #[pin] body: B },
        Buffered { body: Buffered },
    }
}

impl<B> RequestBody<B> {
    pub(in crate::server) fn untouched(body: B) -> Self {
        let kind = Kind::Untouched { body };
        Self { kind }
    }

    pub(in crate::server) fn buffered(body: Buffered) -> Self {
        let kind = Kind::Buffered { body };
        Self { kind }
    }
}

impl<B: Body> Body for RequestBody<B> {
    type Data = Bytes;
    type Error = B::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, B::Error>>> {
        match self.project().kind.project() {
            KindProjection::Untouched { body } => body.poll_frame(cx).map_ok(into_bytes),
            KindProjection::Buffered { body } => Poll::Ready(body.next_frame().map(Ok)),
        }
    }

    fn is_end_stream(&self) -> bool {
        match &self.kind {
            Kind::Untouched { body } => body.is_end_stream(),
            Kind::Buffered { body } => body.data.is_empty() && body.trailers.is_none(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.kind {
            Kind::Untouched { body } => body.size_hint(),
            Kind::Buffered { body } if body.trailers.is_some() => SizeHint::new(),
            Kind::Buffered { body } => SizeHint::with_exact(body.data.len() as u64),
        }
    }
}

impl<B> Default for RequestBody<B> {
    /// An empty body.
    fn default() -> Self {
        Self::buffered(Buffered::default())
    }
}

impl<B> fmt::Debug for RequestBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RequestBody").finish_non_exhaustive()
    }
}

/// How long a request body may stall, and how long it may take in all.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "grpc"), allow(dead_code))]
pub(in crate::server) struct ReadTimeouts {
    pub(in crate::server) idle: Duration,
    pub(in crate::server) total: Duration,
}

/// A request body that was read to its end.
#[derive(Default)]
pub(in crate::server) struct Buffered {
    pub(in crate::server) data: Bytes,
    trailers: Option<Box<HeaderMap>>,
}

impl Buffered {
    pub(in crate::server) async fn read<B: Body<Error: Into<BoxError>>>(
        body: B,
        declared_length: Option<u64>,
        limit: usize,
        timeouts: Option<ReadTimeouts>,
    ) -> Result<Self, Rejection> {
        let too_large = || {
            let cause = format_args!("The request body is over the limit of {limit} bytes.");
            Rejection::because(ErrorCode::RequestTooLarge, cause)
        };
        let promised = body.size_hint().lower();
        if declared_length.unwrap_or(0).max(promised) > limit as u64 {
            return Err(too_large());
        }
        let mut body = pin!(body);
        let mut data = Gathered::new();
        let mut trailers = None::<Box<HeaderMap>>;
        let timeouts = timeouts.map(|limits| (limits.idle, Instant::now() + limits.total));
        loop {
            let frame = match timeouts {
                None => body.frame().await,
                Some((idle, end)) => (timeout_at(end.min(Instant::now() + idle), body.frame())
                    .await)
                    .map_err(|_| stream_did_not_end())?,
            };
            let Some(frame) = frame else { break };
            match into_bytes(frame.map_err(|error| broke_off(&error.into()))?).into_data() {
                Ok(chunk) if chunk.len() > limit - data.len() => return Err(too_large()),
                Ok(chunk) => data.push(chunk),
                Err(frame) => (trailers.get_or_insert_default())
                    .extend(frame.into_trailers().unwrap_or_default()),
            }
        }
        // Some versions of hyper end the body quietly when an HTTP/2 client cancels its upload.
        if (data.len() as u64) < promised {
            return Err(broke_off(&"the body is short".into()));
        }
        let data = data.into_bytes();
        Ok(Self { data, trailers })
    }

    fn next_frame(&mut self) -> Option<Frame<Bytes>> {
        if self.data.is_empty() {
            self.trailers.take().map(|fields| Frame::trailers(*fields))
        } else {
            Some(Frame::data(mem::take(&mut self.data)))
        }
    }
}

fn broke_off(error: &BoxError) -> Rejection {
    let error: &(dyn Error + 'static) = &**error;
    let mut causes = iter::successors(Some(error), |&cause| cause.source());
    // A limit in an outer layer shows up here as an error of the body.
    if causes.any(|cause| cause.is::<LengthLimitError>()) {
        return Rejection::new(ErrorCode::RequestTooLarge);
    }
    let cause = format_args!("The request body broke off.");
    Rejection::because(ErrorCode::RequestUnreadable, cause)
}

fn stream_did_not_end() -> Rejection {
    let cause = format_args!(
        "The request stream did not end in time; a call that keeps it open cannot carry an \
         idempotency key."
    );
    Rejection::because(ErrorCode::RequestUnreadable, cause)
}
