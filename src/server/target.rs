//! Where a request is going: its whole URI, and its route.

use std::{
    borrow::Cow,
    fmt::{self, Write},
};

use http::{Extensions, Uri, request};

use super::{options::Options, rejection::Rejection};
use crate::{engine::Labels, fingerprint::path, record::Route};

pub(super) fn full_uri(head: &request::Parts) -> Cow<'_, Uri> {
    #[cfg(feature = "axum")]
    if let Some(uri) = super::axum::full_uri(head) {
        return uri;
    }
    Cow::Borrowed(&head.uri)
}

/// Without the whole path, `/accounts/2/pay` could get the response of `/accounts/1/pay`.
pub(super) fn require_whole_path(extensions: &Extensions) -> Result<(), Rejection> {
    /// Only its name shows an extension whose type this crate cannot spell.
    struct NestedPaths(usize);

    impl Write for NestedPaths {
        fn write_str(&mut self, name: &str) -> fmt::Result {
            self.0 += usize::from(name.ends_with("::NestedPath") && name.starts_with("axum::"));
            Ok(())
        }
    }

    let mut nested = NestedPaths(0);
    let _ = write!(nested, "{extensions:?}");
    #[cfg(feature = "axum")]
    let known = usize::from(super::axum::nested_path(extensions).is_some());
    #[cfg(not(feature = "axum"))]
    let known = 0;
    if nested.0 <= known {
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
    let pattern = pattern(head);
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

fn pattern(_head: &request::Parts) -> Option<&str> {
    #[cfg(feature = "axum")]
    return super::axum::matched_path(&_head.extensions);
    #[cfg(not(feature = "axum"))]
    None
}
