use std::fmt;

use bytes::Bytes;

/// One write of a resumable handler's; see [`Store::record_step`](super::Store::record_step).
///
/// Both parts are opaque. [`StoredStep`](crate::StoredStep) decodes them for an operator.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct StepEntry {
    /// Unique within its record, and at most 256 bytes long.
    pub name: Bytes,
    /// What was recorded.
    pub value: Bytes,
}

impl StepEntry {
    /// An entry from its parts.
    #[must_use]
    pub fn new(name: Bytes, value: Bytes) -> Self {
        Self { name, value }
    }
}

impl fmt::Debug for StepEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "StepEntry({:?}, {} bytes)", self.name, self.value.len())
    }
}
