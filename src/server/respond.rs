//! The responses that the layer makes itself: replays and rejections.

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Response, StatusCode, header::RETRY_AFTER};

use super::{
    body::{ResponseBody, Tail},
    options::Options,
    rejection::Rejection,
    release::mark_if_misleading,
    stored::StoredResponse,
};
use crate::{engine::unreadable, protocol::ErrorCode};

/// The form in which a request's client expects errors.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Protocol {
    Http,
    #[cfg(feature = "grpc")]
    Grpc,
}

impl Protocol {
    pub(super) fn of(_headers: &HeaderMap) -> Self {
        #[cfg(feature = "grpc")]
        if super::grpc::is_grpc(_headers) {
            return Self::Grpc;
        }
        Self::Http
    }
}

pub(super) fn replay<B>(
    options: &Options,
    retry: &HeaderMap,
    payload: Bytes,
) -> Result<Response<ResponseBody<B>>, Rejection> {
    let decoded = StoredResponse::decode(payload);
    let (stored, variant) = decoded.map_err(|error| Rejection::new(unreadable(&error)))?;
    match stored {
        // What mattered came after it, on the first request's connection.
        StoredResponse::Whole {
            status: status @ StatusCode::SWITCHING_PROTOCOLS,
            ..
        }
        | StoredResponse::NotStored { status } => Err(Rejection::not_stored(status)),
        StoredResponse::Whole {
            status,
            mut headers,
            body,
            trailers,
        } => {
            if let Some(cause) = variant.and_then(|variant| variant.mismatch(retry, &headers)) {
                return Err(Rejection::because(
                    ErrorCode::KeyReused,
                    format_args!("{cause}"),
                ));
            }
            // This fails only if the map is full, which no record may turn into a panic.
            let _ = headers.try_insert(&options.replayed_header, HeaderValue::from_static("true"));
            let tail = trailers.map_or(Tail::End, |fields| Tail::Trailers(Box::new(fields)));
            let mut response = Response::new(ResponseBody::recorded(body, tail));
            *response.status_mut() = status;
            *response.headers_mut() = headers;
            Ok(marked(response))
        }
        StoredResponse::HandlerFailed => Err(Rejection::new(ErrorCode::HandlerFailed)),
        StoredResponse::Erased => Err(Rejection::new(ErrorCode::ResponseErased)),
    }
}

pub(super) fn reject<B>(
    options: &Options,
    protocol: Protocol,
    rejection: Rejection,
) -> Response<ResponseBody<B>> {
    let mut response = match (protocol, &options.on_rejection) {
        #[cfg(feature = "grpc")]
        (Protocol::Grpc, _) => super::grpc::to_status(&rejection),
        (Protocol::Http, Some(render)) => render(&rejection),
        (Protocol::Http, None) => rejection.to_problem(),
    };
    if rejection.code().is_temporary() {
        let pause = options.retry_after;
        let seconds = pause.as_secs() + u64::from(pause.subsec_nanos() > 0);
        (response.headers_mut().entry(RETRY_AFTER)).or_insert(seconds.into());
    }
    marked(rejection.attach_to(response)).map(ResponseBody::whole)
}

fn marked<B>(response: Response<B>) -> Response<B> {
    let (mut head, body) = response.into_parts();
    mark_if_misleading(&mut head);
    Response::from_parts(head, body)
}
