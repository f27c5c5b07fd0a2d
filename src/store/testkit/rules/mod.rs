//! The rules. Each is a function whose name is the sentence that it proves.

pub(super) mod clocks;
pub(super) mod conditions;
pub(super) mod contents;
pub(super) mod fence;
pub(super) mod parking;
pub(super) mod races;
pub(super) mod scans;

use super::{
    key::{Kind::*, *},
    kit::{Kit, Verdict, ensure},
    runner::{Rule, rules, start},
};
