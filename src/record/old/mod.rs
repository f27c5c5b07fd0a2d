//! Reads the records of formats 1 and 2, wherever they were kept. Nothing writes them.
//!
//! They had no field for a route, for steps or for being erased:
//!
//! - The second half of the owner's token is a tag for the route; see [`routes`].
//! - In format 2, the resumable one, the steps stand in front of the scoped key, as
//!   `count *(length name length value)`, in big-endian numbers of four bytes.
//! - An erased record is a completed one whose fingerprint is all zeros.

mod columns;
mod fields;
mod head;
mod routes;
mod value;

pub(super) use head::{decode, decode_start};
pub(crate) use routes::RouteNames;
