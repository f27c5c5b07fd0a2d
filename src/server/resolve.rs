use bytes::Bytes;
use http::Response;

use super::stored::encode_whole;
use crate::{
    engine::envelope,
    store::{Entry, StoreAdmin, StoreError},
};

/// Stores an operator's answer for an abandoned key, so that retries get `response` as a replay and
/// not `outcome_unknown`. Nothing runs for the key from then on.
///
/// `entry` is the record as the operator saw it. If it has changed since, because its owner completed
/// after all or a retry took it over, nothing is stored and the answer is `false`.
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
/// If the store fails, or does not implement [`StoreAdmin::complete_abandoned`].
pub async fn resolve(
    store: &(impl StoreAdmin + ?Sized),
    entry: &Entry,
    response: Response<impl Into<Bytes>>,
) -> Result<bool, StoreError> {
    let (mut head, body) = response.map(Into::into).into_parts();
    // A wrong length would break every replay, and a server sets the right one.
    head.headers.remove(http::header::CONTENT_LENGTH);
    let payload = encode_whole(head.status, &head.headers, &body, None, true);
    store
        .complete_abandoned(entry, envelope::wrap_for(entry, payload))
        .await
}
