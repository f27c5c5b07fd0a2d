//! Reads a request's body into memory, within limits of size, total memory and time.

use std::{error::Error, iter, mem, pin::pin, time::Duration};

use bytes::Bytes;
use http::HeaderMap;
use http_body::{Body, Frame};
use http_body_util::{BodyExt, LengthLimitError};
use tokio::time::Instant;
use tower::BoxError;

use super::{
    budget::{Budget, Charge},
    chunks::{Gathered, into_bytes},
};
use crate::{
    deadline::until,
    protocol::ErrorCode,
    server::{rejection::Rejection, signals::Unread},
};

pub(in crate::server) struct ReadLimits<'a> {
    pub(in crate::server) bytes: usize,
    pub(in crate::server) budget: &'a Budget,
    pub(in crate::server) budget_bytes: usize,
    pub(in crate::server) timeouts: ReadTimeouts,
}

#[derive(Clone, Copy)]
pub(in crate::server) struct ReadTimeouts {
    /// How long the body may send nothing.
    pub(in crate::server) stall: Duration,
    /// How long it may take in all, so that a trickle cannot hold its bytes for ever.
    pub(in crate::server) total: Duration,
    /// What to tell a client that takes longer.
    pub(in crate::server) cause: &'static str,
}

/// A request body that was read to its end.
#[derive(Default)]
pub(in crate::server) struct Buffered {
    pub(in crate::server) data: Bytes,
    pub(super) trailers: Option<Box<HeaderMap>>,
    pub(super) unread: Option<Unread>,
}

impl Buffered {
    pub(in crate::server) async fn read<B: Body<Error: Into<BoxError>>>(
        body: B,
        declared_length: Option<u64>,
        limits: &ReadLimits<'_>,
    ) -> Result<(Self, Option<Charge>), Rejection> {
        let (limit, timeouts) = (limits.bytes, &limits.timeouts);
        let too_large = || {
            let cause = format_args!("The request body is over the limit of {limit} bytes.");
            Rejection::because(ErrorCode::RequestTooLarge, cause)
        };
        let promised = body.size_hint().lower();
        if declared_length.unwrap_or(0).max(promised) > limit as u64 {
            return Err(too_large());
        }
        let (mut body, mut data) = (pin!(body), Gathered::new());
        let (mut trailers, mut end) = (None::<Box<HeaderMap>>, None);
        let mut charge = None;
        loop {
            // A body of many chunks that are all ready must not keep the thread.
            if let Gathered::Many(_) = data {
                tokio::task::coop::consume_budget().await;
            }
            let deadline = || {
                let now = Instant::now();
                (now + timeouts.stall).min(*end.get_or_insert(now + timeouts.total))
            };
            let Some(frame) = until(deadline, body.frame()).await else {
                let cause = format_args!("{}", timeouts.cause);
                return Err(Rejection::because(ErrorCode::RequestUnreadable, cause));
            };
            let Some(frame) = frame else { break };
            match into_bytes(frame.map_err(|error| broke_off(&error.into()))?).into_data() {
                Ok(chunk) if chunk.len() > limit - data.len() => return Err(too_large()),
                Ok(chunk) => data.push(chunk, limit),
                Err(frame) => (trailers.get_or_insert_default())
                    .extend(frame.into_trailers().unwrap_or_default()),
            }
            if !limits
                .budget
                .charge(&mut charge, data.capacity(), limits.budget_bytes)
            {
                let cause = format_args!("The server has no room for this request's body.");
                return Err(Rejection::because(ErrorCode::Overloaded, cause));
            }
        }
        // A server may end the body quietly when its client cancels the upload.
        if (data.len() as u64) < promised {
            return Err(broke_off(&"the body is short".into()));
        }
        let body = Self {
            data: data.into_bytes(),
            trailers,
            unread: None,
        };
        Ok((body, charge))
    }

    pub(super) fn next_frame(&mut self) -> Option<Frame<Bytes>> {
        if let Some(unread) = self.unread.take() {
            unread.read();
        }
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
