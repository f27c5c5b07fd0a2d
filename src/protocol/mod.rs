//! What clients and servers agree on: key syntax, header names and error codes.

mod code;
pub(crate) mod header;
pub(crate) mod key;

pub use code::ErrorCode;

use http::HeaderName;

/// `idempotency-key`, the request header that carries the key by default.
pub const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");

/// `idempotency-replayed`, the response header that marks a replay by default.
pub const IDEMPOTENCY_REPLAYED: HeaderName = HeaderName::from_static("idempotency-replayed");

/// `idempotency-error`, the response header that holds the [`ErrorCode`] of every refusal.
pub const IDEMPOTENCY_ERROR: HeaderName = HeaderName::from_static("idempotency-error");

/// `Idempotency-Pending`, which is `true` on a failure that a [resumer](crate::Resumer) will follow up.
pub const IDEMPOTENCY_PENDING: HeaderName = HeaderName::from_static("idempotency-pending");
