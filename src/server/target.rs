//! Where a request is going: its whole URI, and its route.

use std::borrow::Cow;

use http::{Extensions, Uri, header::CONTENT_TYPE, request};

use super::{kept_extension::for_each_type_name, options::Options, rejection::Rejection};
use crate::{engine::Labels, fingerprint::path, record::Route};

pub(super) fn full_uri(head: &request::Parts) -> Cow<'_, Uri> {
    #[cfg(feature = "axum")]
    if let Some(uri) = super::axum::full_uri(head) {
        return uri;
    }
    Cow::Borrowed(&head.uri)
}

/// The URI of a request that has another's extensions, and so that one's original URI.
#[cfg_attr(not(feature = "axum"), allow(clippy::unnecessary_wraps))]
pub(super) fn sub_request_uri(_head: &request::Parts) -> Result<Option<Uri>, Rejection> {
    #[cfg(feature = "axum")]
    if let Some(pattern) = super::axum::sub_request_pattern(_head) {
        let (path, query) = (_head.uri.path(), _head.uri.query().unwrap_or_default());
        let uri = super::axum::path_under(pattern, path)
            .and_then(|it| format!("{it}?{query}").parse().ok());
        return uri.map(Some).ok_or_else(|| {
            Rejection::misconfigured(format_args!(
                "a request to {pattern:?} has another's `OriginalUri`, and `nest` has cut off its own \
                 path: remove `OriginalUri`, `MatchedPath` and `NestedPath` from the extensions that you copy"
            ))
        });
    }
    Ok(None)
}

/// The URI that sends the request to the same route again.
pub(super) fn own_uri(head: &request::Parts) -> Result<Uri, Rejection> {
    let as_sent = || {
        #[cfg(feature = "axum")]
        if let Some(original) = super::axum::original_uri(head) {
            return original.clone();
        }
        head.uri.clone()
    };
    Ok(sub_request_uri(head)?.unwrap_or_else(as_sent))
}

/// Without the whole path, `/accounts/2/pay` could get the response of `/accounts/1/pay`.
pub(super) fn require_whole_path(extensions: &Extensions) -> Result<(), Rejection> {
    let mut nested = 0;
    for_each_type_name(extensions, |name| {
        nested += usize::from(name.ends_with("::NestedPath") && name.starts_with("axum::"));
    });
    #[cfg(feature = "axum")]
    let known = usize::from(super::axum::nested_path(extensions).is_some());
    #[cfg(not(feature = "axum"))]
    let known = 0;
    if nested <= known {
        return Ok(());
    }
    Err(Rejection::misconfigured(
        "axum's `nest` has cut off the start of the path, and the layer cannot see it: turn on the \
         feature `axum` of tower-idempotency and use axum 0.8, or put the layer on the outermost router",
    ))
}

pub(super) fn route(options: &Options, head: &request::Parts) -> Route {
    let uri = full_uri(head);
    let path = path::normalized(uri.path());
    let pattern = own_pattern(head);
    // The path of a gRPC call is only its method's name.
    #[cfg(feature = "grpc")]
    let pattern = pattern.or_else(|| super::grpc::is_grpc(&head.headers).then_some(&path));
    let host = options.fingerprint.host(&head.uri, &head.headers);
    Route::new(head.method.as_str(), pattern, &path, host)
}

pub(super) fn labels(options: &Options, head: &request::Parts) -> Labels {
    let by_route = options.engine.settings.labelling.by_route;
    let route = by_route.then(|| pattern(head)).flatten();
    options.engine.labels(&options.namespace, route)
}

/// For a log.
pub(super) fn name(head: &request::Parts) -> String {
    format!(
        "{} {}",
        head.method,
        own_pattern(head).unwrap_or(whole_path(head))
    )
}

pub(super) fn whole_path(head: &request::Parts) -> &str {
    #[cfg(feature = "axum")]
    if let Some(original) = super::axum::original_uri(head) {
        return original.path();
    }
    head.uri.path()
}

/// The axum route that the request matched, unless that is how tonic mounts a whole service.
pub(super) fn own_pattern(head: &request::Parts) -> Option<&str> {
    let is_grpc = || {
        (head.headers.get(CONTENT_TYPE))
            .is_some_and(|it| it.as_bytes().starts_with(b"application/grpc"))
    };
    pattern(head).filter(|pattern| !(pattern.ends_with("/{*rest}") && is_grpc()))
}

/// Whether all that axum says of the request was copied from another one.
pub(super) fn is_unrouted_copy(_head: &request::Parts) -> bool {
    #[cfg(feature = "axum")]
    return super::axum::sub_request_pattern(_head).is_none()
        && super::axum::original_uri(_head).is_none();
    #[cfg(not(feature = "axum"))]
    false
}

fn pattern(_head: &request::Parts) -> Option<&str> {
    #[cfg(feature = "axum")]
    return super::axum::sub_request_pattern(_head)
        .or(super::axum::matched_path(&_head.extensions));
    #[cfg(not(feature = "axum"))]
    None
}
