//! Everything before the claim: the key, the scope and the fingerprint.

use std::borrow::Cow;

use http::{HeaderValue, Uri, request};

use super::{extension::Idempotency, options::Options, rejection::Rejection};
use crate::{
    protocol::{ErrorCode, key},
    store::{Fingerprint, ScopedKey},
};

/// Where a request goes, as far as its head can tell.
pub(super) enum Route {
    /// It goes straight to the inner service. Finding that out allocates nothing.
    PassThrough,
    Keyed(ScopedKey),
    KeyMayBeInBody,
    Refused(Rejection),
}

pub(super) fn route(options: &Options, head: &request::Parts) -> Route {
    let outer = head.extensions.get::<Idempotency>();
    if outer.is_some_and(|outer| outer.added_by != options.id) {
        return Route::Refused(Rejection::misconfigured(
            "two `IdempotencyLayer`s with different options met one request, so the inner one's \
             would be ignored: apply one layer to each route, with `route_layer` or on the method \
             router, rather than one to the router and another to the route",
        ));
    }
    if !options.methods.contains(&head.method) {
        return Route::PassThrough;
    }
    let lookup = find_key(options, head, None);
    // A handler's own request, made with a copy of its extensions, may have a key of its own.
    if outer.is_some_and(|outer| !matches!(&lookup, Ok(Lookup::Found(key)) if key != outer.key())) {
        return Route::PassThrough;
    }
    if matches!(lookup, Ok(Lookup::NeedsBody)) {
        return Route::KeyMayBeInBody;
    }
    match scoped_key(options, head, lookup) {
        Ok(Some(key)) => Route::Keyed(key),
        Ok(None) => Route::PassThrough,
        Err(rejection) => Route::Refused(rejection),
    }
}

/// The request's key and fingerprint, unless it turns out to have no key. `key` is the one in its
/// head.
pub(super) fn identify(
    options: &Options,
    head: &request::Parts,
    body: &[u8],
    key: Option<ScopedKey>,
) -> Result<Option<(ScopedKey, Fingerprint)>, Rejection> {
    let key = match key {
        None => scoped_key(options, head, find_key(options, head, Some(body)))?,
        key => key,
    };
    let Some(key) = key else { return Ok(None) };
    let fingerprint =
        (options.fingerprint).fingerprint(&head.method, &full_uri(head), &head.headers, body);
    Ok(Some((key, fingerprint)))
}

fn scoped_key(
    options: &Options,
    head: &request::Parts,
    lookup: Result<Lookup<'_>, key::InvalidKey>,
) -> Result<Option<ScopedKey>, Rejection> {
    match lookup.map_err(Rejection::invalid_key)? {
        Lookup::Found(key) => {
            let (namespace, proxies) = (&options.namespace, &options.trusted_proxies);
            options
                .scope
                .place(&key, namespace, head, proxies)
                .map(Some)
        }
        _ if options.require_key => {
            let cause = format_args!(
                "This request needs an idempotency key, such as in the `{}` header.",
                options.header
            );
            Err(Rejection::because(ErrorCode::KeyMissing, cause))
        }
        _ => Ok(None),
    }
}

enum Lookup<'a> {
    Found(Cow<'a, str>),
    NeedsBody,
    Absent,
}

fn find_key<'a>(
    options: &Options,
    head: &'a request::Parts,
    body: Option<&'a [u8]>,
) -> Result<Lookup<'a>, key::InvalidKey> {
    let values = head.headers.get_all(&options.header).into_iter();
    if let Some(key) = key::parse_all(values.map(HeaderValue::as_bytes))? {
        return Ok(Lookup::Found(key));
    }
    for source in &options.other_key_sources {
        if body.is_none() && source.reads_body(&head.headers) {
            return Ok(Lookup::NeedsBody);
        }
        if let Some(key) = source.find(head, body.unwrap_or_default())? {
            return Ok(Lookup::Found(key));
        }
    }
    Ok(Lookup::Absent)
}

fn full_uri(head: &request::Parts) -> Cow<'_, Uri> {
    #[cfg(feature = "axum")]
    if let Some(uri) = super::axum::full_uri(head) {
        return uri;
    }
    Cow::Borrowed(&head.uri)
}
