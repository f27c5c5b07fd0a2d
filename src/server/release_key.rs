/// A response extension that says "nothing happened": the response is not stored, and **a retry
/// runs the handler again**.
///
/// The layer removes it as it frees the key, so that it cannot free another layer's as well.
///
/// In axum, return it as a part of the response:
///
/// ```
/// use axum::{http::StatusCode, response::IntoResponse};
/// use tower_idempotency::ReleaseKey;
///
/// async fn closed_for_maintenance() -> impl IntoResponse {
///     (StatusCode::SERVICE_UNAVAILABLE, ReleaseKey, "try again soon")
/// }
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct ReleaseKey;
