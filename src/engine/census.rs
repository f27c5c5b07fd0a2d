//! Keeps half-done work visible: counts the records that began a step and were left, with or without
//! a resumer.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use tokio::runtime::Handle;

use super::{
    metrics,
    state::{Engine, Shared},
    sweep::left_for,
};
use crate::{
    record::Found,
    store::{Scan, Store, StoreError, error::within},
};

const INTERVAL: Duration = Duration::from_mins(1);
const TOO_LONG: Duration = Duration::from_mins(10);
const PAGE: usize = 500;

impl Engine {
    /// Starts counting, for as long as any clone of the engine lives. Outside a runtime it does nothing.
    pub(crate) fn count_unfinished(&self) {
        if self.shared.census.get().is_none()
            && let Ok(runtime) = Handle::try_current()
        {
            let shared = Arc::downgrade(&self.shared);
            self.shared
                .census
                .get_or_init(|| drop(runtime.spawn(run(shared))));
        }
    }
}

async fn run(shared: Weak<Shared>) {
    loop {
        tokio::time::sleep(INTERVAL).await;
        let Some(shared) = shared.upgrade() else {
            return;
        };
        match count(&*shared.store).await {
            Ok((unfinished, oldest)) => {
                metrics::unfinished_counted(unfinished, oldest);
                if oldest > TOO_LONG {
                    tracing::warn!(
                        unfinished,
                        oldest_seconds = oldest.as_secs(),
                        "work that began a step has been unfinished for over ten minutes"
                    );
                }
            }
            Err(error) => tracing::warn!(%error, "could not count the unfinished records"),
        }
    }
}

/// How many there are, and the time since the oldest was first claimed.
async fn count(store: &dyn Store) -> Result<(u32, Duration), StoreError> {
    let (mut unfinished, mut oldest, mut cursor) = (0_u32, Duration::ZERO, None);
    loop {
        let page = within(INTERVAL, store.scan(Scan::Queued, cursor.as_ref(), PAGE)).await?;
        for (key, row) in page.rows.iter().filter(|(_, row)| left_for(row).is_some()) {
            let record = match Found::preview(row) {
                // A long key, or operators' reasons, can take a head past what a scan gives.
                None if row.entries > 0 => (within(INTERVAL, store.read(key)).await?)
                    .and_then(|(whole, _)| Found::preview(&whole)),
                record => record,
            };
            if let Some((record, times)) = record.zip(row.times)
                && record.is_resumable
                && !record.has_ended()
                && record.steps_among(row.entries) > 0
            {
                unfinished = unfinished.saturating_add(1);
                oldest = oldest.max(times.now.duration_since(times.began).unwrap_or_default());
            }
        }
        cursor = page.next;
        if cursor.is_none() {
            return Ok((unfinished, oldest));
        }
        tokio::task::coop::consume_budget().await;
    }
}
