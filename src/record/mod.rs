//! What a record holds, the one function that changes it, and its bytes.
//!
//! Start at [`rules`]. [`apply`] runs it against a store.

mod apply;
mod claim;
mod contents;
pub(crate) mod envelope;
mod fingerprint;
mod found;
pub(crate) mod keyring;
mod layout;
mod old;
mod operation;
mod oversight;
mod route;
mod rules;
mod step;

pub(crate) use apply::{apply, apply_as_owner, read};
pub use claim::OnAbandoned;
pub(crate) use claim::{CENTURY, Claim, Kind, Origin, Terms};
pub(crate) use contents::queue_of;
pub use contents::{KeyState, Record, Waiting};
pub use fingerprint::Fingerprint;
pub(crate) use fingerprint::Fingerprints;
pub(crate) use found::Found;
pub(crate) use old::RouteNames;
pub(crate) use operation::{
    Action, Command, Inherited, Operation, Order, Outcome, Resolution, Try,
};
pub use operation::{Forget, Seen};
pub use oversight::Intervention;
pub(crate) use route::{Host, Route};
pub use step::StepEntry;
