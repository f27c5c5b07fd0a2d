//! The state machine, through its public adapter, and each backend's fast paths held against it.

#[cfg(feature = "testkit")]
mod adapter;
mod fast_paths;
mod map;
