//! The kinds of write that the layer sends. A store may have a path of its own for each.
//!
//! What depends on the row is left to [`Key::fit`](super::model::Key::fit).

use std::time::Duration;

use bytes::Bytes;

use crate::store::{Expiry, Lease, Purpose, Write};

/// These two outlast the checks.
const LEASE: Duration = Duration::from_mins(20);
const LIFE: Duration = Duration::from_mins(30);
/// A life that a rule waits out.
pub(super) const SHORT: Duration = Duration::from_secs(1);

pub(super) type Kind = fn() -> Write;

/// The kinds that an absent key can get.
pub(super) const FIRST: [Kind; 4] = [start, start_with_entry, complete, free];
/// The kinds that only a row can get.
const LATER: [Kind; 4] = [take_over, renew, step, erase];

pub(super) fn every_kind() -> impl Iterator<Item = Kind> {
    FIRST.into_iter().chain(LATER)
}

pub(super) fn start() -> Write {
    leased(Purpose::Start)
}

pub(super) fn start_with_entry() -> Write {
    appending(vec![noise(8)], start())
}

pub(super) fn complete() -> Write {
    Write::new(Purpose::Other, noise(48), Expiry::In(LIFE))
}

pub(super) fn free() -> Write {
    Write::free(LIFE)
}

pub(super) fn take_over() -> Write {
    leased(Purpose::TakeOver)
}

pub(super) fn renew() -> Write {
    leased(Purpose::Renew)
}

pub(super) fn step() -> Write {
    let mut write = Write::new(Purpose::Other, noise(24), Expiry::Keep);
    write.lease = Lease::Keep;
    appending(vec![noise(8)], write)
}

/// After it the row expires in a [`SHORT`] time.
pub(super) fn short_lived_step() -> Write {
    let expiry = Expiry::In(SHORT);
    Write { expiry, ..step() }
}

pub(super) fn erase() -> Write {
    clearing(Write::new(Purpose::Other, noise(16), Expiry::Keep))
}

fn leased(purpose: Purpose) -> Write {
    let mut write = Write::new(purpose, noise(24), Expiry::In(LIFE));
    write.lease = Lease::For(LEASE);
    write
}

pub(super) fn appending(entries: Vec<Bytes>, mut write: Write) -> Write {
    (write.appends, write.expects_entries) = (entries, true);
    write
}

pub(super) fn clearing(mut write: Write) -> Write {
    write.clears = true;
    write
}

pub(super) fn with_head(head: Bytes, write: Write) -> Write {
    Write { head, ..write }
}

/// Random bytes. They repeat after a prime number, so that a debug build makes megabytes quickly.
pub(super) fn noise(length: usize) -> Bytes {
    let mut block = vec![0; length.clamp(1, 4093)];
    rand::fill(&mut block[..]);
    Bytes::from(block.repeat(length.div_ceil(block.len()))).slice(..length)
}
