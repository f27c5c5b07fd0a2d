//! Reads a handler's response body, however it ends.

use std::{
    any::Any,
    future::poll_fn,
    panic::{self, AssertUnwindSafe},
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderMap, Method, StatusCode, header::TRAILER, response};
use http_body::Body;
use tower::BoxError;

use super::chunks::{content_length, into_bytes};

/// How long a body may stay open after its last declared byte, unless it has announced trailers.
/// A server would stop reading it there, so its handler may see no reason to end it.
const LINGER: Duration = Duration::from_secs(1);

pub(in crate::server) struct Source<B> {
    body: Pin<Box<B>>,
    /// The length that the client will be told to expect.
    length: Option<u64>,
    read: u64,
    awaits_trailers: bool,
}

pub(in crate::server) enum Next {
    Data(Bytes),
    End(End),
}

pub(in crate::server) enum End {
    Whole(Option<Box<HeaderMap>>),
    Failed(BoxError),
    Panicked(Box<dyn Any + Send>),
}

impl<B: Body<Error: Into<BoxError>>> Source<B> {
    pub(in crate::server) fn new(method: &Method, head: &response::Parts, body: B) -> Self {
        let has_no_body = method == Method::HEAD
            || head.status.is_informational()
            || matches!(
                head.status,
                StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED
            );
        let declared = || content_length(&head.headers).or_else(|| body.size_hint().exact());
        Self {
            length: if has_no_body { Some(0) } else { declared() },
            read: 0,
            awaits_trailers: head.headers.contains_key(TRAILER),
            body: Box::pin(body),
        }
    }

    pub(in crate::server) fn length(&self) -> Option<u64> {
        self.length
    }

    /// Whether the data so far would tell the client that the response is whole.
    pub(in crate::server) fn looks_whole(&self) -> bool {
        self.length.is_some_and(|length| self.read >= length)
    }

    pub(in crate::server) async fn next(&mut self) -> Next {
        // A body that is always ready must not keep the thread, or the deadline, waiting.
        tokio::task::coop::consume_budget().await;
        let lingers = self.looks_whole() && !self.awaits_trailers;
        let next = poll_fn(|cx| self.poll_next(cx));
        if !lingers {
            return next.await;
        }
        (tokio::time::timeout(LINGER, next).await).unwrap_or(Next::End(End::Whole(None)))
    }

    pub(in crate::server) fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Next> {
        let poll = panic::catch_unwind(AssertUnwindSafe(|| self.body.as_mut().poll_frame(cx)));
        let frame = match poll {
            Ok(poll) => ready!(poll),
            Err(payload) => return Poll::Ready(Next::End(End::Panicked(payload))),
        };
        Poll::Ready(Next::End(match frame.map(|frame| frame.map(into_bytes)) {
            None => self.ended(None),
            Some(Err(error)) => End::Failed(error.into()),
            Some(Ok(frame)) => match frame.into_data() {
                Ok(chunk) => {
                    self.read += chunk.len() as u64;
                    return Poll::Ready(Next::Data(chunk));
                }
                Err(frame) => self.ended(frame.into_trailers().ok()),
            },
        }))
    }

    fn ended(&self, trailers: Option<HeaderMap>) -> End {
        if self.length.is_some() && !self.looks_whole() {
            return End::Failed("the response body is shorter than its declared length".into());
        }
        End::Whole(trailers.map(Box::new))
    }
}
