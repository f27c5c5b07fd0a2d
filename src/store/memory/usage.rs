//! How much memory the rows take, in all and for each caller, and whether a new key fits.

use std::{
    mem,
    sync::atomic::{AtomicUsize, Ordering::Relaxed},
};

use hashbrown::HashSet;
use parking_lot::Mutex;

use crate::store::{
    StoreError,
    shares::{CallerId, Shares},
};

#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub(super) bytes: usize,
    pub(super) bytes_per_caller: Option<usize>,
}

#[derive(Default)]
pub(super) struct Usage {
    bytes: AtomicUsize,
    pub(super) shares: Shares,
    /// The callers that have lately been refused for their share.
    refused: Mutex<HashSet<CallerId>>,
}

/// Why a new key does not fit.
pub(super) enum NoRoom {
    InStore,
    InShare,
}

impl Usage {
    pub(super) fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    pub(super) fn check(&self, caller: Option<CallerId>, limits: Limits) -> Result<(), NoRoom> {
        if let Some((caller, max)) = caller.zip(limits.bytes_per_caller)
            && self.shares.used_by(caller) >= max
        {
            self.refused.lock().insert(caller);
            return Err(NoRoom::InShare);
        }
        if self.bytes() >= limits.bytes {
            return Err(NoRoom::InStore);
        }
        Ok(())
    }

    /// Counts a row that has changed its size. One that does not exist has the size 0.
    pub(super) fn resize(&self, caller: Option<CallerId>, before: usize, after: usize) {
        self.bytes.fetch_add(after.wrapping_sub(before), Relaxed);
        match caller {
            Some(caller) if after > before => self.shares.add(caller, after - before),
            Some(caller) => self.shares.subtract(caller, before - after),
            None => {}
        }
    }

    pub(super) fn take_refused(&self) -> HashSet<CallerId> {
        mem::take(&mut self.refused.lock())
    }
}

impl From<NoRoom> for StoreError {
    fn from(no_room: NoRoom) -> Self {
        Self::full(match no_room {
            NoRoom::InStore => "raise `MemoryStore::max_bytes` or shorten the TTL",
            NoRoom::InShare => "this caller has used up its `MemoryStore::max_bytes_per_caller`",
        })
    }
}
