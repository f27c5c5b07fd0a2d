//! Where claims and responses are kept, and what it takes to write a store of your own.
//!
//! The built-in stores are exported at the crate root, and [`connect`] opens whichever a URL names.
//! [`StoreAdmin`] lists, resolves, erases and forgets keys. To add a store, implement
//! [`VersionedBackend`] for an [`Adapter`], or else [`Store`] itself.

mod adapter;
mod admin;
mod any;
mod backend;
#[cfg(any(feature = "redis-base", feature = "postgres-base", feature = "sqlite"))]
mod batcher;
mod claim;
mod connect_error;
pub(crate) mod contract;
pub(crate) mod error;
mod health;
mod key;
pub(crate) mod keyring;
#[cfg(any(feature = "redis-base", feature = "postgres-base", feature = "sqlite"))]
mod lazy;
mod machine;
pub(crate) mod memory;
#[cfg(feature = "postgres-base")]
pub(crate) mod postgres;
mod record;
#[cfg(feature = "redis-base")]
pub(crate) mod redis;
pub(crate) mod route;
mod route_names;
pub(crate) mod shares;
#[cfg(any(feature = "postgres-base", feature = "sqlite"))]
mod sql;
#[cfg(feature = "sqlite")]
pub(crate) mod sqlite;
mod step;
mod swap;
#[cfg(feature = "testkit")]
pub mod testkit;
#[cfg(not(feature = "testkit"))]
pub(crate) mod transaction;
#[cfg(feature = "testkit")]
#[doc(hidden)]
pub mod transaction;

pub use adapter::{Adapter, VersionedBackend};
pub use admin::{Cursor, Entry, Filter, Forget, Page, StoreAdmin};
pub use any::{AnyStore, AnyStoreBuilder, connect, connect_lazy};
pub use claim::{Claim, OnAbandoned, Owner};
pub use connect_error::{ConnectError, ConnectErrorKind};
pub use contract::{ClaimOutcome, Ownership, SETTLED_OWNERS_KEPT, Store};
pub use error::{StoreError, StoreErrorKind};
pub use key::{Caller, ScopedKey, StorageKey};
pub use record::{Fingerprint, KeyState, Record};
pub use step::StepEntry;
pub use transaction::Transactions;

/// The attribute that implementations of [`Store`] and [`StoreAdmin`] need.
pub use async_trait::async_trait;
/// The type of a stored response.
pub use bytes::Bytes;
