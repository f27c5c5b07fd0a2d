//! The writes that settle an owner, and their retries.

use std::{
    task::{Context, Waker},
    time::Duration,
};

use bytes::Bytes;
use tokio::time::{Instant, sleep, timeout_at};
use tracing::Instrument;

use super::{
    claimant::Claimant,
    metrics::{self, Gauge, Operation},
};
use crate::store::{Ownership, StoreError, StoreErrorKind};

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Retries last for a TTL, and under a short TTL still long enough to outlast an outage.
const LEAST_RETRY_TIME: Duration = Duration::from_hours(1);

pub(super) enum Write {
    Complete(Bytes),
    Release,
}

/// Returns when the write has landed or `store_timeout` has passed. Retries go on after that.
pub(super) async fn settle(claimant: Claimant, write: Write) {
    let deadline = Instant::now() + claimant.settings.store_timeout;
    if let Err(error) = send(&claimant, &write).await {
        let retries = PendingWrite::new(claimant, write).retry(error);
        let _ = timeout_at(deadline, tokio::spawn(retries.in_current_span())).await;
    }
}

/// Releases a claim that did not lead to a run. It may have landed unseen, or a copy that a driver
/// resent may land yet, and either would block the key.
pub(super) fn release_in_background(claimant: Claimant) {
    let pending = PendingWrite::new(claimant, Write::Release);
    let mut release = Box::pin(async {
        if let Err(error) = pending.send_in_turn().await {
            pending.retry(error).await;
        }
    });
    // A store that answers at once needs no task, and has the key free for an immediate retry.
    let mut cx = Context::from_waker(Waker::noop());
    if release.as_mut().poll(&mut cx).is_pending() {
        tokio::spawn(release.in_current_span());
    }
}

/// A write that outlives its request. `drain` waits for it.
struct PendingWrite {
    claimant: Claimant,
    write: Write,
}

impl PendingWrite {
    fn new(claimant: Claimant, write: Write) -> Self {
        claimant.shared.activity.write_began();
        Self { claimant, write }
    }

    async fn retry(self, mut error: StoreError) {
        let (operation, _waiting) = match self.write {
            Write::Complete(_) => ("complete", Gauge::raise(Gauge::PENDING_COMPLETIONS)),
            Write::Release => ("release", Gauge::raise(Gauge::PENDING_RELEASES)),
        };
        tracing::warn!(operation, %error, "could not settle a claim");
        let give_up = Instant::now() + self.claimant.claim.ttl().max(LEAST_RETRY_TIME);
        let mut pause = FIRST_PAUSE;
        while error.kind() != StoreErrorKind::Unreadable && Instant::now() < give_up {
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(pause * 2);
            match self.send_in_turn().await {
                Ok(()) => return,
                Err(again) => error = again,
            }
        }
        tracing::error!(operation, %error, "gave up settling a claim");
    }

    async fn send_in_turn(&self) -> Result<(), StoreError> {
        // Unconstrained, so that a free turn is taken at once however busy the calling task is.
        let _turn = tokio::task::unconstrained(self.claimant.shared.retries.acquire()).await;
        send(&self.claimant, &self.write).await
    }
}

impl Drop for PendingWrite {
    fn drop(&mut self) {
        self.claimant.shared.activity.write_ended();
    }
}

async fn send(claimant: &Claimant, write: &Write) -> Result<(), StoreError> {
    let (store, claim) = (&claimant.shared.store, &claimant.claim);
    let Write::Complete(record) = write else {
        return (claimant.call(Operation::Release, store.release(claim))).await;
    };
    let complete = store.complete(claim, record.clone());
    if claimant.call(Operation::Complete, complete).await? == Ownership::Lost {
        metrics::lease_lost();
        tracing::warn!("another attempt took the key; this response is not stored");
    }
    Ok(())
}
