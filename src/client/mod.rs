//! Retries outgoing requests, with one key and one body for all the attempts of a call.
//!
//! **Use it only with servers that honour the key.** It retries POST, so a server that ignores the
//! header may do the work once for each attempt.
//!
//! ```no_run
//! use bytes::Bytes;
//! use http::Request;
//! use http_body_util::Full;
//! use hyper_util::{client::legacy::Client, rt::TokioExecutor};
//! use tower::{BoxError, Layer, ServiceExt};
//! use tower_idempotency::client::{Delivery, IdempotentRetryLayer};
//!
//! async fn pay() -> Result<(), BoxError> {
//!     let http = Client::builder(TokioExecutor::new()).build_http();
//!     let client = IdempotentRetryLayer::new().layer(http);
//!
//!     let request = Request::post("http://127.0.0.1:3000/payments")
//!         .header("content-type", "application/json")
//!         .body(Full::<Bytes>::from(r#"{"amount":2000,"currency":"usd"}"#))?;
//!     let response = client.oneshot(request).await?;
//!
//!     let replayed = response.extensions().get().is_some_and(Delivery::is_replay);
//!     println!("{}, replayed: {replayed}", response.status());
//!     Ok(())
//! }
//! ```

mod attempt;
mod backoff;
mod body;
mod delivery;
mod error;
mod key;
mod layer;
mod options;
mod policy;
mod service;

pub use body::ResponseBody;
pub use delivery::Delivery;
pub use error::{Error, ErrorKind};
pub use key::{Key, ParseKeyError};
pub use layer::IdempotentRetryLayer;
pub use service::{IdempotentRetryService, ResponseFuture};
