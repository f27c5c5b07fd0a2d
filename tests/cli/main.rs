//! The operator's tool, run as a process against real stores.
#![cfg(feature = "cli")]

mod answers;
mod changing;
mod connecting;
mod fixture;
mod forgetting;
mod jobs;
mod large;
mod owner;
mod printing;
mod private;
mod resolving;
mod shop;
mod steps;
mod stores;
