//! Counts the work in progress, to bound it and to drain it.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use tokio::sync::Notify;

use crate::store::{
    ScopedKey,
    shares::{CallerId, Shares},
};

/// With this many writes unfinished, or this many bytes in them, the store counts as down. It gets
/// no more claims, since each could add another write.
const MAX_PENDING_WRITES: usize = 10_000;
const MAX_PENDING_BYTES: usize = 256 << 20;

/// What a layer and its clones have in progress.
#[derive(Default)]
pub(super) struct Activity {
    /// Admitted requests and pending writes.
    unfinished: AtomicUsize,
    /// Rises with each request that is not a resumer's, and wraps.
    pub(super) arrivals: AtomicUsize,
    pending_writes: AtomicUsize,
    pending_bytes: AtomicUsize,
    draining: AtomicBool,
    idle: Notify,
    drain_began: Notify,
}

/// The requests in progress under one `max_in_flight`.
pub(crate) struct InFlight {
    count: AtomicUsize,
    pub(super) max: usize,
    /// A user's or an address's share, unless the route has set its own.
    pub(super) half: PerCaller,
}

/// Each caller's requests in progress under one `max_in_flight_per_caller`.
pub(crate) struct PerCaller {
    shares: Shares,
    max: usize,
}

/// Counts one request until it is dropped.
pub(super) struct Admission<'a> {
    activity: &'a Activity,
    in_flight: &'a InFlight,
    _share: Option<Share<'a>>,
}

/// Counts one request against its caller until it is dropped.
pub(super) struct Share<'a>(&'a Shares, CallerId);

impl PerCaller {
    pub(crate) fn new(max: usize) -> Self {
        let shares = Shares::default();
        Self { shares, max }
    }

    pub(super) fn admit(&self, key: &ScopedKey) -> Option<Share<'_>> {
        let caller = self.shares.caller_of(key);
        (self.shares.add_below(caller, 1, self.max)).then(|| Share(&self.shares, caller))
    }
}

impl InFlight {
    pub(crate) fn new(max: usize) -> Self {
        let count = AtomicUsize::new(0);
        let half = PerCaller::new((max / 2).max(1));
        Self { count, max, half }
    }
}

impl Activity {
    pub(super) fn admit<'a>(
        &'a self,
        in_flight: &'a InFlight,
        share: Option<Share<'a>>,
    ) -> Option<Admission<'a>> {
        let one_more = |count| (count < in_flight.max).then(|| count + 1);
        in_flight
            .count
            .fetch_update(SeqCst, SeqCst, one_more)
            .ok()?;
        // Counted before the check, so that `drain` either sees this request or refuses it.
        self.unfinished.fetch_add(1, SeqCst);
        let admission = Admission {
            activity: self,
            in_flight,
            _share: share,
        };
        (!self.is_draining()).then_some(admission)
    }

    pub(super) fn write_began(&self, bytes: usize) {
        self.pending_bytes.fetch_add(bytes, SeqCst);
        self.unfinished.fetch_add(1, SeqCst);
        self.pending_writes.fetch_add(1, SeqCst);
    }

    pub(super) fn write_ended(&self, bytes: usize) {
        self.pending_bytes.fetch_sub(bytes, SeqCst);
        self.pending_writes.fetch_sub(1, SeqCst);
        self.finish_one();
    }

    /// Admitted requests. It is not exact while any start or end.
    pub(super) fn requests(&self) -> usize {
        (self.unfinished.load(SeqCst)).saturating_sub(self.pending_writes.load(SeqCst))
    }

    pub(super) fn has_too_many_writes(&self) -> bool {
        self.pending_writes.load(SeqCst) >= MAX_PENDING_WRITES
            || self.pending_bytes.load(SeqCst) >= MAX_PENDING_BYTES
    }

    pub(super) async fn drain(&self) {
        self.draining.store(true, SeqCst);
        self.drain_began.notify_waiters();
        loop {
            let idle = self.idle.notified();
            if self.unfinished.load(SeqCst) == 0 {
                return;
            }
            idle.await;
        }
    }

    pub(super) async fn until_draining(&self) {
        let began = self.drain_began.notified();
        if !self.is_draining() {
            began.await;
        }
    }

    pub(super) fn is_draining(&self) -> bool {
        self.draining.load(SeqCst)
    }

    fn finish_one(&self) {
        if self.unfinished.fetch_sub(1, SeqCst) == 1 && self.is_draining() {
            self.idle.notify_waiters();
        }
    }
}

impl Drop for Admission<'_> {
    fn drop(&mut self) {
        self.in_flight.count.fetch_sub(1, SeqCst);
        self.activity.finish_one();
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        self.0.subtract(self.1, 1);
    }
}
