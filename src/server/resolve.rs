use bytes::Bytes;
use http::{HeaderMap, Response};

use super::stored::{Draft, Extras};
use crate::{
    admin::{self, Entry, StoreAdmin},
    store::{Caller, StoreError},
};

/// Stores an operator's answer for an abandoned key, so that retries get `response` as a replay and
/// not `outcome_unknown`. No retry runs from then on, but a handler that was
/// only frozen can still finish.
///
/// `entry` is the record as the operator saw it. If it has changed since, because its owner completed
/// after all or a retry took it over, nothing is stored and the answer is `false`.
///
/// For gRPC, give `grpc-status` as a header. After a message it is sent as a trailer.
///
/// ```
/// use tower_idempotency::store::{Bytes, StorageKey, StoreAdmin};
///
/// async fn was_charged(store: &dyn StoreAdmin, id: &StorageKey) -> Result<bool, tower::BoxError> {
///     let entry = store.get(id).await?.ok_or("the record has expired")?;
///     // Ask the provider about `entry.downstream_key()` first.
///     let response = http::Response::builder()
///         .status(201)
///         .header("content-type", "application/json")
///         .body(Bytes::from(r#"{"charge":"ch_1"}"#))?;
///     Ok(tower_idempotency::resolve(store, &entry, response).await?)
/// }
/// ```
///
/// # Errors
///
/// If the record is a [job's](crate::job::resolve), or is encrypted and `entry` lacks its key. Or if
/// the store fails.
pub async fn resolve(
    store: &(impl StoreAdmin + ?Sized),
    entry: &Entry,
    response: Response<impl Into<Bytes>>,
) -> Result<bool, StoreError> {
    if entry.key.caller() == Caller::Job {
        return Err(StoreError::unreadable(
            "it is a job's, and takes a result, not a response",
        ));
    }
    let (mut head, body) = response.map(Into::into).into_parts();
    // A wrong length would break every replay, and a server sets the right one.
    head.headers.remove(http::header::CONTENT_LENGTH);
    let trailers = (!body.is_empty())
        .then(|| take_grpc_status(&mut head.headers))
        .flatten();
    let draft = Draft::new(head.status, &head.headers, &Extras::default(), true, 0);
    let payload = draft.finish(&body, trailers.as_ref());
    admin::resolve(store, entry, payload).await
}

fn take_grpc_status(headers: &mut HeaderMap) -> Option<HeaderMap> {
    let mut trailers = HeaderMap::new();
    for name in ["grpc-status", "grpc-message", "grpc-status-details-bin"] {
        if let Some(value) = headers.remove(name) {
            trailers.insert(name, value);
        }
    }
    (!trailers.is_empty()).then_some(trailers)
}
