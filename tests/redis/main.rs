//! The Redis store, on real servers.
#![cfg(all(feature = "redis", feature = "testkit", feature = "axum"))]

mod conformance;
mod connecting;
mod costs;
mod fixture;
mod healing;
mod layout;
mod listing;
mod managed;
mod pipelines;
mod queues;
mod replicas;
mod resharding;
mod safety;
mod sentinels;
mod shop;
mod support;
mod version_2;
