use std::{
    future::poll_fn,
    panic::{self, AssertUnwindSafe},
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::{Buf, Bytes};
use http::{HeaderMap, Method, StatusCode, header::TRAILER, response};
use http_body::Body;
use parking_lot::Mutex;
use tower::BoxError;

use super::{
    chunks::{Gathered, content_length, into_bytes},
    recorded::{Recorded, Tail},
};
use crate::server::stored::{encode_not_stored, encode_whole};

/// How long a body may stay open after its last declared byte, unless it has announced trailers.
/// A server would stop reading it there, so its handler may see no reason to end it.
const LINGER: Duration = Duration::from_secs(1);

/// How many chunks are read before the head is sent, in the hope that the body ends with them.
const READY_CHUNKS: usize = 8;

/// Reads a handler's body into memory, up to a limit.
pub(in crate::server) struct Recorder<B> {
    body: Pin<Box<B>>,
    data: Gathered,
    limit: usize,
    /// The length that the client will be told to expect.
    length: Option<u64>,
    awaits_trailers: bool,
}

/// How a recording ended.
pub(in crate::server) enum End {
    Whole(Option<Box<HeaderMap>>),
    /// With the chunk that did not fit.
    TooLarge(Bytes),
    Failed(BoxError),
    Panicked(Box<dyn std::any::Any + Send>),
}

impl<B: Body<Error: Into<BoxError>>> Recorder<B> {
    pub(in crate::server) fn new(
        method: &Method,
        head: &response::Parts,
        body: B,
        limit: usize,
    ) -> Self {
        let has_no_body = method == Method::HEAD
            || head.status.is_informational()
            || matches!(
                head.status,
                StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED
            );
        let declared = || content_length(&head.headers).or_else(|| body.size_hint().exact());
        Self {
            length: if has_no_body { Some(0) } else { declared() },
            awaits_trailers: head.headers.contains_key(TRAILER),
            body: Box::pin(body),
            data: Gathered::new(),
            limit,
        }
    }

    pub(in crate::server) fn length(&self) -> Option<u64> {
        self.length
    }

    pub(in crate::server) fn data(&self) -> &[u8] {
        &self.data
    }

    /// Whether the data so far would tell the client that the response is whole.
    pub(in crate::server) fn looks_whole(&self) -> bool {
        (self.length).is_some_and(|length| self.data.len() as u64 >= length)
    }

    /// Reads what the body has ready, without waiting. `None` if there is more to come.
    pub(in crate::server) fn read_ready(&mut self, cx: &mut Context<'_>) -> Option<End> {
        for _ in 0..READY_CHUNKS {
            match self.poll_chunk(cx) {
                Poll::Ready(None) => {}
                Poll::Ready(end) => return end,
                Poll::Pending => break,
            }
        }
        None
    }

    /// Reads to the end, and shows `self` to `progress` before each wait.
    pub(in crate::server) async fn read_all(&mut self, mut progress: impl FnMut(&Self)) -> End {
        loop {
            progress(self);
            let lingers = self.looks_whole() && !self.awaits_trailers;
            let chunk = poll_fn(|cx| self.poll_chunk(cx));
            let end = if lingers {
                let chunk = tokio::time::timeout(LINGER, chunk).await;
                chunk.unwrap_or(Some(End::Whole(None)))
            } else {
                chunk.await
            };
            if let Some(end) = end {
                return end;
            }
            // A body that is always ready must not keep the thread, or the deadline, waiting.
            tokio::task::coop::consume_budget().await;
        }
    }

    /// What to store for a response that ended so.
    pub(in crate::server) fn payload(
        &self,
        end: &End,
        status: StatusCode,
        headers: &HeaderMap,
        keep_cookies: bool,
    ) -> Vec<u8> {
        let End::Whole(trailers) = end else {
            return encode_not_stored(status);
        };
        encode_whole(
            status,
            headers,
            &self.data,
            trailers.as_deref(),
            keep_cookies,
        )
    }

    /// What the client has yet to get, when it has had `sent` bytes.
    pub(in crate::server) fn finish(self, end: End, sent: usize) -> Recorded<B> {
        let tail = match end {
            End::Whole(trailers) => trailers.map_or(Tail::End, Tail::Trailers),
            End::TooLarge(data) => {
                let tail = Tail::Unread(self.body);
                Tail::Rest(Box::new(Recorded { data, tail }))
            }
            End::Failed(error) => Tail::Error(error),
            End::Panicked(payload) => Tail::Panic(Box::new(Mutex::new(payload))),
        };
        let mut data = self.data.into_bytes();
        data.advance(sent);
        Recorded { data, tail }
    }

    fn poll_chunk(&mut self, cx: &mut Context<'_>) -> Poll<Option<End>> {
        if self.length.is_some_and(|length| length > self.limit as u64) {
            return Poll::Ready(Some(End::TooLarge(Bytes::new())));
        }
        let poll = panic::catch_unwind(AssertUnwindSafe(|| self.body.as_mut().poll_frame(cx)));
        let frame = match poll {
            Ok(poll) => ready!(poll),
            Err(payload) => return Poll::Ready(Some(End::Panicked(payload))),
        };
        Poll::Ready(Some(match frame.map(|frame| frame.map(into_bytes)) {
            None => self.ended(None),
            Some(Err(error)) => End::Failed(error.into()),
            Some(Ok(frame)) => match frame.into_data() {
                Ok(chunk) if chunk.len() > self.limit - self.data.len() => End::TooLarge(chunk),
                Ok(chunk) => {
                    self.data.push(chunk, self.limit);
                    return Poll::Ready(None);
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
