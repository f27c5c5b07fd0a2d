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
    engine::{Identity, Labels},
    fingerprint::is_quick_to_parse,
    protocol::{ErrorCode, key},
    record::Route,
    store::ScopedKey,
};

/// Where a request goes, as far as its head can tell.
pub(super) enum Disposition {
    /// It needs no claim. Finding that out allocates nothing.
    PassThrough,
    Keyed(ScopedKey),
    KeyMayBeInBody,
    /// A layer with other options holds a key for it, or for the request whose handler made it.
    UnderAnotherLayer,
    Refused(Rejection),
}

pub(super) fn disposition(options: &Options, head: &request::Parts) -> Disposition {
    let outer = head.extensions.get::<Idempotency>();
    if outer.is_some_and(|outer| outer.added_by != options.id) {
        return Disposition::UnderAnotherLayer;
    }
    if !options.methods.contains(&head.method) {
        warn_of_uncovered_key(options, head);
        return Disposition::PassThrough;
    }
    match find_key(options, head, None) {
        Ok(Lookup::NeedsBody) => Disposition::KeyMayBeInBody,
        lookup => match scoped_key(options, head, lookup) {
            Ok(Some(key)) => Disposition::Keyed(key),
            Ok(None) => Disposition::PassThrough,
            Err(rejection) => Disposition::Refused(rejection),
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

/// The request's key, fingerprint and route, unless it turns out to have no key. `key` is the one in its
/// head.
pub(super) async fn identify(
    options: &Arc<Options>,
    head: &request::Parts,
    body: &Bytes,
    mut key: Option<ScopedKey>,
) -> Result<Option<Identity>, Rejection> {
    let fingerprint = || {
        parse(options, head, body, |options, head, body| {
            (options.fingerprint).fingerprint(&head.method, &full_uri(head), &head.headers, body)
        })
    };
    if key.is_none() {
        // A middleware has put together again the request that a clone of this layer passed on.
        if let Some(outer) = head.extensions.get::<Idempotency>()
            && *outer.claim.unkeyed_fingerprint() == fingerprint().await?
        {
            return Ok(None);
        }
        let lookup = parse(options, head, body, |options, head, body| {
            find_key(options, head, Some(body)).map(Lookup::into_owned)
        });
        key = scoped_key(options, head, lookup.await?)?;
    }
    let Some(key) = key else { return Ok(None) };
    Ok(Some(Identity {
        key,
        fingerprint: fingerprint().await?,
        route: Some(route(head)),
    }))
}

/// A path can hold a secret, so the pattern that it matched is kept if there is one.
fn route(head: &request::Parts) -> Route {
    let uri = full_uri(head);
    Route::new(
        head.method.as_str(),
        pattern(head).unwrap_or(uri.path()),
        uri.path(),
    )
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

/// Each key in the head, unless there is only one place to look.
pub(super) fn keys_in_head(
    options: &Options,
    head: &request::Parts,
) -> Vec<Result<String, key::InvalidKey>> {
    let sources = (options.key_sources.iter())
        .filter(|source| options.key_sources.len() > 1 && !source.reads_body(&head.headers));
    let found = sources.filter_map(|source| source.find(head, &[]).transpose());
    found.map(|key| key.map(Cow::into_owned)).collect()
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
        _ if options.requires_key() && head.extensions.get::<Idempotency>().is_none() => {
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
        let Some(found) = source.find(head, body.unwrap_or_default()).transpose() else {
            continue;
        };
        // A handler's own request may have a copy of its headers, and a key of its own besides.
        let is_copied = outer.filter(|_| !reads_body).is_some_and(|outer| {
            let found = found.as_deref();
            found == Ok(outer.key()) || outer.head_keys.iter().any(|it| it.as_deref() == found)
        });
        if !is_copied {
            return found.map(Lookup::Found);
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
