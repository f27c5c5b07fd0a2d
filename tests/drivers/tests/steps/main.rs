//! `Steps::transaction` on a real server, through four drivers and at three isolation levels.

mod outcomes;
mod pooler;
mod races;
mod session;
mod set_up;
mod shop;
