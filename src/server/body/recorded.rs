use std::{any::Any, mem, panic};

use bytes::Bytes;
use http::HeaderMap;
use http_body::Frame;
use parking_lot::Mutex;
use tower::BoxError;

use super::source::End;

/// Data in memory, and what follows it.
pub(in crate::server) struct Recorded {
    pub(super) data: Bytes,
    pub(super) tail: Tail,
}

pub(super) enum Tail {
    End,
    Trailers(Box<HeaderMap>),
    Error(BoxError),
    /// The lock is there only to keep the body `Sync`.
    Panic(Box<Mutex<Box<dyn Any + Send>>>),
}

impl Recorded {
    pub(in crate::server) fn new(data: Bytes, end: End) -> Self {
        let tail = match end {
            End::Whole(trailers) => trailers.map_or(Tail::End, Tail::Trailers),
            End::Failed(error) => Tail::Error(error),
            End::Panicked(payload) => Tail::Panic(Box::new(Mutex::new(payload))),
        };
        Self { data, tail }
    }

    pub(in crate::server) fn broken(cause: &'static str) -> Self {
        Self::new(Bytes::new(), End::Failed(cause.into()))
    }

    pub(super) fn next_frame(&mut self) -> Option<Result<Frame<Bytes>, BoxError>> {
        if !self.data.is_empty() {
            return Some(Ok(Frame::data(mem::take(&mut self.data))));
        }
        match mem::replace(&mut self.tail, Tail::End) {
            Tail::End => None,
            Tail::Trailers(trailers) => Some(Ok(Frame::trailers(*trailers))),
            Tail::Error(error) => Some(Err(error)),
            Tail::Panic(payload) => panic::resume_unwind(payload.into_inner()),
        }
    }

    /// With an exact size, HTTP/1 would drop the trailers or pass a broken body as whole.
    pub(super) fn exact_size(&self) -> Option<u64> {
        matches!(self.tail, Tail::End).then_some(self.data.len() as u64)
    }
}
