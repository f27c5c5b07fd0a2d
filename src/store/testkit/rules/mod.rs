//! The rules. Each is a function whose name is the sentence that it proves.

pub(super) mod admin;
pub(super) mod claim;
pub(super) mod data;
pub(super) mod erase;
pub(super) mod expiry;
pub(super) mod late;
pub(super) mod race;
pub(super) mod resolve;
pub(super) mod settle;
pub(super) mod step_admin;
pub(super) mod step_expiry;
pub(super) mod step_race;
pub(super) mod steps;
pub(super) mod suspend;

use super::{
    expect::*,
    kit::*,
    runner::{Rule, rules},
};
