//! The rules. Each is named by the sentence that it states.

pub(super) mod fence;
pub(super) mod one_key;
pub(super) mod parking;
pub(super) mod races;
pub(super) mod several_keys;

use tokio::time::sleep;

use super::{
    kit::{Kit, Verdict, ensure},
    model::*,
    runner::{Check, checks, spawn},
    writes::*,
};
