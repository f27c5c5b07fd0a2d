//! Keeping a request, so that any instance can finish it without its client.

mod keep;
mod resumption;

pub use keep::Keep;
pub(super) use keep::{KeptRequest, MAX_KEPT_BODY, refuse_credential};
pub(super) use resumption::Resumption;
