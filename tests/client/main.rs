//! The client layer: against a scripted transport in paused time, and against the real server
//! through a lossy network.
#![cfg(feature = "client")]

mod bodies;
mod doubt;
mod keys;
mod lossy;
mod pauses;
mod payments;
mod recipe;
mod retries;
mod script;
