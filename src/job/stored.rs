//! A job's result as it is stored. The other kinds are responses.
//!
//! ```text
//! payload = 3        the job panicked
//!         | 4 value  its result; see `engine::value`
//!         | 5        a result that was not stored
//! ```

use std::fmt;

use bytes::Bytes;
use serde::{Serialize, de::DeserializeOwned};

use crate::{
    admin::{self, Entry, StoreAdmin},
    engine::value,
    record::envelope::FAILED,
    store::{Caller, StoreError},
};

const JSON: u8 = 4;
const NOT_STORED: u8 = 5;

/// What a completed record says about its job, for operators' tools.
#[derive(Clone)]
#[non_exhaustive]
pub enum StoredResult {
    /// The result that redeliveries get.
    Json(Bytes),
    /// The result was too large or would not read back the same. Redeliveries get `response_not_stored`.
    NotStored,
    /// The job panicked. Redeliveries get `handler_failed`.
    Failed,
    /// An operator erased it. Redeliveries get `response_erased`.
    Erased,
}

impl StoredResult {
    /// Decodes a listed record whose caller is [`Caller::Job`]. It is `None` unless it is completed.
    ///
    /// # Errors
    ///
    /// If the record is damaged, from a newer version or not a job's, or is encrypted and the entry
    /// lacks its key.
    pub fn from_entry(entry: &Entry) -> Result<Option<Self>, StoreError> {
        if entry.record.is_erased() {
            return Ok(Some(Self::Erased));
        }
        let payload = entry.payload()?;
        payload.as_ref().map(Self::decode).transpose()
    }

    pub(super) fn decode(payload: &Bytes) -> Result<Self, StoreError> {
        match payload[..] {
            [JSON, ..] => Ok(Self::Json(value::json(&payload.slice(1..)))),
            [NOT_STORED] => Ok(Self::NotStored),
            [FAILED] => Ok(Self::Failed),
            _ => Err(StoreError::unreadable("it holds no result of a job")),
        }
    }
}

impl fmt::Debug for StoredResult {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Json(json) => write!(f, "Json({} bytes)", json.len()),
            Self::NotStored => f.write_str("NotStored"),
            Self::Failed => f.write_str("Failed"),
            Self::Erased => f.write_str("Erased"),
        }
    }
}

pub(super) fn encode<T: Serialize + DeserializeOwned>(result: &T, max_bytes: usize) -> Vec<u8> {
    let kept = value::keep(result, start()).filter(|(payload, _)| payload.len() - 1 <= max_bytes);
    let Some((payload, _)) = kept else {
        tracing::warn!(
            "a job's result is over `max_response_body` or would not read back the same, and is not stored"
        );
        return vec![NOT_STORED];
    };
    payload
}

/// The result in a payload that has one, if it is a `T`.
pub(super) fn value_in<T: DeserializeOwned>(payload: &[u8]) -> Option<T> {
    value::decode(payload.strip_prefix(&[JSON])?)
}

fn start() -> Vec<u8> {
    let mut payload = Vec::with_capacity(128);
    payload.push(JSON);
    payload
}

/// Stores an operator's result for an abandoned job, as [`resolve`](crate::resolve) does for a request.
///
/// # Errors
///
/// If the record is not a job's or `result` does not serialise. Or if the store fails.
pub async fn resolve(
    store: &(impl StoreAdmin + ?Sized),
    entry: &Entry,
    result: &(impl Serialize + ?Sized),
) -> Result<bool, StoreError> {
    if entry.key.caller() != Caller::Job {
        return Err(StoreError::unreadable(
            "it is a request's, and takes a response, not a result",
        ));
    }
    let payload = value::encode(result, start())
        .ok_or_else(|| StoreError::unreadable("the result does not serialise"))?;
    admin::resolve(store, entry, payload).await
}
