//! Version 0.1.0 of the library, as `build.rs` takes it from the repository's history.
#![allow(warnings, reason = "released code cannot be changed")]

#[cfg(not(release_is_missing))]
include!(concat!(env!("OUT_DIR"), "/src/items.rs"));
