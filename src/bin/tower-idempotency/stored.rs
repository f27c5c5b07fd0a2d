//! What a completed record holds, whether it is a request's or a job's.

use tower_idempotency::{
    ErrorCode, StoredResponse,
    job::StoredResult,
    store::{Caller, Entry, StoreError},
};

pub(crate) enum Stored {
    Response(StoredResponse),
    Result(StoredResult),
}

impl Stored {
    pub(crate) fn of(entry: &Entry) -> Result<Option<Self>, StoreError> {
        Ok(match entry.key.caller() {
            Caller::Job => StoredResult::from_entry(entry)?.map(Self::Result),
            _ => StoredResponse::from_entry(entry)?.map(Self::Response),
        })
    }

    pub(crate) fn status(&self) -> Option<u16> {
        match self {
            Self::Response(
                StoredResponse::Whole { status, .. } | StoredResponse::NotStored { status, .. },
            ) => Some(status.as_u16()),
            _ => None,
        }
    }

    /// What retries get in place of the response or the result.
    pub(crate) fn error(&self) -> Option<ErrorCode> {
        match self {
            Self::Response(StoredResponse::NotStored { .. })
            | Self::Result(StoredResult::NotStored) => Some(ErrorCode::ResponseNotStored),
            Self::Response(StoredResponse::HandlerFailed { .. })
            | Self::Result(StoredResult::Failed) => Some(ErrorCode::HandlerFailed),
            Self::Response(StoredResponse::Erased { .. }) | Self::Result(StoredResult::Erased) => {
                Some(ErrorCode::ResponseErased)
            }
            _ => None,
        }
    }
}
