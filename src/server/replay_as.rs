use std::{fmt, sync::Arc};

use bytes::Bytes;
use http::{HeaderMap, Response, response};

/// A response extension that gives retries a stand-in. The first caller gets the response itself,
/// whatever its size, and nothing of that is stored.
///
/// Use it for what is shown once, such as a new API key's secret:
///
/// ```
/// use axum::{Json, http::StatusCode, response::IntoResponse};
/// use serde_json::json;
/// use tower_idempotency::ReplayAs;
///
/// async fn create_key() -> impl IntoResponse {
///     let (id, secret) = (7, "sk_live_4242");
///     let shown_later = ReplayAs::new(StatusCode::CREATED, Json(json!({ "id": id, "secret": null })));
///     (StatusCode::CREATED, shown_later, Json(json!({ "id": id, "secret": secret })))
/// }
/// ```
///
/// Without axum, make it [from a response](Self::from) and insert it into the extensions. On a resumable
/// route, keep the secret out of the steps' results too.
#[derive(Clone)]
pub struct ReplayAs(pub(super) Arc<StandIn>);

pub(super) struct StandIn {
    pub(super) head: response::Parts,
    /// `None` if it was a stream.
    pub(super) body: Option<Bytes>,
    pub(super) trailers: Option<HeaderMap>,
}

impl ReplayAs {
    /// A stand-in with this status, and the headers and body of `response`.
    ///
    /// The body must be in memory, as that of `Json` or a `String` is. After a stream, retries get
    /// `response_not_stored`.
    #[cfg(feature = "axum")]
    pub fn new(status: http::StatusCode, response: impl axum::response::IntoResponse) -> Self {
        use {futures_util::FutureExt, http_body::Body, http_body_util::BodyExt};

        let (mut head, body) = response.into_response().into_parts();
        head.status = status;
        let whole = body
            .size_hint()
            .exact()
            .and_then(|_| body.collect().now_or_never()?.ok());
        let (body, trailers) = (whole.map(http_body_util::Collected::to_bytes), None);
        Self(Arc::new(StandIn {
            head,
            body,
            trailers,
        }))
    }

    /// A stand-in for a gRPC call that succeeded with this encoded message.
    #[cfg(feature = "grpc")]
    #[must_use]
    pub fn grpc_message(message: &[u8]) -> Self {
        let (mut head, ()) = Response::new(()).into_parts();
        let media_type = http::HeaderValue::from_static("application/grpc");
        head.headers.insert(http::header::CONTENT_TYPE, media_type);
        let body = [&[0], &(message.len() as u32).to_be_bytes()[..], message].concat();
        let mut trailers = HeaderMap::new();
        trailers.insert("grpc-status", 0.into());
        let (body, trailers) = (Some(body.into()), Some(trailers));
        Self(Arc::new(StandIn {
            head,
            body,
            trailers,
        }))
    }
}

impl<B: Into<Bytes>> From<Response<B>> for ReplayAs {
    fn from(response: Response<B>) -> Self {
        let (head, body) = response.into_parts();
        let (body, trailers) = (Some(body.into()), None);
        Self(Arc::new(StandIn {
            head,
            body,
            trailers,
        }))
    }
}

impl fmt::Debug for ReplayAs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ReplayAs({})", self.0.head.status)
    }
}
