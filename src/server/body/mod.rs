//! The bodies that go in and out of the layer, and reading them.

mod budget;
mod buffered;
mod chunks;
mod pipe;
mod recorded;
mod recorder;
mod request;
mod response;
mod source;

pub(super) use budget::{Budget, Charge, charged};
pub(super) use buffered::{Buffered, ReadLimits, ReadTimeouts};
pub(super) use chunks::content_length;
pub(super) use pipe::{Writer, pipe};
pub(super) use recorded::Recorded;
pub(super) use recorder::{NoRoom, Recorder};
pub use request::RequestBody;
pub use response::ResponseBody;
pub(super) use source::{End, Next, Source};
