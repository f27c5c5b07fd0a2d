use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use pin_project_lite::pin_project;
use tower::BoxError;

use super::{
    chunks::into_bytes,
    pipe::{Piece, Reader},
    recorded::{Recorded, Tail},
    source::End,
};

pin_project! {
    /// The response body that the layer returns: the handler's, a replay, or an error.
    pub struct ResponseBody<B> {
        #[pin]
        kind: Kind<B>,
    }
}

pin_project! {
    #[project = KindProjection]
    enum Kind<B> {
        Untouched { #[pin] body: B },
        Recorded { body: Recorded },
        // Another task is recording the handler's body and passes it on.
        Live { pipe: Reader, remaining: Option<u64> },
    }
}

impl<B> ResponseBody<B> {
    pub(in crate::server) fn untouched(body: B) -> Self {
        let kind = Kind::Untouched { body };
        Self { kind }
    }

    pub(in crate::server) fn whole(data: Bytes) -> Self {
        Self::recorded(Recorded::new(data, End::Whole(None)))
    }

    pub(in crate::server) fn recorded(body: Recorded) -> Self {
        let kind = Kind::Recorded { body };
        Self { kind }
    }

    pub(in crate::server) fn live(pipe: Reader, remaining: Option<u64>) -> Self {
        let kind = Kind::Live { pipe, remaining };
        Self { kind }
    }
}

impl<B: Body<Error: Into<BoxError>>> Body for ResponseBody<B> {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let body = match self.as_mut().project().kind.project() {
            KindProjection::Untouched { body } => {
                return body.poll_frame(cx).map_ok(into_bytes).map_err(Into::into);
            }
            KindProjection::Recorded { body } => return Poll::Ready(body.next_frame()),
            KindProjection::Live { pipe, remaining } => match ready!(pipe.poll_piece(cx)) {
                Piece::Data(data) => {
                    *remaining = remaining.map(|left| left.saturating_sub(data.len() as u64));
                    return Poll::Ready(Some(Ok(Frame::data(data))));
                }
                Piece::Last(last) => Self::recorded(last),
            },
        };
        self.set(body);
        self.poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        match &self.kind {
            Kind::Untouched { body } => body.is_end_stream(),
            Kind::Recorded { body } => body.data.is_empty() && matches!(body.tail, Tail::End),
            Kind::Live { .. } => false,
        }
    }

    fn size_hint(&self) -> SizeHint {
        let exact = match &self.kind {
            Kind::Untouched { body } => return body.size_hint(),
            Kind::Recorded { body } => body.exact_size(),
            Kind::Live { remaining, .. } => *remaining,
        };
        exact.map(SizeHint::with_exact).unwrap_or_default()
    }
}

impl<B> Default for ResponseBody<B> {
    /// An empty body.
    fn default() -> Self {
        Self::whole(Bytes::new())
    }
}

impl<B> fmt::Debug for ResponseBody<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseBody").finish_non_exhaustive()
    }
}
