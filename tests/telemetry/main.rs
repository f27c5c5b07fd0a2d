//! What operators see: spans, log lines and a Prometheus exporter's output.
//!
//! Subscribers and recorders are set for one thread, which each test's runtime stays on.
#![cfg(feature = "axum")]

#[cfg(feature = "metrics")]
mod exporter;
#[cfg(feature = "metrics")]
mod labels;
mod log;
#[cfg(feature = "metrics")]
mod losses;
mod mistakes;
mod spans;
#[allow(dead_code, unused_imports, reason = "shared with the layer's tests")]
#[path = "../layer/support/mod.rs"]
mod support;
mod unfinished;
