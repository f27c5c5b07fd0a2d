use std::ops::{Deref, DerefMut};

use axum::extract::{FromRequest, FromRequestParts, Request};
use http::request;

use super::release_key::ReleaseKey;

/// Wraps an extractor so that its rejection frees the key, and the client can correct the request
/// and send it again under the same one.
///
/// No handler has run by then. Use it only if the middleware and the extractors between the layer
/// and this one are safe to repeat too.
///
/// ```
/// use axum::Json;
/// use tower_idempotency::ReleaseOnRejection;
///
/// #[derive(serde::Deserialize)]
/// struct Payment {
///     amount: u64,
/// }
///
/// async fn pay(ReleaseOnRejection(Json(payment)): ReleaseOnRejection<Json<Payment>>) -> String {
///     format!("charged {}", payment.amount)
/// }
/// # let _: axum::Router = axum::Router::new().route("/", axum::routing::post(pay));
/// ```
#[derive(Clone, Copy, Debug)]
pub struct ReleaseOnRejection<E>(pub E);

impl<S: Send + Sync, E: FromRequest<S>> FromRequest<S> for ReleaseOnRejection<E> {
    type Rejection = (ReleaseKey, E::Rejection);

    async fn from_request(request: Request, state: &S) -> Result<Self, Self::Rejection> {
        let extracted = E::from_request(request, state).await;
        extracted.map(Self).map_err(|cause| (ReleaseKey, cause))
    }
}

impl<S: Send + Sync, E: FromRequestParts<S>> FromRequestParts<S> for ReleaseOnRejection<E> {
    type Rejection = (ReleaseKey, E::Rejection);

    async fn from_request_parts(
        head: &mut request::Parts,
        state: &S,
    ) -> Result<Self, Self::Rejection> {
        let extracted = E::from_request_parts(head, state).await;
        extracted.map(Self).map_err(|cause| (ReleaseKey, cause))
    }
}

impl<E> Deref for ReleaseOnRejection<E> {
    type Target = E;

    fn deref(&self) -> &E {
        &self.0
    }
}

impl<E> DerefMut for ReleaseOnRejection<E> {
    fn deref_mut(&mut self) -> &mut E {
        &mut self.0
    }
}
