//! Everything before the claim: the key, the scope and the fingerprint.

use std::{
    borrow::Cow,
    sync::{Arc, LazyLock, atomic::Ordering::Relaxed},
    thread::available_parallelism,
};

use bytes::Bytes;
use http::{Uri, request};
use tokio::sync::Semaphore;

use super::{
    extension::Idempotency, key_source::KeySource, options::Options, rejection::Rejection,
};
use crate::{
    fingerprint::is_quick_to_parse,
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
    if let Some(outer) = outer.filter(|outer| outer.added_by != options.id) {
        let mut rejection = Rejection::misconfigured(
            "two `IdempotencyLayer`s with different options met one request, so the inner one's \
             would be ignored: apply one layer to each route, with `route_layer` or on the method \
             router, rather than one to the router and another to the route",
        );
        rejection.frees_outer_key = outer.original.is_intact();
        return Route::Refused(rejection);
    }
    if !options.methods.contains(&head.method) {
        warn_of_uncovered_key(options, head);
        return Route::PassThrough;
    }
    match find_key(options, head, None) {
        Ok(Lookup::NeedsBody) => Route::KeyMayBeInBody,
        lookup => match scoped_key(options, head, lookup) {
            Ok(Some(key)) => Route::Keyed(key),
            Ok(None) => Route::PassThrough,
            Err(rejection) => Route::Refused(rejection),
        },
    }
}

fn warn_of_uncovered_key(options: &Options, head: &request::Parts) {
    let is_here = |source: &KeySource| {
        !source.reads_body(&head.headers) && !matches!(source.find(head, &[]), Ok(None))
    };
    if !head.method.is_safe()
        && !options.has_warned_of_method.load(Relaxed)
        && options.key_sources.iter().any(is_here)
        && !options.has_warned_of_method.swap(true, Relaxed)
    {
        tracing::warn!(
            method = %head.method,
            "a request has an idempotency key, but the layer does not cover its method, so each \
             retry runs again: add the method to `IdempotencyLayer::methods`"
        );
    }
}

/// The request's key and fingerprint, unless it turns out to have no key. `key` is the one in its
/// head.
pub(super) async fn identify(
    options: &Arc<Options>,
    head: &request::Parts,
    body: &Bytes,
    mut key: Option<ScopedKey>,
) -> Result<Option<(ScopedKey, Fingerprint)>, Rejection> {
    if key.is_none() {
        let lookup = parse(options, head, body, |options, head, body| {
            find_key(options, head, Some(body)).map(Lookup::into_owned)
        });
        key = scoped_key(options, head, lookup.await?)?;
    }
    let Some(key) = key else { return Ok(None) };
    let fingerprint = parse(options, head, body, |options, head, body| {
        (options.fingerprint).fingerprint(&head.method, &full_uri(head), &head.headers, body)
    });
    let fingerprint = fingerprint.await?;
    // A clone of this layer, further out, has claimed this very request.
    let is_claimed = (head.extensions.get::<Idempotency>()).is_some_and(|outer| {
        *outer.claim.key() == key && *outer.claim.fingerprint() == fingerprint
    });
    Ok((!is_claimed).then_some((key, fingerprint)))
}

/// Runs `parser` here if that is quick, and else on a thread that serves no other requests.
async fn parse<T: Send + 'static>(
    options: &Arc<Options>,
    head: &request::Parts,
    body: &Bytes,
    parser: fn(&Options, &request::Parts, &[u8]) -> T,
) -> Result<T, Rejection> {
    /// More threads would finish no sooner, and each needs memory for its parse.
    static THREADS: LazyLock<Semaphore> =
        LazyLock::new(|| Semaphore::new(available_parallelism().map_or(1, usize::from)));

    if is_quick_to_parse(&head.uri, &head.headers, body) {
        return Ok(parser(options, head, body));
    }
    let permit = THREADS.acquire().await;
    let (options, head, body) = (Arc::clone(options), head.clone(), body.clone());
    let parsed = tokio::task::spawn_blocking(move || {
        let _permit = permit;
        parser(&options, &head, &body)
    });
    // It fails only while the runtime shuts down.
    (parsed.await).map_err(|_| Rejection::new(ErrorCode::Overloaded))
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
        _ if options.require_key && head.extensions.get::<Idempotency>().is_none() => {
            let place = options.key_sources[0].describe();
            let cause = format_args!("This request needs an idempotency key, such as in {place}.");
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

impl Lookup<'_> {
    fn into_owned(self) -> Lookup<'static> {
        match self {
            Self::Found(key) => Lookup::Found(key.into_owned().into()),
            Self::NeedsBody => Lookup::NeedsBody,
            Self::Absent => Lookup::Absent,
        }
    }
}

fn find_key<'a>(
    options: &Options,
    head: &'a request::Parts,
    body: Option<&'a [u8]>,
) -> Result<Lookup<'a>, key::InvalidKey> {
    let outer = head.extensions.get::<Idempotency>();
    for source in &options.key_sources {
        let reads_body = source.reads_body(&head.headers);
        if reads_body && body.is_none() {
            return Ok(Lookup::NeedsBody);
        }
        // A handler's own request may have a copy of its headers, and a key of its own besides.
        let is_own = |key: &Cow<'_, str>| reads_body || outer.is_none_or(|it| it.key() != key);
        if let Some(key) = source.find(head, body.unwrap_or_default())?.filter(is_own) {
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
