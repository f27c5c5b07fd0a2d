//! Where claims and responses are kept, and what it takes to write a store of your own.
//!
//! The built-in stores are exported at the crate root. Applications need this module only to
//! [list, resolve, erase and forget keys](StoreAdmin) or to add a store: implement
//! [`VersionedBackend`] for an [`Adapter`], or else [`Store`] itself.

mod adapter;
mod admin;
mod backend;
#[cfg(any(feature = "redis-base", feature = "sqlite"))]
mod batcher;
mod claim;
#[cfg(any(feature = "redis-base", feature = "postgres-base", feature = "sqlite"))]
mod connect;
mod contract;
pub(crate) mod error;
mod key;
pub(crate) mod keyring;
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
pub use claim::{Claim, OnAbandoned, Owner};
#[cfg(any(feature = "redis-base", feature = "postgres-base", feature = "sqlite"))]
pub use connect::{ConnectError, ConnectErrorKind};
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
