//! The bodies that go in and out of the layer, and reading them.

mod budget;
mod buffered;
mod chunks;
mod pipe;
mod recorded;
mod recorder;
mod request;
mod response;
mod watch;

pub(super) use budget::{Budget, Charge};
pub(super) use buffered::{Buffered, ReadLimits, ReadTimeouts};
pub(super) use chunks::content_length;
pub(super) use pipe::{Writer, pipe};
pub(super) use recorded::{Recorded, Tail};
pub(super) use recorder::{End, Recorder};
pub use request::RequestBody;
pub use response::ResponseBody;
pub(super) use watch::BodyWatch;
