use std::fmt;

use bytes::Bytes;
use prost::Message;
use sha2::{Digest, Sha256};

use crate::store::EntryId;

/// One write of a resumable handler's. [`StoredStep`](crate::StoredStep) decodes it for an operator.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct StepEntry {
    /// Unique within its record. The response of a request transaction has none.
    pub name: Bytes,
    /// What was recorded, in an envelope that is bound to the name.
    pub value: Bytes,
}

/// An entry's bytes.
#[derive(Message)]
struct Stored {
    #[prost(bytes = "bytes", tag = "1")]
    name: Bytes,
    #[prost(bytes = "bytes", tag = "2")]
    value: Bytes,
}

impl StepEntry {
    /// The name of the entry that holds a kept request. It is no step.
    pub(crate) const REQUEST: &[u8] = b"R";

    pub(crate) fn is_request(&self) -> bool {
        self.name == Self::REQUEST
    }

    pub(crate) fn new(name: Bytes, value: Bytes) -> Self {
        Self { name, value }
    }

    /// What keeps transactions from committing two entries of this name.
    pub(crate) fn id(name: &[u8]) -> EntryId {
        let hash = Sha256::digest(name);
        EntryId(u64::from_be_bytes(std::array::from_fn(|at| hash[at])))
    }

    pub(crate) fn encode(&self) -> Bytes {
        let Self { name, value } = self.clone();
        Stored { name, value }.encode_to_vec().into()
    }

    pub(crate) fn decode(entry: Bytes) -> Option<Self> {
        let Stored { name, value } = Stored::decode(entry).ok()?;
        Some(Self { name, value })
    }
}

impl fmt::Debug for StepEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "StepEntry({:?}, {} bytes)", self.name, self.value.len())
    }
}
