use std::convert::Infallible;

use axum::{
    extract::FromRequestParts,
    response::{IntoResponse, IntoResponseParts, Response, ResponseParts},
};
use http::request;

use super::handle::{CommitOnError, Transaction};
use crate::server::{rejection::Rejection, release_key::ReleaseKey};

/// Why the [`Transaction`] extractor failed: the route did not opt in. It logs the fix, answers 500
/// `misconfigured` and releases the key.
#[derive(Debug, thiserror::Error)]
#[error(
    "a handler takes a `Transaction`, but its route has no `IdempotencyLayer` with \
     `.transaction(…)`"
)]
#[non_exhaustive]
pub struct MissingTransaction;

impl IntoResponse for MissingTransaction {
    fn into_response(self) -> Response {
        let problem = Rejection::misconfigured(self).into_axum_response();
        (ReleaseKey, problem).into_response()
    }
}

impl<S: Sync> FromRequestParts<S> for Transaction {
    type Rejection = MissingTransaction;

    async fn from_request_parts(head: &mut request::Parts, _: &S) -> Result<Self, Self::Rejection> {
        head.extensions.get().cloned().ok_or(MissingTransaction)
    }
}

impl IntoResponseParts for CommitOnError {
    type Error = Infallible;

    fn into_response_parts(self, mut parts: ResponseParts) -> Result<ResponseParts, Infallible> {
        parts.extensions_mut().insert(self);
        Ok(parts)
    }
}
