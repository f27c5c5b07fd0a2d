//! The HTTP side: the layer, and a keyed request's path from its head to its answer.

mod address;
#[cfg(feature = "axum")]
mod axum;
mod body;
mod detached;
mod extension;
mod future;
#[cfg(feature = "grpc")]
mod grpc;
mod handler;
mod identify;
mod key_source;
mod layer;
mod nesting;
mod options;
mod read;
mod rejection;
mod release;
mod release_key;
#[cfg(feature = "axum")]
mod release_on_rejection;
mod reply;
mod resolve;
mod respond;
mod scope;
mod serve;
mod service;
#[cfg(feature = "axum")]
mod shutdown;
mod stored;
mod target;
#[cfg(feature = "postgres")]
mod transaction;
mod variant;

#[cfg(feature = "axum")]
pub use axum::MissingIdempotency;
pub use body::{RequestBody, ResponseBody};
pub use extension::Idempotency;
pub use future::ResponseFuture;
pub use key_source::KeySource;
pub use layer::IdempotencyLayer;
pub use rejection::Rejection;
pub use release_key::ReleaseKey;
#[cfg(feature = "axum")]
pub use release_on_rejection::ReleaseOnRejection;
pub use resolve::resolve;
pub use scope::Scope;
pub use service::IdempotencyService;
#[cfg(feature = "axum")]
pub use shutdown::Serve;
pub use stored::StoredResponse;
#[cfg(all(feature = "postgres", feature = "axum"))]
pub use transaction::MissingTransaction;
#[cfg(feature = "postgres")]
pub use transaction::{CommitOnError, Transaction, TransactionConnection};
