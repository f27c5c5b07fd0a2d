use std::{
    any::Any,
    mem, panic,
    pin::Pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame};
use parking_lot::Mutex;
use tower::BoxError;

use super::chunks::into_bytes;

pub(super) type PollFrame = Poll<Option<Result<Frame<Bytes>, BoxError>>>;

/// Data in memory, and what follows it.
pub(in crate::server) struct Recorded<B> {
    pub(in crate::server) data: Bytes,
    pub(in crate::server) tail: Tail<B>,
}

pub(in crate::server) enum Tail<B> {
    End,
    Trailers(Box<HeaderMap>),
    /// The part of an oversized body that was not recorded, starting with the chunk that did not fit.
    Rest(Box<Recorded<B>>),
    Unread(Pin<Box<B>>),
    Error(BoxError),
    /// The lock is there only to keep the body `Sync`.
    Panic(Box<Mutex<Box<dyn Any + Send>>>),
}

pub(super) fn forward<B: Body<Error: Into<BoxError>>>(
    body: Pin<&mut B>,
    cx: &mut Context<'_>,
) -> PollFrame {
    body.poll_frame(cx).map_ok(into_bytes).map_err(Into::into)
}

impl<B: Body<Error: Into<BoxError>>> Recorded<B> {
    pub(super) fn poll_frame(&mut self, cx: &mut Context<'_>) -> PollFrame {
        if !self.data.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(mem::take(&mut self.data)))));
        }
        match mem::replace(&mut self.tail, Tail::End) {
            Tail::End => Poll::Ready(None),
            Tail::Trailers(trailers) => Poll::Ready(Some(Ok(Frame::trailers(*trailers)))),
            Tail::Rest(rest) => {
                *self = *rest;
                self.poll_frame(cx)
            }
            Tail::Unread(mut body) => {
                let frame = forward(body.as_mut(), cx);
                self.tail = Tail::Unread(body);
                frame
            }
            Tail::Error(error) => Poll::Ready(Some(Err(error))),
            Tail::Panic(payload) => panic::resume_unwind(payload.into_inner()),
        }
    }

    pub(super) fn exact_size(&self) -> Option<u64> {
        let tail = match &self.tail {
            Tail::End => 0,
            Tail::Rest(rest) => rest.exact_size()?,
            Tail::Unread(body) => body.size_hint().exact()?,
            // With an exact size, HTTP/1 would drop the trailers or pass a broken body as whole.
            Tail::Trailers(_) | Tail::Error(_) | Tail::Panic(_) => return None,
        };
        tail.checked_add(self.data.len() as u64)
    }
}
